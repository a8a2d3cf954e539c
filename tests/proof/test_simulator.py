import gc
import os
import subprocess
import sys
from collections import Counter

import pytest
import sqlalchemy
from msgspec import structs

import surefoot
from surefoot.core import admission, alerts, budgets, commands, events, fold, generations, moves, repeats, rewind
from surefoot.core.attempts import Attempts
from surefoot.core.delivery import Delivery
from surefoot.core.messages import Append
from surefoot.core.open_calls import OpenCalls
from surefoot.core.run import wait_id
from surefoot.engine import holds
from surefoot.engine.undoing import Survey
from surefoot.integrations.sqlalchemy import transaction
from surefoot.proof.simulator import Rule, agent, going_back, healing, plans, simulate
from surefoot.proof.simulator import alerts as simulator_alerts
from surefoot.proof.simulator.provider import Provider
from surefoot.proof.simulator.world import World
from surefoot.store import committer
from surefoot.store.limit_tables import LimitTables
from surefoot.store.sql import SqlSession


def test_the_engine_keeps_every_rule_through_every_kind_of_fault():
    faults = {"crash", "pause", "clock jump", "outage", "rolled-back commit", "commit stored but reported as failed"}
    work = {"effect", "step", "lookup", "run.settled", "run.retried", "run.detached", "run.called", "run.woke"}
    work |= {"run.continued", "timed out", "tick", "row", "unknown alert", "waiting alert"}
    work |= {"run.queued", "run.invited", "run.admitted", "run.rechecked"}
    work |= {"rewind", "rival held", "run.undone", "run.reached", "reversal"}
    rarer = {"run.fired", "plan.thread", "plan.semaphore", "plan.approval", "repeated signal", "decline", "new key"}
    unseen = {*faults, *work, *rarer, "succeeded", "failed", "cancelled", "unknown"}
    for seed in range(200):  # any change to the engine changes which seeds have the rare kinds
        outcome = simulate(seed)
        assert not outcome.violations, outcome
        unseen -= set(outcome.counts)
        if seed >= 40 and not unseen:
            break
    assert not unseen


def test_budgets_and_repeats_hold_through_every_kind_of_fault():
    counts = Counter()
    for seed in range(700, 715):
        outcome = simulate(seed)
        assert not outcome.violations, outcome
        counts += outcome.counts
    assert {"run.spent", "run.charged", "run.held", "run.held_by", "run.answered", "crash"} <= set(counts)


@pytest.mark.parametrize(
    ("module", "name", "rule"),
    [(budgets, "is_used_up", Rule.BUDGET), (holds, "charge_ancestors", Rule.BUDGET), (repeats, "cycle", Rule.HELD)],
)
def test_a_run_that_is_never_held_or_charged_is_found(monkeypatch, module, name, rule):
    monkeypatch.setattr(module, name, lambda *given: [])
    assert any(each.rule is rule for seed in range(700, 760) for each in simulate(seed).violations)


def only(monkeypatch, *kinds):
    """Plans made of few kinds find a fault in a few seeds, where the usual mix can take a hundred."""
    for name in ("_SIMPLE", "_SIMPLE_IN_ASYNC"):
        monkeypatch.setattr(plans, name, kinds)


def alerts_lost_with_a_takeover(monkeypatch):
    raised = alerts.raised
    monkeypatch.setattr(alerts, "raised", lambda run, *rest: raised(run, *rest) if run.fence < 2 else [])


def an_alert_for_every_recheck(monkeypatch):
    monkeypatch.setattr(alerts, "_ONCE_FOR_A_CALL", ())
    unknown = alerts._unknown
    monkeypatch.setattr(alerts, "_unknown", lambda run, first, is_new: unknown(run, 0, True))


def handlers_alert_too(monkeypatch):
    raised = alerts.raised

    def unmarked(run, *rest):
        return raised(structs.replace(run, start=structs.replace(run.start, labels={})), *rest)

    monkeypatch.setattr(alerts, "raised", unmarked)


def never_checked_again(monkeypatch):
    monkeypatch.setattr(moves, "next_check", lambda run, call, policy, now: None)


def heal_ignored(monkeypatch):
    monkeypatch.setattr(moves, "_may_heal", lambda run, call, policy: call.recheck == "person")


def everything_heals(monkeypatch):
    may_heal, next_check = moves._may_heal, moves.next_check
    monkeypatch.setattr(
        moves, "_may_heal", lambda run, call, policy: may_heal(run, call, structs.replace(policy, heal=True))
    )
    monkeypatch.setattr(
        moves,
        "next_check",
        lambda run, call, policy, now: next_check(run, call, structs.replace(policy, heal=True), now),
    )


def the_key_committed_after_the_row(monkeypatch):
    async def commit(self, name, key):
        row = self._write_row(name)
        self._world.running.point("between the row and the key of an effect")
        await self._travel()
        if self._model.is_heard:
            self._rows[key] = row
        else:
            raise ConnectionError

    monkeypatch.setattr(Provider, "_commit", commit)


def a_transaction_taken_for_any_effect(monkeypatch):
    monkeypatch.setattr(moves, "_settle", lambda run, call, policy, now: moves.Move.PARK)


def receipts_dropped_by_a_rewind(monkeypatch):
    acts = rewind.acts
    monkeypatch.setattr(rewind, "acts", lambda call: call.intent is None and acts(call))


def rivals_never_held(monkeypatch):
    monkeypatch.setattr(rewind, "rivals", lambda run, effect: [])


def undone_earliest_first(monkeypatch):
    items = Survey.items
    monkeypatch.setattr(Survey, "items", lambda self: items(self)[::-1])


def undone_results_handed_out(monkeypatch):
    monkeypatch.setattr(commands, "refuse_if_undone", lambda run, verb="": None)


# Only a rewound parent that calls an undone child shows that fault. Random plans take a hundred seeds to get there.
CHILD_THEN_FAILURE = [
    plans.Instruction("child", [[plans.Instruction("plain")]]),
    plans.Instruction("judge", is_fatal=True),
]
GOING_BACK = [seed for seed in range(300) if going_back.is_on(seed)]
ALERTING = [seed for seed in range(300) if simulator_alerts.is_on(seed)]
OUTAGES = [seed for seed in range(600) if healing.has_outage(seed)]


@pytest.mark.parametrize(
    ("plant", "rule", "seeds", "kinds"),
    [
        (alerts_lost_with_a_takeover, Rule.ALERTED, ALERTING, ("approval", "plain")),
        (an_alert_for_every_recheck, Rule.ALERTED, ALERTING, ("plain",)),
        (handlers_alert_too, Rule.ALERTED, ALERTING, ("plain",)),
        (never_checked_again, Rule.HEALS, OUTAGES, ("keyed",)),
        (heal_ignored, Rule.HEALS, OUTAGES, ("keyed",)),
        (everything_heals, Rule.HEAL_ASKED, OUTAGES, ("keyed",)),
        (the_key_committed_after_the_row, Rule.TRANSACTED, range(100), ("transacted",)),
        (a_transaction_taken_for_any_effect, Rule.TRANSACTED, range(100), ("transacted",)),
        (receipts_dropped_by_a_rewind, Rule.NO_REPEAT, GOING_BACK, ("plain",)),
        (rivals_never_held, Rule.RIVAL_HELD, GOING_BACK, ("plain",)),
        (undone_earliest_first, Rule.UNDONE, GOING_BACK, ("plain",)),
        (undone_results_handed_out, Rule.NOT_HANDED_OUT, GOING_BACK, ("plain",)),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_planted_fault_in_one_feature_is_caught(monkeypatch, plant, rule, seeds, kinds):
    only(monkeypatch, *kinds)
    if plant is undone_results_handed_out:
        monkeypatch.setattr(plans.Planner, "job", lambda self: plans.Instruction("follow", [CHILD_THEN_FAILURE]))
    with monkeypatch.context() as planted:
        plant(planted)
        caught = next(found for found in map(simulate, seeds) if any(each.rule is rule for each in found.violations))
    assert not simulate(caught.seed).violations


def test_a_simulation_leaves_nothing_in_memory():
    def worlds():
        gc.collect()
        return sum(type(each) is World for each in gc.get_objects())

    before = worlds()
    simulate(0)
    assert worlds() <= before


def test_the_simulated_transaction_has_the_options_of_the_real_one():
    app = surefoot.App()
    transaction(app, sqlalchemy.create_engine("sqlite://"), name="real")(lambda session: None)
    simulated = app.effect(name="simulated", **healing.TRANSACTION)(lambda: None)
    simulated.lookup(**healing.TRANSACTION_LOOKUP)(lambda: None)
    assert app._registry["simulated"].policy == app._registry["real"].policy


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
    write, ended, unwritten = OpenCalls._write, Attempts.ended, {}

    def start_instead_of_writing_an_intent(self, event):
        if not isinstance(event, events.Intent):
            return write(self, event)
        call = self.open[event.call]
        call.intended, unwritten[self._attempts, event.call, event.attempt] = 0, event
        self._attempts.start(call.ticket, call.ticket.spec.policy, event.attempt, False, event.key, event.arguments)

    def end_with_the_intent(self, attempt, event):
        if intent := unwritten.pop((self, attempt.call, attempt.number), None):
            self._outbox.write(Append([intent]))
        ended(self, attempt, event)

    monkeypatch.setattr(OpenCalls, "_write", start_instead_of_writing_an_intent)
    monkeypatch.setattr(Attempts, "ended", end_with_the_intent)


def steps_forgotten_with_a_claim(monkeypatch):
    claimed = fold._RUN_RULES[events.Claimed]

    def forgetful(run, event, time):
        claimed(run, event, time)
        steps = {call.number for call in run.calls.values() if call.site.kind == "step" and call.outcome}
        run.turns[:] = [turn for turn in run.turns if turn.call not in steps]
        for number in steps:
            run.edit(number).outcome = None

    monkeypatch.setitem(fold._RUN_RULES, events.Claimed, forgetful)


def every_provider_assumed_to_dedupe(monkeypatch):
    monkeypatch.setattr(moves, "_provider_dedupes", lambda run, call, policy, now: True)


def failed_commits_assumed_lost(monkeypatch):
    monkeypatch.setattr(committer, "_is_stored", lambda writer, key, record: False)


def timers_not_recorded(monkeypatch):
    fire = Delivery._fire_unrecorded
    monkeypatch.setattr(Delivery, "_fire_unrecorded", lambda self, timer, is_live: fire(self, timer, False))


def signal_ids_forgotten(monkeypatch):
    signal = commands.signal
    monkeypatch.setattr(
        commands, "signal", lambda run, name, value, by, now, id=None: signal(run, name, value, by, now)
    )


def approvals_answered_by_name(monkeypatch):
    signal = commands.signal

    def to_whichever_is_open(run, name, *rest, **options):
        ids = [wait_id(call) for call in commands.unanswered_waits(run) if call.site.name == name.partition("#")[0]]
        return signal(run, ids[0] if ids else name, *rest, **options)

    monkeypatch.setattr(commands, "signal", to_whichever_is_open)


def retry_if_ignored(monkeypatch):
    monkeypatch.setattr(
        agent,
        "_OPTIONS",
        {kind: each | {"retry_if": None} if "retries" in each else each for kind, each in agent._OPTIONS.items()},
    )


def a_new_key_for_every_attempt(monkeypatch):
    monkeypatch.setattr(
        moves, "next_key", lambda run, call, site: moves.call_key(f"{run.start.seed} {run.revision}", site)
    )


def listings_keep_their_reason(monkeypatch):
    summarize = SqlSession.summarize

    def forgetful(self, key, summary, lease=None):
        summarize(self, key, summary._replace(reason=summary.reason or "queued"), lease)

    monkeypatch.setattr(SqlSession, "summarize", forgetful)


def holders_not_counted(monkeypatch):
    monkeypatch.setattr(admission, "_tokens", lambda rows: set())


def admissions_not_counted(monkeypatch):
    monkeypatch.setattr(LimitTables, "count_recent", lambda self, bucket, now: 0)


def signals_dropped_between_generations(monkeypatch):
    complete = generations.complete
    monkeypatch.setattr(generations, "complete", lambda *given: structs.replace(complete(*given), signals=[]))


def seats_dropped_between_generations(monkeypatch):
    complete = generations.complete
    monkeypatch.setattr(generations, "complete", lambda *given: structs.replace(complete(*given), seats=()))


# Plans made only of these find a fault in a few seeds, where the usual mix can take a hundred.
FOCUS = {
    failed_commits_assumed_lost: ("add", "sleep"),
    timers_not_recorded: ("random_nap", "plain"),
    steps_forgotten_with_a_claim: ("step", "sleep"),
    signal_ids_forgotten: ("wait",),
    signals_dropped_between_generations: ("wait", "sleep"),
    approvals_answered_by_name: ("approval",),
}
# Seeds from 500 send signals early. Starting near a seed that finds the fault saves time.
FIRST_SEEDS = {signals_dropped_between_generations: 538, seats_dropped_between_generations: 15}


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (no_fencing, Rule.FENCED),
        (no_intent_before_the_call, Rule.INTENT_FIRST),
        (no_intent_before_the_call, Rule.NO_REPEAT),
        (steps_forgotten_with_a_claim, Rule.STEP_ONCE),
        (every_provider_assumed_to_dedupe, Rule.NO_REPEAT),
        (failed_commits_assumed_lost, Rule.REPLAYS),
        (timers_not_recorded, Rule.REPLAYS),
        (signal_ids_forgotten, Rule.SIGNAL_ONCE),
        (approvals_answered_by_name, Rule.APPROVED),
        (retry_if_ignored, Rule.RETRY_OBEYED),
        (a_new_key_for_every_attempt, Rule.NEW_KEY),
        (listings_keep_their_reason, Rule.LISTED),
        (holders_not_counted, Rule.LIMITED),
        (admissions_not_counted, Rule.LIMITED),
        (seats_dropped_between_generations, Rule.LIMITED),
        (signals_dropped_between_generations, Rule.SIGNAL_KEPT),
    ],
    ids=lambda each: getattr(each, "__name__", None) or each.name,
)
def test_a_planted_fault_is_caught_and_its_seed_is_printed(monkeypatch, plant, rule):
    for kinds in ("_SIMPLE", "_SIMPLE_IN_ASYNC") if plant in FOCUS else ():
        monkeypatch.setattr(plans, kinds, tuple(each for each in getattr(plans, kinds) if each in FOCUS[plant]))
    with monkeypatch.context() as planted:
        plant(planted)
        first = FIRST_SEEDS.get(plant, 0)
        outcomes = map(simulate, range(first, first + 100))
        caught = next(outcome for outcome in outcomes if any(each.rule is rule for each in outcome.violations))
    assert f"--seed {caught.seed}" in str(caught)
    assert not simulate(caught.seed).violations
