"""Today's code against the release's, in turns, on steps and streams. Other topics use `Sides` for their own rows."""

import compileall
import contextlib
import io
import multiprocessing
import subprocess
import tarfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import own_rows, runs
from benchmarks.figures import Comparison, Figure, scaled
from tests.support.postgres import Cluster

COMMIT = "d189f57"
TODAY = Path(__file__).parent.parent
ROUNDS = scaled(5)


_ENTER = """
import os, sys
sys.path[:0] = [os.path.join(tree, "src"), tree]
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])
os.chdir(tree)
"""


class Side:
    """One tree of code, with a process that imports from it and a folder for its stores."""

    def __init__(self, tree, folder):
        self.tree, self.folder = tree, folder
        self.samples = defaultdict(list)
        folder.mkdir(exist_ok=True)
        compileall.compile_dir(tree / "src", quiet=1)  # so that neither side's imports include compiling

    @contextlib.contextmanager
    def process(self):
        """Gives a function that takes one sample. No module of either tree may be imported before the path is set."""
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, exec, (_ENTER, {"tree": str(self.tree)})) as child:
            if not Path(found := child.submit(own_rows.location).result()).is_relative_to(self.tree / "src"):
                raise RuntimeError(f"Expected the code in {self.tree}, but {found} was imported.")

            def take(rows, *arguments):
                for name, (value, unit) in child.submit(rows, self.folder, *arguments).result().items():
                    self.samples[name, unit].append(value)

            yield take


def _unpack(tree):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=TODAY, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tree, filter="data")
    # The workers of a failover are started with only the tree's root on their path.
    (tree / "surefoot").symlink_to(Path("src", "surefoot"))


class Sides:
    """The trees and the stores are kept in the folder that topics share."""

    def __init__(self, shared):
        if not (tree := shared / "released").exists():
            _unpack(tree)
        self.then, self.now = Side(tree, shared / "then"), Side(TODAY, shared / "now")

    def at_once(self, rows, *arguments):
        with self.then.process() as release, self.now.process() as today, ThreadPoolExecutor() as pool:
            list(pool.map(lambda take: take(rows, *arguments), (release, today)))

    def race(self, rounds, rows, *arguments):
        """An argument that is a function is called for each side, so that each can have a database of its own."""
        with self.then.process() as release, self.now.process() as today:
            turns = [(take, [each() if callable(each) else each for each in arguments]) for take in (release, today)]
            for _ in range(rounds):
                for take, own_arguments in turns:
                    take(rows, *own_arguments)
                turns.reverse()

    def today(self, name):
        return {row: Figure(row, samples, unit) for (row, unit), samples in self.now.samples.items()}[name]

    def comparisons(self):
        for (name, unit), samples in self.now.samples.items():
            if released := self.then.samples.get((name, unit)):
                yield Comparison(Figure(name, released, unit), Figure(name, samples, unit))


def measure(folder):
    sides = Sides(folder.parent)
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
    sides.race(ROUNDS, own_rows.replay_and_append)
    return sides.comparisons()
