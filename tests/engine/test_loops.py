import asyncio
import contextvars

from surefoot.engine import loops

OWNER = contextvars.ContextVar("owner", default=None)


def owners(contexts):
    return sorted(filter(None, (context.get(OWNER) for context in contexts)))


def test_a_loop_shows_whose_callbacks_and_timers_it_holds(each_loop):
    async def main():
        loop = asyncio.get_running_loop()
        for owner, delay in [("later", 60), ("cancelled", 60), ("soon", None)]:
            OWNER.set(owner)
            handle = loop.call_later(delay, print) if delay else loop.call_soon(int)
            if owner == "cancelled":
                handle.cancel()
        return owners(loops.ready(loop)), owners(loops.timers(loop))

    assert asyncio.run(main()) == (["soon"], ["later"])


def test_nothing_is_assumed_of_an_unknown_loop():
    loop = asyncio.AbstractEventLoop()
    assert (loops.ready(loop), loops.timers(loop)) == (None, None)
