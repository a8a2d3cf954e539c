"""Pydantic AI's own suite for durable engines. A run is recovered from a copy of its store, taken as it went."""

import contextlib

import apsw
import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import surefoot
from surefoot.integrations.pydantic_ai import SurefootDurability


class Engine:
    name = "Surefoot"

    def __init__(self, folder):
        self.folder = folder
        self.copies = []
        self.is_copying = True
        self.app = surefoot.App(folder / "first.db", lease=0.3, observers=[self.copy_store])

        @self.app.workflow(ignore=("agent",))
        async def workflow(prompt: str, agent) -> str:
            self.replays += 1
            return (await agent.run(prompt)).output

        self.workflow = workflow
        self.replays = 0

    def copy_store(self, update):
        if self.is_copying:
            with contextlib.closing(apsw.Connection(str(self.folder / "first.db"))) as connection:
                self.copies.append(connection.serialize("main"))

    def durability(self):
        return SurefootDurability(self.app)

    async def run(self, agent, prompt):
        self.agent, self.prompt = agent, prompt
        try:
            return await self.carry_on()
        finally:
            self.is_copying = False

    async def recover(self, run, *, after=None):
        wanted = len(run.units) if after is None else after
        for number, copy in enumerate(dict.fromkeys(self.copies)):
            path = self.folder / f"copy-{after}-{number}.db"
            path.write_bytes(copy)
            with self.app.using(store=path):
                if len(self.units("done")) >= wanted:
                    replays = self.replays
                    recovered = await self.carry_on()
                    assert self.replays == replays + 1, "the copy was of a finished run, so nothing was recovered"
                    return recovered
        raise AssertionError("no copy has that many units")

    async def carry_on(self):
        try:
            output = await self.workflow.run("run", self.prompt, self.agent)
        except Exception as error:
            output = error
        return EngineRun("run", output, self.units("done"), failed=self.units("failed"))

    def units(self, state):
        return [call["name"] for call in self.app.get("run").describe()["calls"] if call["state"] == state]


class TestSurefoot(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, tmp_path_factory):
        engine = Engine(tmp_path_factory.mktemp("stores"))
        yield engine
        engine.app.close()
