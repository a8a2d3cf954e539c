"""Costs that must not grow, measured by counting."""

import asyncio

import pytest

import surefoot

YOUNG, OLD = 5, 100


def define_chat(app, is_async, replies):
    """Each time that workflow code gets a reply, live or replayed, it adds to `replies`."""
    reply = app.step(name="reply")(lambda turn: turn)

    def in_def(age: int):
        for turn in range(1000):
            if turn >= age:
                surefoot.wait("message")
            replies.append(reply(turn))

    async def in_async(age: int):
        for turn in range(1000):
            if turn >= age:
                await surefoot.aio.wait("message")
            replies.append(await reply.aio(turn))

    chat = app.workflow(name="chat")(in_async if is_async else in_def)
    return lambda age: asyncio.run(chat.aio.start(f"chat-{age}", age))


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])
def test_a_wake_up_costs_what_is_new_and_not_the_history(meter, app, is_async):
    replies = []
    start = define_chat(app, is_async, replies)

    def costs(age):
        handle = start(age)
        meter.advance(1)
        handle.signal("message")  # a first look from outside may read everything
        meter.advance(1)
        replies.clear()
        read = {
            "signal": meter.cost("events_read", lambda: handle.signal("message")),
            "wake-up": meter.cost("events_read", lambda: meter.advance(1)),
            "status": meter.cost("events_read", handle.status),
        }
        is_cached = is_async or age == OLD  # a short `def` workflow is replayed, so that it holds no thread
        assert (replies, handle.status()) == ([age + 1] if is_cached else [*range(age + 2)], "waiting")
        return read

    with app.worker():
        young, old = costs(YOUNG), costs(OLD)
    assert {what: count for what, count in old.items() if count > young[what] + 5} == {}


@pytest.mark.parametrize("style", ["run", "start"])
def test_children_that_wait_and_end_one_by_one_cost_the_same_each(meter, app, style):
    @app.workflow
    async def child() -> int:
        return await surefoot.aio.wait("go", int)

    async def result_of(id):
        return await (child.run(id) if style == "run" else (await child.start(id)).aio.result())

    @app.workflow
    async def parent(count: int) -> int:
        return sum(await asyncio.gather(*(result_of(f"{count}-{n}") for n in range(count))))

    def cost_of_each(count):
        written, read = meter.total("events_written"), meter.total("events_read")
        handle = asyncio.run(parent.start(str(count), count))
        meter.advance(2)
        for n in range(count):
            app.get(f"{count}-{n}").signal("go", 1)
            meter.advance(0.3)
        meter.advance(1)
        costs = (meter.total("events_written") - written) / count, (meter.total("events_read") - read) / count
        assert handle.result(timeout=0) == count
        return costs

    with app.worker():
        (few_written, few_read), (many_written, many_read) = cost_of_each(6), cost_of_each(24)
    assert many_written <= 1.2 * few_written
    assert many_read <= 1.2 * few_read + 2
