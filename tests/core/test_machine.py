"""The machine by itself: inputs in, commands out, with the test in the place of the store and the workflow."""

import math
from pathlib import Path

import pytest
from msgspec import Raw

from surefoot.core import events, fold, moves
from surefoot.core import messages as m
from surefoot.core.machine import RunMachine
from surefoot.core.ownership import Options
from surefoot.core.phases import STOPS, TRANSITIONS, Phase, Stop
from tests.support.histories import owned

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


class Driver:
    def __init__(self, *, is_resident=True):
        self.run, self.unsynced = owned(), []
        self.machine = RunMachine(self.run, Options(10, 30, is_resident, True, False), 0.0)
        assert self.tell(m.Begin()) == ["StartWorkflow"]

    def tell(self, input, at=0.0):
        """The names of the commands, with those of the events for a write."""
        self.commands = [each for each in self.machine.handle(input, at, at) if type(each) is not m.SetAlarm]
        self.unsynced += [each for each in self.commands if type(each) is m.Append]
        return [type(one).__name__ for each in self.commands for one in getattr(each, "events", None) or [each]]

    def sync(self, *foreign, at=0.0):
        self.run, writes, self.unsynced, news = self.run.fork(), self.unsynced, [], list(foreign)
        for event in foreign:
            fold.apply(self.run, event, at)
        permitted = []
        for write in writes:
            permitted.append(all(moves.permits(self.run, self.machine.fence, event) for event in write.events))
            for event in write.events if permitted[-1] else ():
                fold.apply(self.run, event, at)
                news.append(event)
        return self.tell(m.Committed(self.run, writes, permitted, news), at)

    def call(self, kind):
        spec = m.CallSpec()
        spec.kind, spec.name, spec.waiting = kind, kind, events.Waiting(0)
        spec.policy, spec.intent = None if kind == "wait" else moves.Policy(), events.Intent(0, attempt=0, key="")
        return self.tell(m.Ticket(spec, m.Caller.OWN_THREAD))

    def returns(self):
        ref = self.commands[-1].attempt
        return self.tell(m.BodyEnded(ref, events.Returned(ref.call, attempt=ref.number, value=Raw(b"1"))))


def test_an_effect_starts_after_its_intent_is_synced_and_is_delivered_after_its_receipt_is():
    run = Driver()
    assert [run.call("effect"), run.sync(), run.returns(), run.sync()] == [
        ["Intent"],
        ["StartBody"],
        ["Returned"],
        ["Deliver"],
    ]
    assert [run.tell(m.WorkflowEnded(Raw(b"1"))), run.sync()] == [["Finished"], ["Unwind", "Done"]]


def test_a_body_that_only_waits_for_its_turn_needs_no_tick_until_it_would_be_announced():
    run = Driver()
    assert run.machine.next_tick() == math.inf
    run.call("step")
    ref = run.commands[-1].attempt
    assert (run.machine.next_tick(), run.machine.next_tick({ref})) == (0.2, 2)
    assert run.tell(m.Tick({ref}), at=1.9) == []
    assert (run.machine.next_tick(), run.machine.next_tick({ref})) == (0.2, math.inf)  # its alarm is set now
    assert run.tell(m.Tick({ref}), at=2) == ["Began"]


def test_a_cancel_that_gets_in_before_the_intent_sends_nothing():
    run = Driver()
    run.call("effect")
    assert run.sync(events.CancelRequested(by="someone")) == ["Refuse", "Released"]


def test_an_intent_that_outlasts_the_lease_is_sent_only_once_that_is_confirmed():
    run = Driver()
    run.call("effect")
    assert [run.sync(at=11), run.sync(at=11)] == [["Append"], ["StartBody"]]


def test_an_owner_that_was_replaced_meanwhile_sends_nothing():
    run = Driver()
    run.call("effect")
    run.sync(at=11)
    assert "StartBody" not in run.sync(events.OwnerLost(since=10), events.Claimed(owner="other", fence=2), at=11)
    assert run.machine.stop_reason is Stop.LOST


@pytest.mark.parametrize(("is_resident", "commands"), [(True, []), (False, ["StopChildren", "Refuse", "Released"])])
def test_a_waiting_run_is_released_unless_its_caller_is_there(is_resident, commands):
    run = Driver(is_resident=is_resident)
    assert [run.call("wait"), run.sync()] == [["Waiting"], commands]


def test_every_phase_can_be_reached_and_left():
    assert {phase for phase, _ in TRANSITIONS} | {Phase.ENDED} == set(TRANSITIONS.values()) == set(Phase)


def test_the_manual_shows_the_machines_own_tables():
    rows = [f"| {phase} | {because} | {then} |" for (phase, because), then in TRANSITIONS.items()]
    stops = [f"| {reason} | {' | '.join(does)} |" for reason, does in STOPS.items()]
    assert "\n".join(rows) in ARCHITECTURE.read_text() and "\n".join(stops) in ARCHITECTURE.read_text()
