"""A thread that cannot be started, or Ctrl-C at any point, gives an error or a retry and never a hang."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest

import surefoot
from surefoot.engine import system
from surefoot.store.committer import Committer, Write

PATIENCE = 30
PACKAGE = os.path.dirname(surefoot.__file__)
ENGINE = tuple(os.path.join(PACKAGE, part) for part in ("engine", "api", os.path.join("store", "committer.py")))


def outcome_of(call, what):
    """The call's result or its error. It runs on a thread of its own, so that a hang is a failure."""
    outcomes = []

    def attempt():
        try:
            outcomes.append(call())
        except BaseException as error:
            outcomes.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert outcomes, f"{what} hangs"
    return outcomes[0]


class ShortOfThreads(system.System):
    def __init__(self, failing):
        super().__init__()
        self.failing, self.has_failed, self._starts = failing, False, itertools.count()

    def spawn(self, task, *args, **kwargs):
        if next(self._starts) == self.failing:
            self.has_failed = True
            raise RuntimeError("can't start new thread")
        return super().spawn(task, *args, **kwargs)


def define(app, sent):
    step = app.step(name="step", retries=1, backoff=0.001)(lambda n: n)
    effect = app.effect(name="effect")(lambda: sent.append(surefoot.current().run_id) or 3)
    in_def = app.workflow(name="in_def")(lambda: step(1) + step(2) + effect())

    @app.workflow
    async def in_async():
        return sum(await asyncio.gather(step.aio(1), step.aio(2))) + await effect.aio()

    return {"def": in_def.run, "async": lambda id: asyncio.run(in_async.run(id))}


@pytest.mark.parametrize("kind", ["def", "async"])
def test_a_thread_that_cannot_be_started_hangs_nothing(sqlite_store, kind):
    sent = []
    for failing in itertools.count():
        with system.installed(short := ShortOfThreads(failing)), contextlib.closing(surefoot.App(sqlite_store)) as app:
            run = define(app, sent)[kind]
            what = f"after start {failing} failed, the"
            first = outcome_of(lambda: run(f"first-{failing}"), f"{what} run")  # noqa: B023
            short.failing = None
            assert first == 6 or isinstance(first, RuntimeError | surefoot.Error)
            assert outcome_of(lambda: run(f"next-{failing}"), f"{what} next run") == 6  # noqa: B023
        if not short.has_failed:
            break
    assert failing > 1 and len(sent) == len(set(sent))


def interrupted(call, point):
    """Raise KeyboardInterrupt on entry to one of the engine's functions, which is where Python delivers signals."""
    entries, landed = itertools.count(), []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(ENGINE) and next(entries) == point:
            landed.append(f"{frame.f_code.co_qualname}, called by {frame.f_back.f_code.co_qualname}")
            raise KeyboardInterrupt

    def attempt():
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)

    outcome = outcome_of(attempt, f"the call that was interrupted at point {point}")
    assert outcome is None or isinstance(outcome, KeyboardInterrupt), (outcome, landed)
    return landed[0] if landed else None


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["run", "start", "signal", "state"])
def test_ctrl_c_at_any_point_leaves_the_process_able_to_go_on(sqlite_store, kind):
    app = surefoot.App(sqlite_store, lease=2)
    step = app.step(name="step")(lambda: "done")
    flow = app.workflow(name="flow")(lambda: step())
    flow.run("warm")
    calls = {
        "run": flow.run,
        "start": flow.start,
        "signal": lambda id: app.get(id).signal("go"),
        "state": lambda id: app.state("tally").add(id),
    }
    for point in itertools.count():
        id = f"interrupted-{point}"
        if kind == "signal":
            flow.start(id)
        if not (where := interrupted(lambda: calls[kind](id), point)):  # noqa: B023
            break
        assert outcome_of(lambda: flow.run(f"next-{point}"), f"after Ctrl-C in {where}, a run") == "done"  # noqa: B023
    assert point > 10
    for earlier in range(point) if kind != "state" else ():
        assert outcome_of(lambda: flow.run(f"interrupted-{earlier}"), f"resuming from {earlier}") == "done"  # noqa: B023
    app.close()


def test_after_a_handled_ctrl_c_a_cancel_is_only_a_cancel(clock, sqlite_app):
    """Ctrl-C waits for an effect in flight, which on this clock would be for ever. A cancel does not."""

    @sqlite_app.effect
    async def slow() -> str:
        entered.set()
        await release.wait()
        return "sent"

    async def main():
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            asyncio.current_task().uncancel()
        task = asyncio.create_task(slow.once("id"))
        await entered.wait()
        task.cancel()
        await asyncio.wait([task], timeout=PATIENCE)
        was_prompt = task.cancelled()
        release.set()
        return was_prompt, await slow.once("id")

    entered, release = asyncio.Event(), asyncio.Event()
    assert asyncio.run(main()) == (True, "sent")


@pytest.mark.parametrize("is_stubborn", [False, True])
def test_ctrl_c_as_an_outage_is_declared_leaves_no_write_unanswered(is_stubborn):
    class Down:
        patience, is_down = 0, True

        def write(self, job):
            if self.is_down:
                raise surefoot.StoreError("the disk is full", transient=True)

    def declare(point):
        store, tasks, outages, errors = Down(), [], [], {}
        committer = Committer(
            store,
            later=lambda delay, task: tasks.append(task),
            clock=lambda: 0.0,
            point=lambda name: None,
            on_outage=outages.append,
            stall=1,
        )
        for name, stubborn in (("first", False), ("second", is_stubborn)):
            committer.submit(Write(print, lambda _, error, name=name: errors.update({name: error}), stubborn))
        landed = interrupted(committer.flush, point)
        store.is_down = False
        committer.flush()
        for task in tasks:
            task()
        assert errors.keys() == {"first", "second"}, landed
        assert bool(errors["first"]) == bool(outages), landed
        assert errors["second"] is (None if is_stubborn else errors["first"]), landed
        return landed

    landings = list(itertools.takewhile(bool, map(declare, itertools.count())))
    assert any("_declare_outage" in each for each in landings)
