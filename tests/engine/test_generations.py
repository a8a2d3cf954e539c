import asyncio
import json
import signal
import threading
from pathlib import Path

import pytest
from msgspec.structs import asdict, replace

import surefoot
from surefoot import Conflict, Invalid, NoRun, NotFound, cli
from surefoot.core import chain, events, fold, generations
from surefoot.engine.history import History
from tests.conversation import converse
from tests.support import histories as h
from tests.support.programs import eventually, freeze_outside_a_commit, is_suspended


def counting(app, keys):
    note = app.effect(name="note")(lambda: keys.append(surefoot.current().key))

    @app.workflow(name="count")
    def count(seen: list[int]) -> list[int]:
        number = surefoot.wait("n", int)
        note()
        if number:
            surefoot.continue_as_new([*seen, number])
        return seen

    return count


def test_a_generation_cannot_move_to_another_key_of_its_limit(sqlite_app):
    one_each = sqlite_app.limit("customer", concurrency=1).by(lambda customer: customer)

    @sqlite_app.workflow(name="settle", limit=one_each)
    def settle(customer: str, rest: list[str]) -> str:
        return surefoot.continue_as_new(rest[0], rest[1:]) if rest else customer

    assert settle.run("same", "ann", ["ann", "ann"]) == "ann"
    with pytest.raises(Invalid, match="key of the limit 'customer' from 'ann' to 'bob'"):
        settle.run("other", "ann", ["ann", "bob"])


def test_the_run_goes_on_under_its_id_with_its_signals_and_labels(app):
    count = counting(app, keys := [])
    with app.using(labels={"to": "ann"}, priority=2):
        handle = count.start("id", [])
    for number in (1, 2, 1, 3, 0):
        handle.signal("n", number, id=f"signal {number}")
    assert count.run("id", []) == count.run("id", []) == handle.result() == [1, 2, 3]
    assert len(set(keys)) == len(keys) == 4
    seen = handle.describe()
    assert (seen["generation"], seen["priority"], [call["call"] for call in seen["calls"]]) == (4, 2, [7, 8])
    assert app.runs(labels={"to": "ann"}) == [handle]
    kinds = [update.kind for update in handle.watch()]
    assert (kinds.count("continued"), kinds.count("end")) == (3, 1)
    with pytest.raises(Conflict, match=r'bound to count\(\{"seen":\[\]\}\)'):
        count.run("id", [1])


def test_an_earlier_waits_id_and_an_earlier_signals_id_are_spent(clock, app):
    with app.worker():
        handle = counting(app, []).start("id", [])
        clock.advance(1)
        [first] = handle.pending()
        handle.signal(first.id, 1, id="once")
        clock.advance(1)
        handle.signal("n", 1, id="once")
        with pytest.raises(Conflict, match="is over"):
            handle.signal(first.id, 2)
        clock.advance(1)
        assert [each.id for each in handle.pending()] == ["n#3"] and handle.describe()["generation"] == 2


def test_a_parent_is_woken_by_a_later_generation_and_a_cancel_reaches_an_earlier_child(clock, sqlite_app):
    app, count = sqlite_app, counting(sqlite_app, [])
    parent = app.workflow(name="parent")(lambda: count.run("child", []))

    @app.workflow
    def starter(has_started: bool):
        if not has_started:
            count.start("started", [])
            surefoot.continue_as_new(True)
        surefoot.wait("never")

    with app.worker():
        waiting, starting = parent.start("parent"), starter.start("starter", False)
        for number in (1, 2, 0):
            clock.advance(1)
            app.get("child").signal("n", number)
        starting.cancel()
        clock.advance(1)
    assert (waiting.result(0), app.get("started").status()) == ([1, 2], "cancelled")


def test_it_waits_for_an_effect_in_flight_and_the_same_call_gets_the_receipt(app):
    sent, is_leaving = [], threading.Event()

    @app.effect
    async def pay(cents: int) -> int:
        sent.append(cents)
        await asyncio.to_thread(is_leaving.wait, 60)
        return len(sent)

    @app.workflow
    async def flow(generation: int) -> list[int]:
        if generation == 1:
            task = asyncio.create_task(pay(5))
            await surefoot.aio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            is_leaving.set()
        if generation < 3:
            async with asyncio.TaskGroup():
                surefoot.continue_as_new(generation + 1)
        return [await pay(5), await pay(5)]

    assert (asyncio.run(flow.run("id", 1)), sent) == ([1, 2], [5, 5])


def test_a_signal_that_a_wait_took_and_the_code_never_saw_is_given_back(sqlite_app):
    @sqlite_app.workflow
    async def flow(first: bool) -> list[int]:
        if not first:
            return [await surefoot.aio.wait("n", int, timeout=0)]
        tasks = [asyncio.create_task(surefoot.aio.wait(name, int)) for name in ("n", "leave")]
        await asyncio.sleep(0)
        surefoot.sleep(0.3)  # it blocks the loop, so both waits end and neither is told
        surefoot.continue_as_new(not tasks)

    handle = asyncio.run(flow.start("id", True))
    handle.signal("n", 7)
    assert asyncio.run(flow.run("id", True)) == [7]


def test_an_unknown_effect_holds_the_generation(sqlite_app):
    pay = sqlite_app.effect(name="pay")(lambda: 1 / 0)

    @sqlite_app.workflow
    def flow(first: bool):
        try:
            return first and pay()
        finally:
            if first:
                surefoot.continue_as_new(False)

    with pytest.raises(surefoot.OutcomeUnknown):
        flow.run("id", True)
    assert sqlite_app.get("id").describe()["generation"] == 1
    sqlite_app.get("id").resolve("applied")
    assert flow.run("id", True) is False


def test_a_method_keeps_its_instance_and_mistakes_are_named(sqlite_app):
    class Agent:
        @sqlite_app.workflow(name="loop", ignore=("client",))
        def loop(self, left: int, client=None):
            if left:
                surefoot.continue_as_new(*{2: [1], 1: [0], 7: [], 8: [0, "new"]}[left])
            return type(self).__name__

    assert Agent().loop.run("id", 2) == "Agent"
    for left, message in [(7, "Wrong arguments for loop"), (8, "cannot pass 'client'")]:
        with pytest.raises(Invalid, match=message):
            Agent().loop.run(str(left), left)
    with pytest.raises(NoRun, match="outside a workflow"):
        surefoot.continue_as_new()


def test_a_generation_is_the_same_to_a_reader_who_starts_there():
    run = h.owned(h.intent(), events.Detached(1), h.returned(), h.waiting(call=2), h.signalled(to=2))
    continued = generations.complete(run, generations.request(run.start, []), [h.CHILD])
    fold.apply(run, continued, 5.0)
    cold = fold.begin(h.ME, events.unwrap(events.wrap(continued, 5.0, 0)), 5.0)
    assert asdict(replace(run, calls={})) == asdict(replace(cold, calls={}))
    assert (list(cold.calls), cold.first_call, [each.event.to for each in cold.inbox.values()]) == ([1], 3, [None])


def test_a_frozen_owners_receipt_is_flagged_though_its_generation_has_ended(app, programs):
    source = """
        app = surefoot.App(lease=1)
        pay = app.effect(name="pay")(lambda: print("sending", flush=True) or input())
        app.workflow(name="flow")(lambda first: pay()).run("id", True)
    """
    frozen = programs.start(programs.write(source))
    assert frozen.stdout.readline() == "sending\n"
    freeze_outside_a_commit(frozen, app)
    handle = app.get("id")
    eventually(lambda: handle.status() == "unknown")
    handle.resolve("not_applied")
    pay = app.effect(name="pay")(lambda: "second")
    app.workflow(name="flow")(lambda first: pay() and first and surefoot.continue_as_new(False)).run("id", True)
    frozen.send_signal(signal.SIGCONT)
    frozen.communicate("first\n", timeout=60)
    [finding] = handle.describe()["findings"]
    assert finding.startswith('possible duplicate: pay (call 1, attempt 1) returned "first"')


def test_a_finished_child_of_an_earlier_generation_can_be_pruned(sqlite_app, sqlite_store):
    child = sqlite_app.effect(name="child")(lambda: 1)

    @sqlite_app.workflow
    def flow(name: str):
        child.once(name)
        surefoot.continue_as_new("later") if name == "earlier" else surefoot.wait("never")

    with sqlite_app.worker():
        eventually(flow.start("id", "earlier").pending)
    with pytest.raises(SystemExit):
        cli.main(["prune", "--older-than", "0s", "--store", sqlite_store])
    assert {run.id for run in sqlite_app.runs()} == {"id", "later"}


def test_earlier_generations_are_pruned_while_the_run_lives_and_it_survives_a_move(app, store, tmp_path, capsys):
    def command(store, *words):
        with pytest.raises(SystemExit) as ended:
            cli.main([*words, "--store", store])
        said = capsys.readouterr()
        assert not ended.value.code, said
        return said.out

    count, copy, file = counting(app, []), str(tmp_path / "copy.db"), str(tmp_path / "export.jsonl")
    handle = count.start("id", [])
    for numbers in ((1, 2), (3,)):
        with app.worker():
            for number in numbers:
                handle.signal("n", number, id=str(number))
            eventually(lambda: handle.describe()["generation"] == numbers[-1] + 1 and is_suspended(handle))  # noqa: B023
        assert json.loads(command(store, "prune", "--history", "--json"))["pruned"] == 0
        how = ["id"] if numbers[1:] else ["--older-than", "0s"]
        assert json.loads(command(store, "prune", "--history", *how, "--json"))["pruned"] == 1
    assert next(handle.watch()).kind == "continued" and "generation 4" in command(store, "show", "id")
    Path(file).write_text(command(store, "export"))
    command(copy, "import", file)
    for each in (store, copy):
        command(each, "verify")
        with app.using(store=each):
            for number in (1, 3, 4, 0):
                app.get("id").signal("n", number, id=str(number))
            assert count.run("id", []) == [1, 2, 3, 4]
    command(store, "prune", "id")
    with pytest.raises(NotFound, match="pruned"):
        handle.status()


def test_a_cold_reader_folds_only_the_latest_generation(app):
    handle = counting(app, []).start("id", [])
    for number in (1, 2, 3, 0):
        handle.signal("n", number)
    with app.worker():
        handle.result(60)
    read = []
    history = History(chain.Key("default", "run", "id"), lambda run, event, time: read.append(type(event)))
    app._place().engine.store.read(history.load)
    assert (read[0], read.count(events.Continued), history.run.generation) == (events.Continued, 1, 4)


def test_a_conversation_is_killed_at_every_point_of_a_change_of_generation(store, tmp_path):
    log = converse(store, tmp_path, turns=120, length=3, ahead=4)
    names = [name for _, name in log]
    assert {"before commit", "after commit", "before effect reply", "after effect typing"} <= set(names)
    assert "through" in names, "raise the turns, since a change of generation has gained points"


def test_resolving_a_call_of_an_earlier_generation_is_a_conflict(sqlite_app):
    pay = sqlite_app.effect(name="pay")(lambda: "paid")
    flow = sqlite_app.workflow(name="flow")(lambda is_first: pay() and is_first and surefoot.continue_as_new(False))
    flow.run("id", True)
    with pytest.raises(surefoot.Conflict, match="has continued as new or been rewound since call 1"):
        sqlite_app.get("id").resolve("not_applied", call=1)
    with pytest.raises(surefoot.NotFound, match="has no call 3"):
        sqlite_app.get("id").resolve("not_applied", call=3)
