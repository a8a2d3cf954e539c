"""An isolated body is killed whole, dies with its parent, and harms nothing else."""

import asyncio
import contextlib
import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import surefoot
from surefoot import Blocked, Invalid, OutcomeUnknown
from tests.engine import isolated_tools as tools
from tests.support.programs import eventually


@pytest.fixture
def sqlite(sqlite_store):
    with tools.app.using(store=sqlite_store):
        yield
    tools.app.close()


def is_dead(pid):
    """Or a zombie, since a container may have nobody to reap an orphan."""
    with contextlib.suppress(OSError):
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    return False


def are_dead(pids):
    return all(map(is_dead, pids))


def read_pids(path):
    return eventually(lambda: path.exists() and path.read_text().split())


def test_a_body_knows_its_attempt_and_reports_from_one_warm_process(store):
    with tools.app.using(store=store):
        seen = {"def": tools.look.once("def"), "async": asyncio.run(tools.look_awaited.once("async"))}
        for id, each in seen.items():
            described, updates = tools.app.get(id).describe(), list(tools.app.get(id).watch())
            assert each == tools.Seen(seen["def"].pid, id, described["calls"][0]["key"], True)
            assert described["spent"] == {"tokens": 3}
            assert {("progress", 1, None), ("emit", None, "token")} <= {(u.kind, u.done, u.data) for u in updates}
        assert tools.look.once("echo", seen["def"]) == seen["def"]
    tools.app.close()
    assert seen["def"].pid != os.getpid()


def test_calls_that_queue_for_a_limit_hold_no_process(sqlite):
    assert len(set(asyncio.run(tools.many.run("id")))) == 1


def test_an_error_is_judged_as_it_would_be_here(sqlite):
    with pytest.raises(tools.Declined) as raised:
        tools.decline.once("id")
    assert (raised.value.code, tools.app.get("id").describe()["calls"][0]["attempts"][0]["state"]) == (
        402,
        "not_applied",
    )


def test_bodies_that_run_away_are_killed_whole_and_other_runs_go_on(sqlite, tmp_path):
    cases = {
        "spins": ("capped", "failed", "TimeoutError"),
        "holds the GIL": ("capped", "failed", "TimeoutError"),
        "segfaults": ("uncapped", "failed", "died of signal 11"),
        "stalls": ("stalling", "cancelled", ""),
        "is cancelled": ("uncapped", "cancelled", ""),
        "hangs": ("capped_effect", "unknown", ""),
    }
    with tools.app.worker():
        runs = {how: tools.use.start(how, case[0], how, str(tmp_path / how)) for how, case in cases.items()}
        bystander = tools.use.start("bystander", "exit_once")
        read_pids(tmp_path / "is cancelled")
        runs["is cancelled"].cancel()
        assert bystander.result() == 2
        for how, (_, status, error) in cases.items():
            eventually(lambda: runs[how].status() == status and runs[how].describe()["owner"] is None)  # noqa: B023
            eventually(lambda: are_dead(read_pids(tmp_path / how)) and runs[how].describe()["spent"])  # noqa: B023
            seen = runs[how].describe()
            assert error in (seen["error"] or "")
            assert [each["stopped"] for each in seen["calls"][0]["attempts"]] == [True]
            assert status != "cancelled" or seen["cancel"]["stopped"]


def test_an_effect_that_crashes_is_unknown_whatever_it_lists(sqlite, tmp_path):
    with pytest.raises(OutcomeUnknown):
        tools.trusting_effect.once("id", "segfaults", str(tmp_path / "pids"))


def test_an_effect_notices_a_cancel_and_keeps_its_receipt(sqlite):
    with tools.app.worker():
        handle = tools.use.start("id", "until_cancelled")
        next(each for each in handle.watch() if each.kind == "progress")
        handle.cancel()
        eventually(lambda: handle.describe()["calls"][0]["result"] == "noticed")
    assert tools.look.once("next").run_id == "next"


def test_it_dies_with_its_worker_even_holding_the_gil_and_after_a_fork(programs, tmp_path):
    programs.write("""
        from tests.engine.isolated_tools import misbehave

        app = surefoot.App()

        @app.step(isolate=True)
        def tool() -> None:
            misbehave("holds the GIL", "pids")

        @app.workflow
        def flow() -> None:
            tool()

        if __name__ == "__main__":
            with app.worker():
                flow.start("id")
                input()
                if not os.fork():
                    print("forked", flush=True)
                    sys.stdin.read()
                    os._exit(0)
                time.sleep(600)
    """)
    worker = programs.start("agent.py", PYTHONPATH=str(Path(__file__).parents[2]))
    pids = read_pids(tmp_path / "pids")
    print(file=worker.stdin, flush=True)
    assert (worker.stdout.readline(), are_dead(pids)) == ("forked\n", False)
    worker.kill()
    killed = time.monotonic()
    eventually(lambda: are_dead(pids))
    print(f"dead after {time.monotonic() - killed:.3f} s")


def test_what_cannot_run_there_is_refused_by_name_before_any_intent(sqlite):
    with pytest.raises(Invalid, match=r"local has isolate=True.*inside a function"):
        tools.app.step(name="local", isolate=True)(lambda: None)
    with pytest.raises(Invalid, match=r"nest has isolate=True.*cannot be pickled"):
        tools.nest.once("id", threading.Lock())
    assert tools.app.runs() == []
    with pytest.raises(OutcomeUnknown):
        tools.nest.once("id")
    [attempt] = tools.app.get("id").describe()["calls"][0]["attempts"]
    assert "look cannot be started in an isolated body" in attempt["error"]


def test_a_module_that_fails_there_blocks_the_run_before_any_intent(sqlite_app, tmp_path, monkeypatch):
    (tmp_path / "fragile.py").write_text(
        "import os, surefoot\napp = surefoot.App()\nos.environ['TOKEN']\n"
        "@app.effect(isolate=True)\ndef pay() -> int: return 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(os.environ, TOKEN="x"):
        import fragile
    with fragile.app.using(store=sqlite_app._place().address):
        with pytest.raises(Blocked, match=r"pay has isolate=True.*KeyError: 'TOKEN'"):
            fragile.pay.once("id")
        assert sqlite_app.get("id").describe()["calls"] == []
        monkeypatch.setenv("TOKEN", "x")
        sqlite_app.get("id").retry()
        assert fragile.pay.once("id") == 1
    fragile.app.close()


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("mention", ["", "if __name__ == '__main__': pass"])
def test_a_script_is_not_run_twice(programs, provider, mention):
    programs.write(f"""
        app = surefoot.App()

        @app.effect(isolate=True)
        def pay() -> None:
            post("/pay")

        {mention}
        pay.once("id")
    """)
    said = programs.run("agent.py").stderr
    assert ("pay has isolate=True" in said, "under `if __name__" in said, provider.effects) == (True, True, [])


def test_a_patched_body_runs_here(sqlite):
    with mock.patch.object(tools.decline, "fn", lambda: surefoot.spend(tokens=1)):
        assert tools.decline.once("id") is None
