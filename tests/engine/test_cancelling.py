"""A cancel reaches a whole tree of runs, and says only what is true."""

import asyncio
import threading

import pytest

import surefoot
from surefoot import Cancelled
from tests.support.programs import PATIENCE, eventually


def test_a_long_chain_of_children_is_cancelled(sqlite_app):
    depth = 350

    @sqlite_app.workflow
    async def link(n: int):
        if n < depth:
            return await link.run(str(n + 1), n + 1)
        at_the_end.set()
        await surefoot.aio.wait("go")

    async def main():
        task = asyncio.create_task(link.run("0", 0))
        await at_the_end.wait()
        await (await sqlite_app.aio.get("0")).aio.cancel()
        with pytest.raises(Cancelled):
            await task

    at_the_end = asyncio.Event()
    asyncio.run(asyncio.wait_for(main(), 2 * PATIENCE))
    eventually(lambda: len(sqlite_app.runs(status="cancelled")) == depth + 1)


def test_a_cancel_reaches_the_children_of_a_child_that_has_ended(clock, app):
    grandchild = app.workflow(name="grandchild")(lambda: surefoot.wait("go"))
    child = app.workflow(name="child")(lambda: grandchild.start("grandchild") and None)
    handle = app.workflow(name="parent")(lambda: [child.run("child"), surefoot.wait("go")]).start("parent")
    with app.worker():
        clock.advance(1)
        handle.cancel()
        clock.advance(1)
    statuses = {run.id: run.status() for run in app.runs()}
    assert statuses == {"parent": "cancelled", "child": "succeeded", "grandchild": "cancelled"}


def test_a_parent_has_not_stopped_while_its_childs_tool_runs_on(clock, app):
    tool = app.step(name="tool")(lambda: clock.sleep(20))
    child = app.workflow(name="child")(lambda: tool())
    handle = app.workflow(name="parent")(lambda: child.run("child")).start("parent")
    with app.worker():
        clock.advance(1)
        handle.cancel()
        clock.advance(8)
        seen = handle.describe()
        assert (seen["status"], seen["cancel"]["stopped"]) == ("cancelled", False)
        clock.advance(13)
        assert handle.describe()["cancel"]["stopped"]


@pytest.mark.parametrize("where", ["step", "wait", "child"])
def test_cancelling_a_run_without_an_effect_parks_nothing(app, raw, where):
    entered, release = threading.Event(), threading.Event()
    tool = app.step(name="tool")(lambda: entered.set() or release.wait(PATIENCE))
    child = app.workflow(name="child")(lambda: tool())
    bodies = {"step": tool, "wait": lambda: entered.set() or surefoot.wait("go"), "child": lambda: child.run("child")}
    flow = app.workflow(name="flow")(lambda: bodies[where]())
    threading.Thread(target=lambda: entered.wait(PATIENCE) and app.get("id").cancel()).start()
    with pytest.raises(Cancelled):
        flow.run("id")
    release.set()
    eventually(lambda: all(run.describe()["owner"] is None for run in app.runs()))
    assert [body for (body,) in raw.sql("SELECT body FROM events") if b"run.parked" in body] == []
