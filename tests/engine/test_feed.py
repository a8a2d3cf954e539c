import asyncio
import contextlib

import pytest

import surefoot
from surefoot.core import feed
from surefoot.engine import engine


@pytest.mark.parametrize("fits", [True, False])
def test_a_watcher_who_comes_late_gets_all_of_the_running_attempts_tokens(clock, app, monkeypatch, fits):
    monkeypatch.setattr(feed, "ROWS_KEPT", 4)
    monkeypatch.setattr(feed, "MOST_BYTES_KEPT", feed.MOST_BYTES_KEPT if fits else 500)

    @app.step(retries=1)
    async def answer():
        for token in range(20):
            surefoot.emit(token)
            await surefoot.aio.sleep(1)
        if surefoot.current().attempt == 1:
            raise ConnectionError

    @app.workflow
    async def chat():
        await answer()

    with app.worker():
        handle = asyncio.run(chat.start("id"))
        clock.advance(36)
        reloaded = handle.watch()
        first = next(reloaded)
        clock.advance(10)
    tokens = [(each.attempt, each.data) for each in (first, *reloaded) if each.kind == "emit"]
    assert ([token for attempt, token in tokens if attempt == 2] == [*range(20)]) is fits
    assert (1, 0) not in tokens  # an earlier attempt's are dropped as usual


def test_progress_and_emitted_values_keep_their_order(clock, app):
    values = ["small", "large" * 100, *range(250)]

    @app.step
    def answer():
        for number, value in enumerate(values):
            surefoot.emit(value)
            if number % 120 == 0:
                surefoot.progress(f"after {number}")

    app.workflow(name="chat")(lambda: answer()).run("id")
    seen = [each.message or each.data for each in app.get("id").watch() if each.kind in ("emit", "progress")]
    assert seen == [values[0], "after 0", *values[1:121], "after 120", *values[121:241], "after 240", *values[241:]]


def test_runs_that_stream_take_turns_and_none_is_left_out(clock, app, monkeypatch):
    monkeypatch.setattr(engine, "MOST_RUNS_A_TICK", 1)

    @app.step
    async def answer():
        for token in range(40):
            surefoot.emit(token)
            await surefoot.aio.sleep(engine.TICK_SECONDS)

    @app.workflow
    async def chat():
        await answer()

    def stored(id):
        rows = app._place().engine.store.read(lambda reader: reader.feed(app._place().key("run", id), 0))
        return [[int(bytes(item.data)) for _, item in feed.read_row(*row) if item.kind == "emit"] for row in rows]

    with app.worker():
        for id in "abc":
            asyncio.run(chat.start(id))
        clock.advance(4)
    assert all(10 <= len(stored(id)) <= 16 for id in "abc")  # a third of 40 ticks
    assert all([token for row in stored(id) for token in row] == [*range(40)] for id in "abc")


def test_a_token_comes_after_what_another_process_has_just_appended(clock, app, store):
    """Or a watcher who had seen that event would never get the token."""
    other = surefoot.App(store)

    @app.step
    def answer():
        for token in range(8):
            other.get("id").signal("note")
            surefoot.emit(token)
            surefoot.sleep(0.55)

    app.workflow(name="chat")(lambda: answer()).start("id")
    with app.worker(), contextlib.closing(other):
        clock.advance(10)
    seen = [each.data if each.kind == "emit" else each.kind for each in app.get("id").watch()]
    assert [each for each in seen if each in ("signal", *range(8))] == [
        each for token in range(8) for each in ("signal", token)
    ]
