"""Waking a conversation in a new process, early and late in its life.

A turn is a signal with an id and a step. Halfway through a generation, a new process opens the SQLite store, signals
the run, and takes it to its next step.
"""

import contextlib
import shutil

import surefoot
from benchmarks.apart import apart
from benchmarks.figures import Row, Target, in_turns, scaled, timed
from benchmarks.prepared import store_in
from benchmarks.workload import REPLY

TURNS, LENGTH, ROUNDS = scaled(20_000), 100, scaled(5)


def talk_until(store, first, last):
    """Each turn's step sends the next message, so one process can hold the whole conversation."""
    app = surefoot.App(store)

    def send(turn):
        chat.get("chat").signal("message", turn, id=f"message {turn}")

    @app.step(name="think")
    def think(turn: int) -> str:
        if turn == last:
            raise KeyboardInterrupt
        send(turn + 1)
        return REPLY

    @app.workflow(name="chat")
    def chat(earlier: list[str]) -> None:
        surefoot.continue_as_new([think(surefoot.wait("message", int)) for _ in range(LENGTH)][-10:])

    def talk():
        chat.start("chat", [])
        send(first)
        with contextlib.suppress(KeyboardInterrupt):
            chat.run("chat", [])

    with contextlib.closing(app):
        return 1000 * timed(talk)


def prepare(shared):
    places = (LENGTH // 2, TURNS + LENGTH // 2)
    return {turn: store_in(shared / f"turn-{turn}", talk_until, 0, turn) for turn in places}


def measure(folder):
    def waking(turn):
        def wake(number):
            return apart(talk_until, shutil.copy(stores[turn], folder / f"{turn}-{number}.db"), turn + 1, turn + 1)

        return wake

    places = list(stores := prepare(folder.parent))
    early, late = in_turns(ROUNDS, "ms", {f"Cold wake-up at turn {turn:,}": waking(turn) for turn in places}).values()
    yield from (
        early,
        late,
        Row.of(
            f"Waking in a new process at turn {places[0]} / {places[1]:,}, continuing as new every {LENGTH}",
            early,
            late,
        ),
        Target("A cold wake-up at the end, against one at the start", late.median / early.median, at_most=2),
    )
