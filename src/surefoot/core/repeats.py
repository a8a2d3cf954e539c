"""Notices a run that goes in circles: the same call with the same result, or a short cycle of them, again and again.

An agent's model requests differ each time, since the conversation grows and replies carry fresh ids. So the calls are
followed twice: all of them, and all but those whose site marks them as such requests.
"""

from msgspec import structs

from surefoot.core.chain import checksum
from surefoot.core.events import Recent
from surefoot.core.run import Call, Run
from surefoot.core.timers import is_thread_job

APPROVAL = "repeats"
LONGEST_CYCLE = 5
MODEL_REQUEST = ""  # as a site's `repeats_as`


def cycle(run: Run) -> list[str]:
    """The calls that have come `max_repeats` times in a row, if any have."""
    times = run.start.max_repeats
    for recent in run.usage.recent if times else ():
        for length, streak in enumerate(recent.streaks, 1):
            if times and streak >= length * (times - 1):
                return [said for said, _ in reversed(recent.calls[:length])]
    return []


def details(run: Run) -> dict[str, object]:
    """What the approval shows."""
    return {"times": run.start.max_repeats, "calls": cycle(run)}


# The fold, for a run that has `max_repeats`


def on_outcome(run: Run, call: Call) -> None:
    site, outcome = call.site, call.outcome
    assert outcome is not None
    if site.kind in ("wait", "sleep"):
        return reset(run)
    result = str(outcome.failure).encode() if outcome.failure else bytes(outcome.value)
    mark = checksum(f"{site.kind}\0{site.name}\0{site.repeats_as or site.fingerprint}\0".encode() + result)
    latest = f"{site.name}({site.preview})", mark.hex()
    every, others = run.usage.recent or (Recent(), Recent())
    others = others if site.repeats_as == MODEL_REQUEST else _after(others, latest)
    run.usage = structs.replace(run.usage, recent=(_after(every, latest), others))


def _after(recent: Recent, latest: tuple[str, str]) -> Recent:
    """After A B A B A, the streak for length 2 is 3: each of the last three calls equals the one two before it."""
    earlier = zip(recent.calls, (*recent.streaks, 0), strict=False)
    streaks = tuple(streak + 1 if latest[1] == other else 0 for (_, other), streak in earlier)
    return Recent((latest, *recent.calls[: LONGEST_CYCLE - 1]), streaks)


def on_timer(run: Run, id: str) -> None:
    if not is_thread_job(id):
        reset(run)


def recount(run: Run) -> None:
    """After a rewind, from the turns that are left."""
    reset(run)
    for turn in run.turns if run.start.max_repeats else ():
        if turn.timer:
            on_timer(run, turn.timer)
        elif not turn.is_cancel and run.calls[turn.call].outcome is not None:
            on_outcome(run, run.calls[turn.call])


def reset(run: Run) -> None:
    if run.usage.recent:
        run.usage = structs.replace(run.usage, recent=())
