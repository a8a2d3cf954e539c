"""A run that goes in circles is held, and one that polls or gets somewhere is not."""

import asyncio

import pytest

import surefoot


@pytest.mark.parametrize(
    ("queries", "made"),
    [("a" * 9, 3), ("x" + "ab" * 9, 7), ("abcde" * 4, 15), ("abcdef" * 4, 24), ("aabaacaad", 9), ("aab" * 4, 9)],
)
def test_a_cycle_of_up_to_five_calls_is_held(clock, sqlite_app, queries, made):
    calls = []
    search = sqlite_app.step(name="search")(calls.append)
    agent = sqlite_app.workflow(name="agent", max_repeats=3)(lambda: [search(each) for each in queries])
    with sqlite_app.worker():
        handle = agent.start("id")
        clock.advance(1)
    assert (len(calls), handle.status()) == (made, "succeeded" if made == len(queries) else "waiting")


def test_yes_starts_the_count_again_and_no_cancels(clock, app):
    sent = []
    mail = app.effect(name="mail")(sent.append)
    agent = app.workflow(name="agent", max_repeats=3)(lambda: [mail.once(f"mail/{n}", "hello") for n in range(99)])
    handle = agent.start("id")
    for answer, count in ((True, 3), (False, 6)):
        with app.worker():
            clock.advance(1)
        [request] = handle.pending()
        assert (len(sent), request.name, request.details["times"]) == (count, "repeats", 3)
        assert "hello" in request.details["calls"][0]
        handle.signal(request.id, answer)
    assert (len(sent), handle.status(), handle.pending()) == (6, "cancelled", [])


@pytest.mark.parametrize(
    ("pause", "status"),
    [
        (lambda: surefoot.aio.sleep(1), "succeeded"),
        (lambda: asyncio.sleep(1), "succeeded"),
        (lambda: surefoot.aio.wait("go"), "succeeded"),
        (lambda: asyncio.to_thread(int), "waiting"),
    ],
    ids=["sleep", "asyncio.sleep", "wait", "a thread is no pause"],
)
def test_polling_is_not_held(clock, sqlite_app, pause, status):
    poll = sqlite_app.step(name="poll")(lambda: "pending")

    @sqlite_app.workflow(max_repeats=2)
    async def agent():
        for _ in range(5):
            await poll.aio()
            await pause()

    handle = asyncio.run(agent.start("id"))
    for _ in range(5):
        handle.signal("go")
    with sqlite_app.worker():
        clock.advance(10)
        for _ in handle.watch():
            if handle.status() == status:
                break
    assert handle.status() == status


def test_model_requests_that_differ_each_time_do_not_hide_a_loop(clock, sqlite_app):
    calls = []
    think = sqlite_app.step(name="think", match="name")(lambda turn: {"id": turn, "query": "a"})
    search = sqlite_app.step(name="search")(calls.append)
    agent = sqlite_app.workflow(name="agent", max_repeats=3)(lambda: [search(think(n)["query"]) for n in range(9)])
    with sqlite_app.worker():
        handle = agent.start("id")
        clock.advance(1)
    assert (len(calls), [each.name for each in handle.pending()]) == (3, ["repeats"])


def test_the_same_call_with_new_results_is_progress(sqlite_app):
    pages = iter(range(9))
    read = sqlite_app.step(name="read")(lambda: next(pages))
    assert sqlite_app.workflow(name="agent", max_repeats=2)(lambda: [read() for _ in range(9)]).run("id")[-1] == 8


def test_one_time_is_no_repeat(sqlite_app):
    with pytest.raises(surefoot.Invalid, match="max_repeats must be a whole number, 2 or more"):
        sqlite_app.workflow(name="agent", max_repeats=1)(print)
