import asyncio

import pytest

import surefoot
from surefoot.core import feed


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
