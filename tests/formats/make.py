"""Writes a store of today's format, and its export: `python -m tests.formats.make tests/formats/vN`.

Run it once for each new format version. The files of a released version are never written again.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback

import surefoot
from surefoot.engine import system
from tests.formats import program, program_2
from tests.formats.program import AWKWARD, Stocked, app, eventful, level, parent, send, simple, world
from tests.support.programs import eventually

BY = "operator"


def raising(error):
    def act(what):
        raise error

    return act


def attempt(call, *arguments):
    with contextlib.suppress(surefoot.Error):
        call(*arguments)


def make_runs(command):
    subprocess.run([sys.executable, "-m", "tests.formats.make", "--crash"])
    attempt(simple.run, "crashed", "i")
    simple.run("succeeded", "a")
    simple.run("pruned", "b")
    command("prune", "pruned")
    handle = asyncio.run(eventful.start("waiting", AWKWARD))
    handle.signal("early", "not a number", by=BY)
    handle.signal("early", 5, by=BY)
    with app.worker():
        eventually(lambda: [each.name for each in handle.pending()] == ["approve"] and not handle.describe()["owner"])
        eventually(lambda: handle.describe()["calls"][3]["attempts"][0]["stopped"])
    subprocess.run([sys.executable, "-m", "tests.formats.make", "--crash", "orphaned"])
    world["send"] = raising(TimeoutError("no reply"))
    attempt(send.once, "unknown", "c")
    attempt(parent.run, "resolved", "d")
    app.get("resolved").resolve("applied", result="sent d", note="checked", by=BY)
    world["send"] = raising(surefoot.NotApplied("refused"))
    attempt(simple.run, "failed", "e")
    app.get("failed").retry(by=BY)
    attempt(simple.run, "failed", "e")
    changed = surefoot.App().workflow(name="simple")(lambda what: program.price.fn())
    attempt(simple.run, "blocked", "f")
    app.get("blocked").retry(by=BY)
    attempt(changed.run, "blocked", "f")
    simple.start("cancelled", "g").cancel(by=BY)
    with app.using(tenant="other"):
        simple.start("queued", "h")


def make_streams(command):
    notes = app.state("notes", checkpoint_every=2)
    notes.set({"title": "first", "awkward": AWKWARD}, expect=0)
    notes.push("lines", "one", id="line 1")
    notes.update(lambda value: {"title": "second"})
    notes.compensate()
    for name in ("stock", "pruned stock"):
        for units in (10, -3, 1):
            app.stream(name).append("stocked", Stocked(units), id=f"units {units}")
            app.stream(name).project(level)
    command("prune", "pruned stock", "--history", "--older-than", "0")


def main(stem, *rest):
    # Nothing about the machine that made the files goes into them.
    system.current.new_owner = lambda: "host"
    system.current.is_dead = lambda owner: not app._place().engine.runners()
    traceback.format_exception = lambda error: ["(a traceback)"]
    # Its leases have lapsed and its runs are due on any machine, even one whose clock is slow.
    time.time = lambda now=time.time: now() - 3 * 365 * 86400
    if stem == "--crash":
        world["send"] = lambda what: os.kill(os.getpid(), signal.SIGKILL)
        simple.run(*rest or ["crashed"], "i")
    os.environ["SUREFOOT_STORE"] = stem + ".db"

    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "surefoot", *arguments], check=True, stdout=subprocess.PIPE).stdout

    with app.using(tenant=program_2.TENANT):
        program_2.make()
    make_runs(command)
    make_streams(command)
    with app.using(tenant=program_2.TENANT):
        program_2.leave_work()
    with open(stem + ".jsonl", "wb") as export:
        export.write(command("export"))


main(*sys.argv[1:])
