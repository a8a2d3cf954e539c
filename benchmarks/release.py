"""Today's code against the last release's, on the rows that take a few minutes in all. `release_slow` has the rest."""

import compileall
import contextlib
import io
import multiprocessing
import subprocess
import tarfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import growth, own_rows, runs
from benchmarks.figures import Comparison, Figure
from tests.support.postgres import Cluster

COMMIT = "d189f57"
TODAY = Path(__file__).parent.parent
ROUNDS = 7

TITLE = "Against the release"
METHOD = f"""
Surefoot's rows of the other topics, measured again for today's code and for the release (commit {COMMIT}), in turns. A
row is marked as worse when every sample of today's is worse than every sample of the release's.
"""

_ENTER = """
import os, sys
sys.path[:0] = [os.path.join(tree, "src"), tree]
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])
os.chdir(tree)
"""


class Side:
    """One tree of code, with a process that imports from it and a folder for its stores."""

    def __init__(self, tree, folder):
        self._tree, self._folder = tree, folder
        self.samples = defaultdict(list)
        folder.mkdir()
        compileall.compile_dir(tree / "src", quiet=1)  # so that neither side's imports include compiling

    @contextlib.contextmanager
    def process(self):
        """Gives a function that takes one sample. No module of either tree may be imported before the path is set."""
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, exec, (_ENTER, {"tree": str(self._tree)})) as child:
            if not Path(found := child.submit(own_rows.location).result()).is_relative_to(self._tree / "src"):
                raise RuntimeError(f"Expected the code in {self._tree}, but {found} was imported.")

            def take(rows, *arguments):
                for name, (value, unit) in child.submit(rows, self._folder, *arguments).result().items():
                    self.samples[name, unit].append(value)

            yield take


class Sides:
    def __init__(self, folder):
        archive = subprocess.run(["git", "archive", COMMIT], cwd=TODAY, stdout=subprocess.PIPE, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "release", filter="data")
        # The workers of a failover are started with only the tree's root on their path.
        (folder / "release" / "surefoot").symlink_to(Path("src", "surefoot"))
        self._release, self._today = Side(folder / "release", folder / "then"), Side(TODAY, folder / "now")

    def race(self, rounds, rows, *arguments):
        """An argument that is a function is called for each side, so that each can have a database of its own."""
        with self._release.process() as release, self._today.process() as today:
            turns = [(take, [each() if callable(each) else each for each in arguments]) for take in (release, today)]
            for _ in range(rounds):
                for take, own_arguments in turns:
                    take(rows, *own_arguments)
                turns.reverse()

    def comparisons(self):
        for (name, unit), samples in self._today.samples.items():
            if released := self._release.samples.get((name, unit)):
                yield Comparison(Figure(name, released, unit), Figure(name, samples, unit))


def measure(folder):
    sides = Sides(folder)
    for heat in (*runs.ALONE, *runs.TOGETHER):
        if heat.contender.startswith("Surefoot"):
            label = heat.label + heat.contender.removeprefix("Surefoot")
            contender = runs.CONTENDERS[heat.contender].partition(".")[2]
            sides.race(ROUNDS, own_rows.steps, label, contender, None, heat.way, heat.runs, heat.steps)
    with Cluster() as cluster:

        def url():
            return cluster.url(cluster.new_name())

        sides.race(ROUNDS, own_rows.steps, "PostgreSQL, one run", "Contender", url, "blocking", 1, runs.STEPS_ALONE)
        for way in ("tasks", "threads"):
            label = f"PostgreSQL, {runs.RUNS} runs, {way}"
            sides.race(ROUNDS, own_rows.steps, label, "Contender", url, way, runs.RUNS, runs.STEPS_EACH)
    for rows in (own_rows.restarting, own_rows.replay_and_append, own_rows.stall_and_cancel):
        sides.race(ROUNDS, rows)
    for job in growth.JOBS:
        sides.race(growth.ROUNDS, own_rows.growth_job, job.name, job.sizes[0])
    return sides.comparisons()
