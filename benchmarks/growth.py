"""Jobs whose time and memory `sizes` takes at a usual size, and at ten times that.

Each sample is taken in a new process, on SQLite. Time leaves out starting Python and importing. Memory is the peak of
the whole process; "added" memory is that less its peak before the job, and counts as at least 1 MB.

- Resuming replays every call of a run that was interrupted after its last, and finishes it.
- The stores hold runs of two steps and an effect, 96% of them finished. Listing, verifying and pruning are the
  commands `runs`, `runs --json`, `verify` and `prune`. Claiming is a worker's time to take 100 queued runs.
- A value is a list of small records. An effect takes it and returns it, and the run's result is then read again.
- Concurrent runs are tasks of 10 steps each.
"""

import asyncio
import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from typing import NamedTuple

import surefoot
from benchmarks import stores
from benchmarks.apart import apart, peak_megabytes
from benchmarks.contenders.with_surefoot import Contender
from benchmarks.figures import timed
from benchmarks.workload import REPLY, together

CLAIMS, STEPS_EACH = 100, 10
CALLS, RUNS, MEGABYTES, CONCURRENT = (1_000, 10_000), (10_000, 100_000), (1, 10), (100, 1_000)
LEAST_MEGABYTES = 1.0


# Each job prepares, and returns the work to be measured.


def long_run(store, calls, *, is_interrupted=False):
    app = surefoot.App(store)

    @app.step
    def call(number: int) -> dict:
        return {"number": number, "text": REPLY}

    @app.workflow
    def agent() -> None:
        for number in range(calls):
            call(number)
        if is_interrupted:
            raise KeyboardInterrupt

    return lambda: agent.run("long")


def interrupt_long_run(store, calls):
    with contextlib.suppress(KeyboardInterrupt):
        long_run(store, calls, is_interrupted=True)()


def command(store, *arguments):
    from surefoot import cli

    def run(*arguments):
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            try:
                cli.main(list(arguments))
            except SystemExit as ending:
                if ending.code:
                    raise RuntimeError(f"surefoot {arguments[0]} exited with {ending.code}.") from None

    run(arguments[0], "--help")  # imports the command
    return lambda: run(*arguments, "--store", str(store))


def list_page(store, runs):
    return command(store, "runs")


def list_all(store, runs):
    return command(store, "runs", "--json")


def verify(store, runs):
    return command(store, "verify")


def prune(store, runs):
    return command(store, "prune", "--older-than", "1d")


def claim(store, runs):
    claims = threading.Semaphore(0)
    app = surefoot.App(store, observers=[lambda update: update.kind == "claimed" and claims.release()])
    stores.program(app)

    def take():
        with app.worker():
            if not all(claims.acquire(timeout=60) for _ in range(CLAIMS)):
                raise RuntimeError("The worker stopped claiming runs.")

    return take


def large_value(store, megabytes):
    app = surefoot.App(store)
    value = [{"number": number, "text": f"{number:074}"} for number in range(megabytes * 10_000)]

    @app.effect
    def echo(records: list) -> list:
        return records

    def there_and_back():
        if echo.once("large", value) != value or app.get("large").result() != value:
            raise RuntimeError("The value came back changed.")

    return there_and_back


def concurrent(store, runs):
    contender = Contender(store)
    return lambda: asyncio.run(together(contender, "run", runs, STEPS_EACH))


class Job(NamedTuple):
    name: str
    label: str  # on the page
    prepare: Callable
    sizes: tuple[int, int]
    unit: str
    start: str | None = None  # the kind of store that it starts from
    is_time_flat: bool = False
    is_memory_flat: bool = False
    is_slow: bool = False


JOBS = [
    Job("Running", "One run", long_run, CALLS, "calls"),
    Job("Resuming", "Resuming it", long_run, CALLS, "calls", "interrupted"),
    Job("Listing a page", "`surefoot runs`", list_page, RUNS, "runs", "filled", is_time_flat=True, is_memory_flat=True),
    Job("Listing all", "`surefoot runs --json`", list_all, RUNS, "runs", "filled", is_slow=True),
    Job(
        "Claiming",
        "A worker taking 100 queued runs",
        claim,
        RUNS,
        "runs",
        "filled",
        is_time_flat=True,
        is_memory_flat=True,
    ),
    Job("Verifying", "`surefoot verify`", verify, RUNS, "runs", "filled", is_memory_flat=True, is_slow=True),
    Job("Pruning", "`surefoot prune`", prune, RUNS, "runs", "filled", is_memory_flat=True, is_slow=True),
    Job("A large value", "A value through an effect and back", large_value, MEGABYTES, "MB"),
    Job("Concurrent runs", "Ten-step runs at once", concurrent, CONCURRENT, "runs"),
]
BUILDERS = {"interrupted": interrupt_long_run, "filled": stores.build}


class Sample(NamedTuple):
    milliseconds: float
    peak: float
    added: float


def load_engine(scratch_store):
    """It loads with the first call, which would hide growth by adding the same time to both sizes."""
    with contextlib.closing(surefoot.App(scratch_store)) as app:
        app.workflow(name="nothing")(lambda: None).run("nothing")


def take(prepare, store, size):
    load_engine(store.with_name("loading.db"))
    job = prepare(store, size)
    before = peak_megabytes()
    elapsed = timed(job)
    return Sample(1000 * elapsed, peak_megabytes(), max(peak_megabytes() - before, LEAST_MEGABYTES))


def sample(folder, job, size):
    """On a copy of its store, since some jobs change it."""
    scratch = folder / "scratch"
    scratch.mkdir()
    if job.start:
        original = folder / f"{job.start}-{size}"
        if not original.exists():
            original.mkdir()
            apart(BUILDERS[job.start], original / "store.db", size)
        shutil.copytree(original, scratch, dirs_exist_ok=True)
        for path in scratch.iterdir():  # or the job's first commit would pay for writing the copy
            with path.open("rb") as file:
                os.fsync(file)
    try:
        return apart(take, job.prepare, scratch / "store.db", size)
    finally:
        shutil.rmtree(scratch)
