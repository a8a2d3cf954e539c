"""How long a whole crash test takes.

`surefoot crashtest` with its defaults, on a workflow of ten calls: five steps, and five effects that post to the mock
provider. Every point is tried, syncs included. The time is the whole command's, and each sweep must pass. The release
sweeps the same program on its own code, in turns with today's.
"""

import json
import os
import resource
import subprocess
import sys
import time

from benchmarks.figures import Comparison, Figure, Row, Target
from tests.support import release

ROUNDS = 1
ROWS = {"A ten-call workflow, swept": "s", "CPU time of the sweep": "s"}

PROGRAM = """
import os, urllib.request
import surefoot

app = surefoot.App()

@app.step
def draft(number: int) -> str:
    return f"message {number}"

@app.effect
def send(text: str) -> int:
    return urllib.request.urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/send", text.encode()).status

@app.workflow
def ten_calls() -> list[int]:
    return [send(draft(number)) for number in range(5)]

ten_calls.run("ten")
"""


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sweep(folder, variables, *options):
    """Returns the seconds, the CPU seconds and the trials."""
    command = [sys.executable, "-m", "surefoot", "crashtest", "--json", *options, "--", sys.executable, "agent.py"]
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    started, used = time.perf_counter(), cpu_seconds()
    printed = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - started, cpu_seconds() - used, len(json.loads(printed)["trials"])


def measure(folder):
    (folder / "agent.py").write_text(PROGRAM)
    (folder / "release").mkdir()
    sides = [release.install(folder / "release"), {}]
    for variables in sides:
        sweep(folder, variables, "--at", "after apply #1")  # so that neither side's imports include compiling
    rounds = [[sweep(folder, variables) for variables in sides] for _ in range(ROUNDS)]
    rows = [
        Comparison(*(Figure(name, [each[side][column] for each in rounds], unit) for side in range(2)))
        for column, (name, unit) in enumerate(ROWS.items())
    ]
    yield from rows
    then, now = (
        Figure(f"Points in {whose} sweep", [each[side][2] for each in rounds], "points")
        for side, whose in enumerate(("the release's", "today's"))
    )
    yield from (then, now)
    yield Row.of(
        f"`surefoot crashtest` on ten calls, at {now.median:g} points / version 0.1.0's, at {then.median:g}",
        rows[0].today,
        rows[0].release,
    )
    yield Target("The sweep's time, against the release's", rows[0].cost, at_most=0.5)
