"""Surefoot with its default options, supervision among them."""

import surefoot
from benchmarks import model
from benchmarks.workload import work


class Contender:
    kind = "step"

    def __init__(self, address):
        app = self.app = surefoot.App(address)
        register = getattr(app, self.kind)

        @register
        def call(run: str, number: int) -> dict:
            return work(run, number)

        @register
        async def call_async(run: str, number: int) -> dict:
            return work(run, number)

        @app.workflow
        def agent(run: str, steps: int) -> None:
            for number in range(steps):
                call(run, number)

        @app.workflow
        async def agent_async(run: str, steps: int) -> None:
            for number in range(steps):
                await call_async(run, number)

        self.agent, self.agent_async = agent, agent_async

    def run(self, id, steps):
        self.agent.run(id, id, steps)

    async def run_async(self, id, steps):
        await self.agent_async.run(id, id, steps)

    def commits(self):
        return self.app._place().engine.committer.commits

    def close(self):
        self.app.close()


class Effects(Contender):
    kind = "effect"


class Agents:
    """Each token is emitted, and so is stored for whoever watches the run from any process."""

    def __init__(self, address):
        app = self.app = surefoot.App(address)
        ask = app.step(name="ask")(self.ask)

        @app.workflow
        async def chat(run: str, turns: int) -> None:
            messages = []
            for turn in range(turns):
                messages.append(model.tool_result(turn))
                messages.append(await ask(run, messages))

        self.chat = chat

    @staticmethod
    async def ask(run: str, messages: list[dict]) -> dict:
        tokens = []
        async for token in model.stream(run, messages):
            surefoot.emit(token)
            tokens.append(token)
        return model.reply(tokens)

    async def converse(self, id, turns):
        await self.chat.run(id, id, turns)

    def close(self):
        self.app.close()


class SilentAgents(Agents):
    ask = staticmethod(model.complete)
