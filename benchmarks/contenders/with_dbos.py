"""DBOS with its default options. It is a singleton: one contender a process."""

import contextlib
import sqlite3

from dbos import DBOS, SetWorkflowID

from benchmarks import model
from benchmarks.workload import require_full_sync, work


@DBOS.step()
def call(run: str, number: int) -> dict:
    return work(run, number)


@DBOS.step()
async def call_async(run: str, number: int) -> dict:
    return work(run, number)


@DBOS.workflow()
def agent(run: str, steps: int) -> None:
    for number in range(steps):
        call(run, number)


@DBOS.workflow()
async def agent_async(run: str, steps: int) -> None:
    for number in range(steps):
        await call_async(run, number)


@DBOS.step()
async def ask(run: str, messages: list[dict]) -> dict:
    return await model.complete(run, messages)


@DBOS.workflow()
async def chat(run: str, turns: int) -> None:
    messages = []
    for turn in range(turns):
        messages.append(model.tool_result(turn))
        messages.append(await ask(run, messages))


class Contender:
    def __init__(self, address):
        is_file = "://" not in address
        url = f"sqlite:///{address}" if is_file else address
        dbos = DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
        DBOS.launch()
        if is_file:
            with dbos._sys_db.engine.connect() as connection:
                require_full_sync("DBOS", connection.exec_driver_sql("PRAGMA synchronous").scalar())

    def run(self, id, steps):
        with SetWorkflowID(id):
            agent(id, steps)

    async def run_async(self, id, steps):
        with SetWorkflowID(id):
            await agent_async(id, steps)

    async def converse(self, id, turns):
        with SetWorkflowID(id):
            await chat(id, turns)

    def close(self):
        DBOS.destroy()


class OnWal(Contender):
    """DBOS leaves SQLite on its rollback journal, which syncs more often. The journal mode stays with the file."""

    def __init__(self, address):
        with contextlib.closing(sqlite3.connect(address)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
        super().__init__(address)
