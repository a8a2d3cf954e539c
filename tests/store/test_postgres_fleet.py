"""Several workers on one PostgreSQL store, as real processes."""

import signal

import pytest

from tests.soak import soak
from tests.support import fleet


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_workers_runs_move_to_another(programs, provider, app, stop_signal):
    fleet.fail_over(programs, provider, app, 2, stop_signal)
    assert len(provider.effects) == 20
    assert len(app.runs(status="succeeded")) == 10


def test_a_short_soak_repeats_no_effect_and_loses_none():
    seen, wrong = soak(runs=100, workers=4, faults=6, lease=1.0, seed=1)
    assert {check: cases for check, cases in wrong.items() if cases} == {}
    assert seen["faults"] == {"kill": 3, "pause": 2, "restart": 1}
    assert (seen["effects"] - seen["ticks"], seen["rewinds"], seen["after resolving"]["failed"]) == (310, 10, 10)
