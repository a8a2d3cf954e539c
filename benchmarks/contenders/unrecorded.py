"""The floor for agents: the same conversations on asyncio, with nothing recorded."""

from benchmarks import model


class Contender:
    def __init__(self, address):
        pass

    async def converse(self, id, turns):
        messages = []
        for turn in range(turns):
            messages.append(model.tool_result(turn))
            messages.append(await model.complete(id, messages))

    def close(self):
        pass
