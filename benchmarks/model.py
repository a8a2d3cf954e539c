"""A model that streams its reply. It notes when each reply ended, so no contender is trusted to count or time them.

A contender that can hold a conversation has `converse(id, turns)`. In each turn it adds `tool_result(turn)` to its
messages, reads `stream(id, messages)` in one durable step, and adds the reply.
"""

import asyncio
import itertools
import time
from collections import defaultdict

SECONDS, TOKENS = 0.5, 50
_PACKETS = 10  # a timer for each token would cost more than most runtimes do
_PACKET = [" parcel"] * (TOKENS // _PACKETS)
_FOUND = "Order 7 left the depot on Monday, by road, in a box. " * 19

_marks = defaultdict(list)


def tool_result(turn: int) -> dict:
    """About 1,000 bytes."""
    return {"role": "tool", "content": f"{turn}: {_FOUND}"}


def reply(tokens: list[str]) -> dict:
    return {"role": "assistant", "content": "".join(tokens)}


async def stream(run: str, messages: list[dict]):
    """Packets are due at fixed times, so a reader that falls behind finds them waiting, as on a socket."""
    if len(messages) != 2 * len(_marks[run]) - 1:
        raise RuntimeError(f"Call {len(_marks[run])} of {run} was given {len(messages)} messages.")
    began = time.perf_counter()
    for packet in range(1, _PACKETS + 1):
        await asyncio.sleep(began + SECONDS * packet / _PACKETS - time.perf_counter())
        for token in _PACKET:
            yield token
    _marks[run].append(time.perf_counter())


async def complete(run: str, messages: list[dict]) -> dict:
    """A call whose tokens are passed on to nobody."""
    return reply([token async for token in stream(run, messages)])


async def added_latencies(contender, label, agents, turns):
    """For each call, the seconds beyond the model's own since the previous reply ended, or since the run was due."""
    _marks.clear()
    began = time.perf_counter()

    async def agent(number):
        due = began + SECONDS * number / agents
        _marks[id := f"{label}-{number}"].append(due)
        await asyncio.sleep(due - time.perf_counter())
        await contender.converse(id, turns)

    await asyncio.gather(*map(agent, range(agents)))
    if (counts := [len(marks) - 1 for marks in _marks.values()]) != [turns] * agents:
        raise RuntimeError(f"Expected {agents} runs of {turns} calls, but the calls were {counts}.")
    return [after - before - SECONDS for marks in _marks.values() for before, after in itertools.pairwise(marks)]
