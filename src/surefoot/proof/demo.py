"""One crash, met by three guards. Each has an agent and a provider of its own, and every count is the provider's."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import Error
from surefoot.proof.demo_agent import PARKED_EXIT, RUN_ID, STORE, ask

_PATIENCE = 60


@dataclass
class Lane:
    """What has been seen of one guard so far. It is filled in as the demo goes, so that it can be shown live."""

    guard: str  # "naive", "keys" or "no-keys"
    pid: int | None = None
    killed_by: int | None = None  # the signal
    refunds_at_kill: int | None = None
    parked: bool | None = None  # on being restarted
    refunds_at_restart: int | None = None
    resolved: bool = False
    model_calls: int | None = None
    emails: int | None = None
    refunds: int | None = None


def new_lanes() -> list[Lane]:
    return [Lane("naive"), Lane("keys"), Lane("no-keys")]


def play(lanes: list[Lane]) -> None:
    stopping = threading.Event()

    def play_lane(lane: Lane) -> None:
        with contextlib.closing(_scenes(lane, Path(folder, lane.guard))) as scenes:
            for _ in scenes:
                if stopping.is_set():
                    return

    with tempfile.TemporaryDirectory(prefix="surefoot-demo-") as folder, ThreadPoolExecutor(len(lanes)) as pool:
        try:
            list(pool.map(play_lane, lanes))
        finally:
            stopping.set()


def _scenes(lane: Lane, folder: Path) -> Generator[None, None, None]:
    """Yields wherever an interrupted demo can stop."""
    folder.mkdir()
    with _python(folder, "surefoot.proof.demo_provider", lane.guard) as provider:
        url = _next_line(provider)
        yield
        agent = ("surefoot.proof.demo_agent", lane.guard, url)
        with _python(folder, *agent) as victim:
            lane.pid = victim.pid
            _next_line(provider, victim)  # the refund is committed, and its reply held back
            victim.kill()
            lane.refunds_at_kill, lane.killed_by = len(ask(f"{url}/refunds")), -victim.wait()
        yield
        parked = _finish(folder, *agent, or_exit=PARKED_EXIT) == PARKED_EXIT
        receipts = ask(f"{url}/refunds")
        lane.refunds_at_restart, lane.parked = len(receipts), parked
        yield
        if parked:
            verdict = ("--applied", "--result", json.dumps(receipts[0]))
            _finish(folder, "surefoot", "resolve", RUN_ID, *verdict, "--store", STORE)
            lane.resolved = True
            _finish(folder, *agent)
        lane.model_calls, lane.emails = len(ask(f"{url}/model")), len(ask(f"{url}/emails"))
        lane.refunds = len(ask(f"{url}/refunds"))


@contextlib.contextmanager
def _python(folder: Path, module: str, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SUREFOOT_")}
    command, pipe = [sys.executable, "-m", module, *arguments], subprocess.PIPE
    with subprocess.Popen(command, 0, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            yield process
        finally:
            process.kill()


def _next_line(speaker: "subprocess.Popen[bytes]", *others: "subprocess.Popen[bytes]") -> str:
    """The others say nothing, so their output turns readable only when they end."""
    pipes = {each.stdout: each for each in (speaker, *others) if each.stdout}
    ready = select.select(list(pipes), [], [], _PATIENCE)[0]
    if ready and pipes[ready[0]] is speaker and (line := ready[0].readline()):
        return line.decode().strip()
    raise _failure(pipes[ready[0]] if ready else speaker)


def _finish(folder: Path, module: str, *arguments: str, or_exit: int = 0) -> int:
    with _python(folder, module, *arguments) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if process.wait(_PATIENCE) in (0, or_exit):
                return process.returncode
        raise _failure(process)


def _failure(process: "subprocess.Popen[bytes]") -> Error:
    process.kill()
    said = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    return Error(
        f"One of the demo's processes did not do its part: {said or 'it said nothing'}. The demo needs to listen on "
        "127.0.0.1, and to write to the temporary folder."
    )
