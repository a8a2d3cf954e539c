"""Real SIGKILLs, twice in a trial, with bookings and cancellations counted at a provider that has no keys."""

import os
import sys
from pathlib import Path

import pytest

from surefoot.testing import crashtest

TRIP = Path(__file__).parents[2] / "examples" / "trip.py"
SAMPLE = None if os.environ.get("WHOLE_SWEEPS") else 4


@pytest.mark.parametrize("story", ["no-car", "called-off", "nested"])
@pytest.mark.timeout(180 if SAMPLE else 0)
def test_each_booking_and_cancellation_happens_once_or_parks_and_in_order(story):
    booked = ["flight", "hotel", "car"] if story == "called-off" else ["flight", "hotel"]
    in_order = [f"/book {what}" for what in booked] + [f"/cancel {what}" for what in reversed(booked)]
    report = crashtest(
        [sys.executable, TRIP, story], double=True, sample=SAMPLE, points=["commit", "effect", "provider"]
    )
    print(report.summary)
    assert report.effects == in_order
    for trial in report.trials:
        assert trial.effects == (in_order[: len(trial.effects)] if trial.verdict == "parked" else in_order), trial
