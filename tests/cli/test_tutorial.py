"""Follows docs/tutorial.md: saves each file, types each command into one shell, and compares what it prints."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.programs import PATIENCE

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
END = "-- end of output --\n"
LOOKS = ("surefoot runs", "surefoot show")  # a reader is slower than a worker, so these may be typed again


def fits(expected, found):
    """A `…` on a line of its own stands for any lines, and within a line for any text."""
    lines = [
        r"(?:.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + "\n"
        for line in expected.splitlines()
    ]
    return re.fullmatch("".join(lines), found)


@contextlib.contextmanager
def open_shell(folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SUREFOOT_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash"], cwd=folder, env=environment, text=True, start_new_session=True, **pipes) as shell:

        def type_in(command):
            print(command, f"echo {END}", sep="\n", file=shell.stdin, flush=True)
            lines = []
            while (line := shell.stdout.readline()) not in (END, ""):
                lines.append(line)
            return "".join(lines)

        try:
            yield type_in
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


def test_the_tutorial_works_word_for_word(tmp_path):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in blocks} == {"py", "console"}
    with open_shell(tmp_path) as type_in:
        for kind, text in blocks:
            if kind == "py":
                (tmp_path / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
                continue
            for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, expected = exchange.partition("\n")
                until = time.monotonic() + PATIENCE * command.startswith(LOOKS)
                while not fits(expected, found := type_in(command)):
                    assert time.monotonic() < until, f"$ {command}\n{found}"
