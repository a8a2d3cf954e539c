import asyncio
import contextlib
import contextvars
import dataclasses
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import surefoot
from surefoot.cli import main
from surefoot.integrations._steps import run_agent
from surefoot.integrations.generic import guard
from surefoot.proof.check.runs import check_runs


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@dataclasses.dataclass
class Quote:
    cents: int


@dataclasses.dataclass
class QuoteWithTax:
    cents: int
    tax: int


def shop(store, ran, *, is_async, change=None):
    """A workflow whose payment ends unknown, so that its run parks there."""
    app = surefoot.App(store, replay_timeout=30 if change in (None, "patched", "later step") else 0.5)

    returns = QuoteWithTax if change == "result type" else Quote

    @app.step(name="quote")
    def quote(order: str) -> returns:
        ran.append("quote")
        return Quote(5)

    @app.step(name="audit")
    def audit() -> None:
        ran.append("audit")

    @app.effect(name="pay")
    def pay(cents: int) -> str:
        ran.append("pay")
        if cents == 5:
            raise ConnectionError("The reply was lost.")
        return "paid"

    @pay.lookup
    def find(cents: int) -> None:
        ran.append("lookup")

    def plain(order: str) -> str:
        if change == "new step" or (change == "patched" and surefoot.patched("audit")):
            audit()
        cents = quote(order).cents + (order == "lucky") + (change == "argument")
        return "skipped" if change == "early return" else pay(cents) + str(change == "later step" and audit())

    async def awaited(order: str) -> str:
        if change == "new step" or (change == "patched" and surefoot.patched("audit")):
            await audit.aio()
        cents = (await quote.aio(order)).cents + (order == "lucky") + (change == "argument")
        if change == "early return":
            return "skipped"
        return await pay.aio(cents) + str(change == "later step" and await audit.aio())

    workflow = app.workflow(name="renamed" if change == "name" else "buy")(awaited if is_async else plain)
    return app, lambda *args: asyncio.run(workflow.aio.run(*args))


def park(store, ran, is_async):
    app, buy = shop(store, ran, is_async=is_async)
    with pytest.raises(surefoot.OutcomeUnknown):
        buy("parked", "o1")
    buy("done", "lucky")
    app.close()


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, ""),
        ("patched", ""),
        ("later step", ""),
        ("new step", 'recorded step quote({"order":"o1"}), found step audit'),
        ("argument", 'recorded effect pay({"cents":5}), found effect pay({"cents":6})'),
        ("early return", "found the workflow's end"),
        ("result type", "tax"),
        ("name", "no workflow named 'buy'"),
    ],
)
def test_a_change_is_judged_without_running_or_writing_anything(store, is_async, change, reason):
    ran = []
    park(store, ran, is_async)
    before = (list(ran), hashlib.sha256(Path(store).read_bytes()).digest())
    [found] = check_runs(shop(store, ran, is_async=is_async, change=change)[0], store)
    assert (found.id, found.status, found.verdict) == ("parked", "unknown", "blocked" if reason else "fits")
    assert reason in found.reason
    assert (ran, hashlib.sha256(Path(store).read_bytes()).digest()) == before


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
def test_finished_runs_are_replayed_on_request(store, is_async):
    ran = []
    park(store, ran, is_async)
    for change, verdict in ((None, "fits"), ("later step", "fits"), ("argument", "blocked")):
        found = check_runs(shop(store, ran, is_async=is_async, change=change)[0], store, finished=True)
        assert [(each.id, each.verdict) for each in found] == [("parked", verdict), ("done", verdict)]
    assert "audit" not in ran


def test_every_tenant_is_checked_and_nothing_queued_is_started(sqlite_store, postgres_store):
    ran = []
    for address in (sqlite_store, postgres_store):
        app = surefoot.App(address)
        send = app.effect(name="send")(lambda: ran.append("send"))

        @app.workflow
        def notify(send_now: bool) -> None:
            app.state("sent").add("n", 1)  # noqa: B023
            send.once("mail")  # noqa: B023

        for tenant in ("a", "b"):
            with app.using(tenant=tenant):
                notify.start("queued", True)
        assert [(each.tenant, each.verdict) for each in check_runs(app, address)] == [("a", "fits"), ("b", "fits")]
        assert [each.tenant for each in check_runs(app, address, tenant="b")] == ["b"]
        with contextlib.closing(surefoot.App(address, tenant="a")) as fresh:
            assert (ran, fresh.get("queued").status(), fresh.streams()) == ([], "queued", [])


def test_an_effect_called_from_the_workflows_own_thread_is_not_sent(app, store):
    ran = []
    send = app.effect(name="send")(lambda: ran.append("send"))

    def quietly(id):
        with contextlib.suppress(surefoot.Error):
            send.once(id)

    @app.workflow
    def notify() -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(quietly, "from a bare thread")
            pool.submit(contextvars.copy_context().run, quietly, "from a thread with the context")

    notify.start("queued")
    [found] = check_runs(app, store)
    quietly("from a thread that outlived the check")
    with contextlib.closing(surefoot.App(store)) as fresh:
        assert (found.verdict, ran, [run.id for run in fresh.runs()]) == ("not checked", [], ["queued"])
    assert "send from a thread" in found.reason


def test_a_method_cannot_be_checked_and_is_not_passed(app, store):
    lose = app.effect(name="lose")(lambda: 1 / 0)

    class Shop:
        @app.workflow
        def buy(self) -> None:
            lose()

    with pytest.raises(surefoot.OutcomeUnknown):
        Shop().buy.run("parked")
    assert [each.verdict for each in check_runs(app, store)] == ["not checked"]


def test_the_command_lists_blocked_runs_and_exits_1(store, tmp_path, capsys, monkeypatch):
    park(store, [], False)
    monkeypatch.syspath_prepend(tmp_path)
    source = f"import surefoot\napp = surefoot.App({store!r})\n@app.workflow\ndef buy(order):\n    print('noise')\n"
    (tmp_path / "emptied_shop.py").write_text(source)

    def command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["check", "--runs", "emptied_shop:app", *arguments])
        return stopped.value.code, capsys.readouterr()

    status, printed = command()
    assert status == 1
    assert "blocked 'parked'" in printed.out and "0 fit, 1 would be blocked" in printed.out
    assert json.loads(command("--store", store, "--json")[1].out)["runs"][0]["verdict"] == "blocked"
    assert command("--store", store, "--tenant", "other")[0] == 0
    assert command("--store", str(tmp_path / "absent.db"))[0] == 2
    assert not (tmp_path / "absent.db").exists()


def test_a_parked_tool_call_and_its_agent_hold_up_no_deploy_but_a_renamed_method_does(store, app):
    @guard(conversation="ticket", app=app)
    def send(text: str) -> str:
        raise TimeoutError

    class Agent:
        @app.workflow(name="Agent.run")
        def run(self) -> None:
            pay()

    pay = app.effect(name="pay")(lambda: 1 / 0)
    assert send("Sorry.").startswith("Do not retry")
    with pytest.raises(surefoot.OutcomeUnknown):
        asyncio.run(run_agent(app, "clerk", "agent", "Refund it.", pay.aio, ()))
    with pytest.raises(surefoot.OutcomeUnknown):
        Agent().run.run("method")
    found = [(each.workflow, each.verdict) for each in check_runs(surefoot.App(store), store)]
    assert found == [("send", "not checked"), ("clerk.run", "not checked"), ("Agent.run", "blocked")]
