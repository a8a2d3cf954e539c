"""A long conversation, killed with SIGKILL at each point of a change of generation in turn.

    python -m tests.conversation [--turns 20000] [--store ADDRESS]

Messages are sent from outside while it runs, some of them twice. Replies go to a file, which stands for the provider.
"""

import argparse
import gc
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import surefoot
from surefoot.engine import system
from surefoot.store import is_url

LINE = 45  # a key, a space, a number of eight digits and a newline
PATIENCE = 120


def program(store, folder, turns, length, on_turn=lambda turn: None):
    app = surefoot.App(store)

    @app.effect(name="reply", dedupe_window=3600, backoff=0)
    def reply(to: int) -> None:
        with (folder / "replies").open("a") as file:
            file.write(f"{surefoot.current().key} {to:08}\n")

    typing = app.effect(name="typing", dedupe_window=3600, backoff=0)(lambda: surefoot.current().key)

    @app.workflow(name="chat")
    def chat(first: int) -> int:
        with (folder / "keys").open("a") as file:  # the same call in each generation
            file.write(f"{typing()} {first}\n")
        for turn in range(first, min(first + length, turns)):
            on_turn(turn)
            reply(surefoot.wait("message", int))
        if first + length < turns:
            surefoot.continue_as_new(first + length)
        return turns

    return app, chat


class Killer(system.System):
    """Between a generation's last turn and the next one's first, dies at the first point that has not been tried.

    Racing signals add commits, so a point is known by the effects' points before it and its number since the last.
    """

    def __init__(self, log, length):
        super().__init__()
        lines = [line.split() for line in log.read_text().splitlines()]
        since = max(index for index, line in enumerate(lines) if line[1] == "-")
        self._log, self._length, self._place = log, length, None
        self._turn, self._tried = int(lines[-1][0]), {line[1] for line in lines[since:]}

    def on_turn(self, turn):
        if self._place is not None:  # every point has been tried, so it begins again
            self._place, self._tried = None, set()
            self._note("-", "through")
        elif turn % self._length == self._length - 1 and turn > self._turn:
            self._turn, self._place = turn, (0, 0)

    def point(self, name):
        if self._place is not None:
            effects, since = self._place
            self._place = (effects + 1, 0) if "effect" in name else (effects, since + 1)
            if (place := "{}.{}".format(*self._place)) not in self._tried:
                self._note(place, name)
                os.kill(os.getpid(), signal.SIGKILL)

    def _note(self, place, name):
        with self._log.open("a") as file:
            file.write(f"{self._turn} {place} {name}\n")


def serve(store, folder, turns, length):
    """Each life is a fork of this process, which has opened nothing."""
    importlib.import_module("surefoot.store.postgres" if is_url(store) else "surefoot.store.sqlite")
    gc.freeze()  # or each fork would copy every page, when it first collects
    while True:
        if not (pid := os.fork()):
            system.install(killer := Killer(folder / "kills", length))
            program(store, folder, turns, length, killer.on_turn)[1].run("chat", 0)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)


def converse(store, folder, turns, length, ahead):
    """Returns the kills, as their places among the points and those points' names."""
    replies = folder / "replies"
    replies.touch()
    (folder / "kills").write_text("0 - none\n")
    app, chat = program(store, folder, turns, length)
    handle = chat.start("chat", 0)
    command = [sys.executable, "-m", "tests.conversation", "--serve", folder, "--store", store]
    command += ["--turns", str(turns), "--length", str(length)]
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, start_new_session=True) as server:
        try:
            for turn in range(turns):
                until = time.monotonic() + PATIENCE
                while replies.stat().st_size < (turn - ahead) * LINE:
                    assert server.poll() is None and time.monotonic() < until, f"it is stuck: {handle.describe()}"
                    time.sleep(0.005)
                if turn % 4 == 0 and (again := turn - ahead - 2 * length) >= 0:
                    handle.signal("message", again, id=f"message {again}")
                handle.signal("message", turn, id=f"message {turn}")
            assert server.wait(PATIENCE) == 0
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
    sent = list(dict.fromkeys(tuple(line.split()) for line in replies.read_text().splitlines()))  # less the resends
    assert [int(number) for _, number in sent] == list(range(turns)), "a message was lost, or taken twice"
    typed = {tuple(line.split()) for line in (folder / "keys").read_text().splitlines()}
    generations = -(-turns // length)
    assert len({key for key, _ in [*sent, *typed]}) == turns + generations == len(sent) + len(typed), "a key repeats"
    seen = handle.describe()
    assert (seen["result"], seen["generation"], seen["signals_kept"], seen["findings"]) == (turns, generations, [], [])
    app.close()
    return [line.split(" ", 2)[1:] for line in (folder / "kills").read_text().splitlines()[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=20_000)
    parser.add_argument("--length", type=int, default=100, help="the turns of one generation")
    parser.add_argument("--store", help="an empty store; by default a temporary one on SQLite")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.store, options.serve, options.turns, options.length)
    with tempfile.TemporaryDirectory(prefix="surefoot-") as folder:
        log = converse(options.store or f"{folder}/store.db", Path(folder), options.turns, options.length, ahead=30)
    kills = [nth for nth, name in log if name != "through"]
    print(
        f"{options.turns:,} turns and {len(kills)} kills at {len(set(kills))} points of a change of generation, "
        f"through all of them {len(log) - len(kills)} times. No signal was lost or taken twice, and no key repeated."
    )


if __name__ == "__main__":
    main()
