import os
import subprocess
import sys
from collections import Counter

import pytest
from surefoot.engine.owner.attempt import Attempt
from surefoot.engine.owner.execution import Execution
from surefoot.engine.owner.handover import Handover

from surefoot.core import events, moves
from surefoot.engine.flow import Promise
from surefoot.proof.simulator import Rule, simulate
from surefoot.store import committer
from surefoot.store.sql import SqlSession


def test_the_runtime_keeps_every_rule_through_every_kind_of_fault():
    counts = Counter()
    for seed in range(40):
        outcome = simulate(seed)
        assert not outcome.violations, outcome
        counts += outcome.counts
    faults = {"crash", "pause", "clock jump", "outage", "rolled-back commit", "commit stored but reported as failed"}
    work = {"effect", "step", "lookup", "run.settled", "run.retried", "run.detached", "run.called", "run.woke"}
    assert {*faults, *work, "succeeded", "failed", "cancelled", "unknown"} <= set(counts)


def test_a_seed_repeats_exactly_in_another_process():
    command = [sys.executable, "-m", "surefoot.proof.simulator", "--start", "3", "--seeds", "4", "--trace"]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "77"})
    traces = [simulate(seed).trace for seed in range(3, 7)]
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.splitlines()[:-2] == [line for trace in traces for line in trace]
    assert traces[0] != traces[1]


def no_fencing(monkeypatch):
    monkeypatch.setattr(moves, "holds", lambda run, fence: True)


def no_intent_before_the_call(monkeypatch):
    """The intent is written only with the attempt's end."""
    write, end = Attempt._write, Attempt._end

    def write_all_but_intents(self, event):
        if not isinstance(event, events.Intent):
            return write(self, event)
        pretence = Promise()
        pretence.settle(True)
        return pretence

    def admit(self, attempt):
        self.live[attempt] = None
        return True

    def end_with_intent(self, value, error):
        if self.is_effect:
            self.execution.journal.write(self._intent())
        end(self, value, error)

    monkeypatch.setattr(Attempt, "_write", write_all_but_intents)
    monkeypatch.setattr(Execution, "admit", admit)
    monkeypatch.setattr(Attempt, "_end", end_with_intent)


def every_provider_assumed_to_dedupe(monkeypatch):
    monkeypatch.setattr(moves, "_provider_dedupes", lambda run, call, policy, now: True)


def failed_commits_assumed_lost(monkeypatch):
    monkeypatch.setattr(committer, "_is_stored", lambda writer, key, record: False)


def replays_answered_late(monkeypatch):
    deliver = Handover.deliver_soon

    def dawdle(self):
        if self._replay.unmatched:
            self._execution.engine.system.later(0.2, lambda: deliver(self))
        else:
            deliver(self)

    monkeypatch.setattr(Handover, "deliver_soon", dawdle)


def listings_keep_their_reason(monkeypatch):
    summarize = SqlSession.summarize

    def forgetful(self, key, summary, lease=None):
        summarize(self, key, summary._replace(reason=summary.reason or "queued"), lease)

    monkeypatch.setattr(SqlSession, "summarize", forgetful)


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (no_fencing, Rule.FENCED),
        (no_intent_before_the_call, Rule.INTENT_FIRST),
        (no_intent_before_the_call, Rule.NO_REPEAT),
        (every_provider_assumed_to_dedupe, Rule.NO_REPEAT),
        (failed_commits_assumed_lost, Rule.REPLAYS),
        (replays_answered_late, Rule.REPLAYS),
        (listings_keep_their_reason, Rule.LISTED),
    ],
    ids=lambda each: getattr(each, "__name__", None) or each.name,
)
def test_a_planted_fault_is_caught_and_its_seed_is_printed(monkeypatch, plant, rule):
    plant(monkeypatch)
    outcomes = map(simulate, range(100))
    caught = next(outcome for outcome in outcomes if any(each.rule is rule for each in outcome.violations))
    assert f"--seed {caught.seed}" in str(caught)
    monkeypatch.undo()
    assert not simulate(caught.seed).violations
