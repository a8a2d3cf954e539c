"""The jobs of `growth`, and long streams, at a usual size and a large one, in turns with the release.

A job that has ten times the work may take 12 times as long and add 12 times the memory: tenfold, and a margin for
noise. One whose work does not depend on the size may take 3 times as long. One that has no need to hold its data may
peak at 1.5 times the memory. The slow jobs are sampled once, with the release on the other core, to save time.
"""

from benchmarks import growth, own_rows, state
from benchmarks.figures import Row, Target, scaled
from benchmarks.release import Sides

LINEAR, FLAT_TIME, FLAT_MEMORY = 12, 3, 1.5
ROUNDS = scaled(3)  # at the usual size; the large one is sampled once


def sizes_of(job):
    least = job.sizes[0] if job.prepare is growth.claim else 1  # a smaller store has too few queued runs
    return [scaled(size, least) for size in job.sizes]


def results_of(sides, job):
    usual, large = sizes = sizes_of(job)
    times, memories = (
        [sides.today(f"{job.name}, {size:,} {job.unit}: {what}") for size in sizes] for what in ("time", "memory")
    )
    yield Row.of(f"{job.label}: {usual:,} / {large:,} {job.unit}", *times)
    for (small, big), what, bound in (
        (times, "time", FLAT_TIME if job.is_time_flat else LINEAR),
        (memories, *(("peak memory", FLAT_MEMORY) if job.is_memory_flat else ("added memory", LINEAR))),
    ):
        yield Target(f"{job.name} at ten times the size: {what}", big.median / small.median, at_most=bound)


def long_streams(sides):
    short, long = (sides.today(f"Latest value of {events:,} events") for events in (1000, state.LONG))
    few, many = (sides.today(f"Store of {count:,} pushed messages") for count in (state.MESSAGES, 10 * state.MESSAGES))
    yield Row.of(f"A projection's latest value, uncached: 1,000 / {state.LONG:,} events", short, long)
    yield Row.of(f"A store of {state.MESSAGES:,} / {10 * state.MESSAGES:,} pushed messages of 1 KB", few, many)
    yield Target(f"Latest value, {state.LONG:,} events against 1,000", long.median / short.median, at_most=2)
    yield Target(few.name, few.median, "MB", at_most=2)
    yield Target("Size for ten times the messages", many.median / few.median, at_most=10.5)


def prepare(shared):
    sides = Sides(shared)
    for start, size in {(job.start, size) for job in growth.JOBS for size in sizes_of(job) if job.start}:
        sides.at_once(own_rows.build, start, size)
    return sides


def measure(folder):
    sides = prepare(folder.parent)
    for job in growth.JOBS:
        for size, rounds in zip(sizes_of(job), (ROUNDS, 1), strict=True):
            if job.is_slow:
                sides.at_once(own_rows.growth_job, job.name, size)
            else:
                sides.race(rounds, own_rows.growth_job, job.name, size)
        yield from results_of(sides, job)
    sides.race(1, own_rows.long_streams)
    yield from (*long_streams(sides), *sides.comparisons())
