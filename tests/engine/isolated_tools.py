"""Bodies that misbehave. A subprocess imports this module, so it stays light."""

import asyncio
import ctypes
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import surefoot

app = surefoot.App()
CAP = 3.0  # a body must have started to misbehave by then


@dataclass
class Seen:
    pid: int
    run_id: str
    key: str
    in_effect: bool


class Declined(Exception):
    def __init__(self, code, *, unpicklable):
        super().__init__(code)
        self.code = code


def misbehave(how: str, pids: str) -> None:
    sleeper = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
    Path(f"{pids}.new").write_text(f"{os.getpid()} {sleeper.pid}")
    os.rename(f"{pids}.new", pids)
    surefoot.spend(tokens=5)
    if how == "holds the GIL":
        re.match(r"(a+)+$", "a" * 99 + "b")
    elif how == "segfaults":
        if not os.fork():  # a copy that keeps the connection open
            time.sleep(600)
        ctypes.string_at(0)
    while how == "spins":
        pass
    time.sleep(600)


capped = app.step(name="capped", isolate=True, timeout=CAP)(misbehave)
uncapped = app.step(name="uncapped", isolate=True)(misbehave)
stalling = app.step(name="stalling", isolate=True, deadline=CAP, grace=0, on_stall="cancel")(misbehave)
capped_effect = app.effect(name="capped_effect", isolate=True, timeout=CAP)(misbehave)
trusting_effect = app.effect(name="trusting_effect", isolate=True, not_applied=OSError)(misbehave)


def see() -> Seen:
    current = surefoot.current()
    surefoot.progress("half", 1, 2)
    surefoot.emit("token")
    surefoot.spend(tokens=3)
    return Seen(os.getpid(), current.run_id, current.key, current.in_effect)


@app.effect(isolate=True)
def look(given: Seen | None = None) -> Seen:
    return given or see()


@app.effect(isolate=True)
async def look_awaited() -> Seen:
    await asyncio.sleep(0)
    return see()


@app.effect(isolate=True, declined=Declined)
def decline() -> None:
    raise Declined(402, unpicklable=sys.stdout)


@app.effect(isolate=True)
def until_cancelled() -> str:
    while not surefoot.current().cancelled:
        surefoot.progress("waiting")
        time.sleep(0.01)
    return "noticed"


@app.step(isolate=True, retries=1)
def exit_once() -> int:
    return surefoot.current().attempt if surefoot.current().attempt > 1 else os._exit(3)


@app.step(isolate=True, limit=app.limit("one", concurrency=1))
def pid(number: int) -> int:
    return os.getpid()


@app.workflow
async def many() -> list[int]:
    return await asyncio.gather(*map(pid.aio, range(5)))


@app.effect(isolate=True, ignore=("client",))
def nest(client=None) -> None:
    look.once("inner")


@app.workflow
def use(tool: str, *arguments: str):
    return globals()[tool](*arguments)
