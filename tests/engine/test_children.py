import asyncio
import threading
from dataclasses import dataclass

import pytest

import surefoot
from surefoot import Cancelled, Conflict, OutcomeUnknown
from tests.support.programs import eventually


def test_children_run_once_and_in_parallel(app):
    entered = []

    @app.workflow
    async def child(n: int) -> int:
        entered.append(n)
        if len(entered) == 3:
            all_in.set()
        await all_in.wait()
        return n * 2

    @app.workflow
    async def parent():
        return await asyncio.gather(*(child.run(f"child-{n}", n) for n in (0, 1, 2, 2)))

    all_in = asyncio.Event()
    assert asyncio.run(parent.run("parent")) == [0, 2, 4, 4]
    assert sorted(entered) == [0, 1, 2]
    assert app.get("child-1").describe()["parent"] == {"tenant": "default", "id": "parent"}


def test_a_childs_failure_and_conflict_reach_the_parent(app):
    divisors = [1, 0]
    divide = app.step(name="divide")(lambda: 4 // divisors.pop())
    child = app.workflow(name="child")(lambda n: divide())

    @app.workflow
    def parent():
        result = child.run("child", 1)
        with pytest.raises(Conflict):
            child.run("child", 2)
        return result

    with pytest.raises(ZeroDivisionError):
        parent.run("parent")
    app.get("parent").retry()
    assert parent.run("parent") == 4


def test_an_unknown_effect_parks_every_run_above_it_and_resolving_frees_them(app):
    sent = []
    send = app.effect(name="send")(lambda: sent.append(1) or 1 / 0)
    child = app.workflow(name="child")(lambda: send.once("effect"))
    parent = app.workflow(name="parent")(lambda: child.run("child"))
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            parent.run("parent")
    assert [run.status() for run in app.runs()] == ["unknown"] * 3
    with app.worker():
        app.get("parent").resolve("applied", result="sent")
        assert eventually(lambda: app.get("parent").status() == "succeeded")
    assert (app.get("parent").result(), sent) == ("sent", [1])


@pytest.mark.parametrize("style", ["run", "start"])
def test_a_parent_holds_no_slot_while_its_child_waits(app, style):
    child = app.workflow(name="child")(lambda: surefoot.wait("go", str))
    parent = app.workflow(name="parent")(
        lambda: child.run("child") if style == "run" else child.start("child").result()
    )
    with app.worker(concurrency=1):
        handle = parent.start("parent")
        eventually(
            lambda: (
                [(seen["status"], seen["owner"]) for seen in map(surefoot.Handle.describe, app.runs())]
                == [("waiting", None)] * 2
            )
        )
        app.get("child").signal("go", "went")
        assert handle.result(timeout=30) == "went"


def test_cancelling_reaches_children_but_not_runs_that_were_only_shared(app):
    entered, release = threading.Event(), threading.Event()
    slow = app.step(name="slow")(lambda: entered.set() or release.wait())
    child = app.workflow(name="child")(lambda: slow())

    @app.workflow
    def parent():
        child.start("queued")
        child.start("shared")
        child.run("running")

    child.start("shared")
    threading.Thread(target=lambda: entered.wait() and app.get("parent").cancel()).start()
    with pytest.raises(Cancelled):
        parent.run("parent")
    statuses = {run.id: run.status() for run in app.runs()}
    release.set()
    assert statuses == {"parent": "cancelled", "queued": "cancelled", "running": "cancelled", "shared": "queued"}


def test_a_signal_from_workflow_code_is_sent_once(app):
    receiver = app.workflow(name="receiver")(lambda: surefoot.wait("go")).start("receiver")
    seen = []

    @app.workflow
    def sender():
        seen.append(app.get("receiver").status())
        app.get("receiver").signal("go", 1)
        return 1 / (len(seen) - 1)

    with pytest.raises(ZeroDivisionError):
        sender.run("sender")
    kept = receiver.describe()["signals_kept"]
    receiver.cancel()
    app.get("sender").retry()
    sender.run("sender")
    assert seen == ["queued", "queued"]
    assert receiver.describe()["signals_kept"] == kept and [each["by"] for each in kept] == ["run 'sender'"]


def test_a_child_that_has_vanished_blocks_its_parent_and_is_not_sent_again(app, raw):
    sent = []
    send = app.effect(name="send")(lambda: [sent.append(1), 1 / 0])
    parent = app.workflow(name="parent")(lambda: send.once("child"))
    with pytest.raises(OutcomeUnknown):
        parent.run("parent")
    app.get("child").resolve("applied")
    raw.sql("DELETE FROM events WHERE stream IN (SELECT serial FROM streams WHERE name = 'child')")
    raw.sql("DELETE FROM streams WHERE name = 'child'")
    with pytest.raises(surefoot.Blocked, match="child run 'child' is missing"):
        parent.run("parent")
    assert sent == [1]


@dataclass
class Quote:
    cents: int


class SoldOut(Exception):
    pass


def test_another_runs_result_has_the_same_type_inside_a_workflow_as_outside(app):
    @app.workflow(raises=SoldOut)
    def quote(cents: int) -> Quote:
        if not cents:
            raise SoldOut
        return Quote(cents)

    @app.workflow
    def parent():
        with pytest.raises(SoldOut):
            app.get("none").result()
        return app.get("some").result() == Quote(5)

    quote.run("some", 5)
    with pytest.raises(SoldOut):
        quote.run("none", 0)
    assert parent.run("parent") is True
