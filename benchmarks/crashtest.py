"""How long a whole crash test takes."""

import json
import subprocess
import sys
import time

from benchmarks.figures import Figure, Target

TITLE = "Crash test"
METHOD = """
`surefoot crashtest` with its defaults, on a workflow of ten calls: five steps, and five effects that post to the mock
provider. Every point is tried, syncs included. The time is the whole command's, and each sweep must pass.
"""
ROUNDS = 3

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


def measure(folder):
    (folder / "agent.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "surefoot", "crashtest", "--json", "--", sys.executable, "agent.py"]
    seconds, trials = [], []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        report = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
        seconds.append(time.perf_counter() - started)
        trials.append(len(report["trials"]))
    yield (sweep := Figure("A ten-call workflow, swept", seconds, "s"))
    yield Figure("Points in the sweep", trials, "points")
    yield Target("A ten-call workflow, swept", sweep.median, unit="s", at_most=30)
