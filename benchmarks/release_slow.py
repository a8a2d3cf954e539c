"""Today's code against the last release's, on the rows that take long."""

from benchmarks import growth, own_rows, postgres
from benchmarks.release import Sides
from tests.support.postgres import Cluster

TITLE = "Against the release: the slow rows"
METHOD = "As above. Most of these rows have one sample for each side, so noise alone can mark one as worse."


def measure(folder):
    sides = Sides(folder)
    with Cluster() as cluster:
        sides.race(postgres.FAILOVERS, own_rows.failover, lambda: cluster.url(cluster.new_name()))
    sides.race(1, own_rows.long_streams)
    sides.race(1, own_rows.idle_worker)
    for job in growth.JOBS:
        sides.race(job.rounds, own_rows.growth_job, job.name, job.sizes[1])
    sides.race(1, own_rows.topic, "desk")
    return sides.comparisons()
