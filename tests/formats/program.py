"""The program whose stores are kept here. Its names and calls are frozen along with them."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from decimal import Decimal

import surefoot

app = surefoot.App()
world = {"send": lambda what: f"sent {what}"}
AWKWARD = [b"\xff", 2**80, float("inf"), "\ud800", {1: "one", "$bytes": "no tag"}]


@app.event("stocked", version=2)
@dataclass
class Stocked:
    units: int


@app.projection(initial=0, name="level", checkpoint_every=2)
def level(units: int, event: surefoot.Event) -> int:
    return units + event.data.units


@app.effect(name="send")
def send(what: str) -> str:
    return world["send"](what)


@send.lookup(settle=0)
def find(what: str) -> None:
    return None


@app.step(name="price")
def price() -> Decimal:
    return Decimal("12.50")


@app.step(name="slow", deadline=0.1, timeout=0.6, retries=1, backoff=0)
def slow() -> None:
    if surefoot.current().attempt == 2:
        raise KeyError("second attempt")
    time.sleep(0.3)
    surefoot.progress("moving", 1, 2)
    surefoot.emit("token")
    time.sleep(0.6)


@app.effect(name="lingering")
async def lingering() -> int:
    await asyncio.sleep(0.3)
    return 7


@app.workflow(name="simple")
def simple(what: str) -> str:
    return f"{price()} {send(what)}"


@app.workflow(name="parent")
def parent(what: str) -> str:
    return simple.run(f"child {what}", what)


@app.workflow(name="eventful")
async def eventful(awkward: list) -> list:
    surefoot.now(), surefoot.uuid(), surefoot.patched("first")
    with contextlib.suppress(KeyError):
        await slow.aio()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(lingering(), 0.1)
    await app.state("counter").aio.add("n", await lingering())
    await surefoot.aio.sleep(0)
    return [awkward, await surefoot.aio.wait("early", int), await surefoot.aio.wait("approve", bool, details="all?")]
