"""States and streams from inside runs."""

import asyncio
import json

import pytest

import surefoot
from surefoot import Invalid, Snapshot

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

WRITER = """
    from surefoot.engine import system

    left = [0]

    def point(name):
        left[0] -= 1
        if not left[0]:
            die()

    system.current.point = point
    app = surefoot.App()
    total, log = app.state("total", checkpoint_every=2), app.stream("log")

    @app.workflow
    def count():
        total.add("n", 1)
        total.update(lambda value: {"n": value["n"] * 10})
        log.append("counted")
        return total.read().value["n"]

    for kill_at in range(1, 40):
        with app.using(tenant=str(kill_at)):
            if not (child := os.fork()):
                left[0] = kill_at
                count.run("run")
                os._exit(0)
            was_killed = os.waitpid(child, 0)[1] == signal.SIGKILL
            left[0] = -1
            print(count.run("run"), flush=True)
        if not was_killed:
            break
"""


@sqlite_only
def test_a_write_happens_once_wherever_the_process_is_killed(app, programs):
    results = programs.run(programs.write(WRITER)).stdout.split()
    assert 8 < len(results) < 39 and set(results) == {"10"}
    for point in range(1, len(results) + 1):
        with app.using(tenant=str(point)):
            assert (app.state("total").read(), len(app.stream("log").events())) == (Snapshot({"n": 10}, 2), 1)


def fails_once(app):
    """A step that fails the run the first time, so that a retry replays all that came before it."""
    tries = []

    @app.step
    def stumble():
        tries.append(1)
        if len(tries) == 1:
            raise RuntimeError("stumbled")

    return stumble


def test_replay_copies_what_was_read_and_written_and_calls_no_function(app):
    state, log, stumble, calls, seen = app.state("s"), app.stream("log"), fails_once(app), [], []
    count = app.projection(initial=0, name="count")(lambda n, event: calls.append("fold") or n + 1)

    @app.workflow
    def work():
        found = [state.update(lambda value: calls.append("update") or {"n": 1}), log.append("x", b"\0"), state.read()]
        for wrong in (lambda: state.set({"n": 2}, expect=0), lambda: state.update(lambda value: value["missing"])):
            try:
                wrong()
            except (surefoot.Conflict, KeyError) as error:
                found.append((type(error), getattr(error, "found", None)))
        seen.append([*found, log.project(count), log.events(), app.streams()])
        stumble()

    with pytest.raises(RuntimeError):
        work.run("r")
    state.delete()
    log.delete()
    app.get("r").retry()
    work.run("r")
    assert seen[0] == seen[1]
    assert seen[0][:6] == [1, 1, Snapshot({"n": 1}, 1), (surefoot.Conflict, 1), (KeyError, None), Snapshot(1, 1)]
    assert (calls, app.streams()) == (["update", "fold"], [])


@sqlite_only
def test_a_step_may_write_only_under_an_id(app):
    state, log, tries = app.state("s"), app.stream("log"), []
    log.append("first")

    @app.step(retries=2, backoff=0.001)
    def flaky():
        for unguarded in (lambda: state.add("n"), lambda: log.append("x"), state.compensate, state.delete):
            with pytest.raises(Invalid, match="a retry would repeat it"):
                unguarded()
        tries.append(state.add("n", 1, id=surefoot.current().key))
        if len(tries) < 3:
            raise OSError
        return state.read().value

    assert app.workflow(name="work")(lambda: flaky()).run("r") == {"n": 1}
    assert tries == [1, 1, 1]


def test_parallel_branches_leave_one_order_live_replayed_and_rebuilt(app, programs, raw):
    state, stumble, seen = app.state("s", checkpoint_every=3), fails_once(app), []

    @app.step
    async def think(branch):
        await asyncio.sleep(0.002 * (5 - branch))

    async def branch(number):
        await think(number)
        await state.aio.push("list", number)
        return (await state.aio.read()).value["list"]

    @app.workflow
    async def work():
        seen.append((await asyncio.gather(*map(branch, range(5))), (await state.aio.read()).value["list"]))
        stumble()

    with pytest.raises(RuntimeError):
        asyncio.run(work.run("r"))
    app.get("r").retry()
    asyncio.run(work.run("r"))
    reader = programs.write('print(surefoot.App().state("s").read().value["list"])')
    from_checkpoint = json.loads(programs.run(reader).stdout)
    assert raw.sql("DELETE FROM checkpoints RETURNING revision") == [(3,)]
    assert seen[0] == seen[1]
    assert seen[0][1] == from_checkpoint == json.loads(programs.run(reader).stdout)
    assert sorted(from_checkpoint) == list(range(5))


@sqlite_only
def test_a_long_conversation_read_before_every_model_call_costs_linear_space(app, raw):
    @app.step
    def model(messages):
        return f"{len(messages):05000}"

    @app.workflow
    def converse(calls):
        chat = app.state(f"chat-{calls}")
        chat.set({"messages": ["x" * 8000] * 100}, expect=0)
        for _ in range(calls):
            messages = chat.read().value["messages"]
            chat.push("messages", model(messages))
            messages.clear()  # the caller's own copy
        return len(chat.read().value["messages"])

    def stored():
        return sum(
            raw.sql(f"SELECT total(length({what}")[0][0] for what in ("body)) FROM events", "value)) FROM checkpoints")
        )

    assert converse.run("a", 100) == 200
    hundred = stored()
    assert converse.run("b", 200) == 300
    assert hundred < 4 * 1_300_000
    assert stored() - hundred < 4 * 1_800_000


@sqlite_only
@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
@pytest.mark.parametrize("verb", ["read", "add", "update", "compensate", "events"])
def test_a_damaged_state_blocks_the_run_until_it_is_restored(app, raw, verb, is_async):
    app.state("s").add("n", 1200)
    arguments, caught = {"add": ["n"], "update": [dict]}.get(verb, []), []

    def work():
        try:
            getattr(app.state("s"), verb)(*arguments)
        except Exception as error:
            caught.append(error)
        return "done"

    async def work_async():
        try:
            await getattr(app.state("s").aio, verb)(*arguments)
        except Exception as error:
            caught.append(error)
        return "done"

    workflow = app.workflow(work_async if is_async else work)

    def run():
        return asyncio.run(workflow.run("r")) if is_async else workflow.run("r")

    raw.alter_event("s", 1, b"1200", b"1300")
    with pytest.raises(surefoot.Blocked, match="revision 1 was altered"):
        run()
    assert app.get("r").status() == "blocked"
    raw.alter_event("s", 1, b"1300", b"1200")
    app.get("r").retry()
    assert (run(), caught) == ("done", [])
    assert len(app.state("s").events()) == (1 if verb in ("read", "events") else 2)


@sqlite_only
@pytest.mark.parametrize("verb", ["events", "project"])
def test_an_event_that_todays_code_cannot_read_blocks_the_run(app, verb):
    log = app.stream("log")
    log.append("added", 1)
    app.upcast("added", version=2)(lambda units: units + 1)
    total = app.projection(initial=0, name="total")(lambda n, event: n + event.data)
    work = app.workflow(name="work")(lambda: log.events()[0].data if verb == "events" else log.project(total).value)
    with pytest.raises(surefoot.Blocked, match="nothing brings version 1 to 2"):
        work.run("r")
    assert app.get("r").status() == "blocked"
    app.upcast("added", version=1)(lambda units: units * 10)
    app.get("r").retry()
    assert work.run("r") == 11
