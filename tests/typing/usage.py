"""Checked by mypy, never run. An unused `type: ignore` is an error, so each marks a mistake that must be caught."""

from typing import Any, assert_type

import surefoot
from surefoot import Handle

app = surefoot.App()


@app.step(retries=3)
def draft(order: str) -> str:
    return order


@app.effect
async def refund(order: str, cents: int = 0) -> int:
    return cents


@refund.lookup(settle=5)
async def find(order: str, cents: int = 0) -> int | None:
    return None


@app.workflow
def blocking(order: str) -> str:
    assert_type(surefoot.wait("go", bool), bool)
    return assert_type(draft(order), str)


@app.workflow(name="other")
async def awaited(order: str) -> int:
    assert_type(await surefoot.aio.wait("go", bool), bool)
    assert_type(await draft.aio(order), str)
    return assert_type(await refund(order), int)


@app.workflow
def untyped() -> Any:
    pass


class Agent:
    @app.effect(dedupe_window=60)
    def send(self, text: str) -> bool:
        return True

    @app.step
    async def think(self, text: str) -> str:
        return text

    @app.workflow
    async def talk(self, text: str) -> bytes:
        assert_type(self.send(text), bool)
        return assert_type(await self.think(text), str).encode()


async def main(agent: Agent) -> None:
    assert_type(blocking.run("id", "order"), str)
    assert_type(blocking.start("id", order="order"), Handle[str])
    assert_type(blocking.get("id").result(), str)
    assert_type(await blocking.aio.run("id", "order"), str)
    assert_type(await awaited.run("id", "order"), int)
    assert_type(await awaited.start("id", "order"), Handle[int])
    assert_type(await awaited.get("id").aio.result(), int)
    assert_type(await refund.once("id", "order", cents=5), int)
    assert_type(await app.get("id").aio.status(), surefoot.Status)
    assert_type(app.get("id").pending(), list[surefoot.Pending])
    assert_type(untyped.run("id"), Any)
    assert_type(agent.send.once("id", "text"), bool)
    assert_type(await agent.talk.run("id", "text"), bytes)
    assert_type(draft.fn("order"), str)

    blocking.run("id", 7)  # type: ignore[arg-type]
    blocking.run("id")  # type: ignore[call-arg]
    await refund.once("id", "order", cent=5)  # type: ignore[call-arg]
    agent.send.once("id", b"text")  # type: ignore[arg-type]
    draft.once("id", "order")  # type: ignore[attr-defined]
    app.step(on_stall="ignore")  # type: ignore[call-overload]
    app.get("id").resolve("maybe")  # type: ignore[arg-type]
