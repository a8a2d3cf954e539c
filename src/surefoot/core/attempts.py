"""The attempts of one run whose bodies are running: their supervision, their feed, and the record of how each ended."""

import math
from collections.abc import Collection
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from surefoot.core import budgets, events, feed, supervision
from surefoot.core.events import Amounts, Event, Site
from surefoot.core.messages import (
    AbandonBody,
    Append,
    AttemptRef,
    Caller,
    Emitted,
    Progressed,
    Spend,
    StartBody,
    Ticket,
)
from surefoot.core.moves import Policy
from surefoot.core.outbox import Outbox
from surefoot.core.ownership import Ownership
from surefoot.core.status import Pulse
from surefoot.core.supervision import Action, Progress
from surefoot.core.updates import FeedItem

Reason = Literal["stall", "timeout", "cancel", "interrupt"]
_REASONS: dict[Action, Reason] = {Action.RETRY: "stall", Action.TIME_OUT: "timeout"}


class _Running(Struct, eq=False):
    ref: AttemptRef
    ticket: Ticket
    policy: Policy
    progress: Progress
    began: float
    is_logged: bool  # a quick step is recorded by its result alone
    spent: Amounts | None = None  # and not yet written

    @property
    def holds_workflow(self) -> bool:
        """Whether it may be running on the workflow's own thread."""
        return self.ticket.caller is Caller.OWN_THREAD and not (self.policy.gives_up or self.ticket.spec.is_isolated)


class Attempts:
    def __init__(self, own: Ownership, outbox: Outbox) -> None:
        self._own = own
        self._outbox = outbox
        self._feed = feed.Buffer()
        self._retention: feed.Retention | None = None
        self._is_publishing = False
        self.running: dict[AttemptRef, _Running] = {}
        self.abandoned: dict[AttemptRef, bool] = {}  # not yet seen to end; whether each holds the workflow

    def start(self, ticket: Ticket, policy: Policy, number: int, may_retry: bool, key: str, arguments: Raw) -> None:
        own, ref, is_effect = self._own, AttemptRef(ticket.number, number), ticket.site.kind == "effect"
        progress = Progress(own.monotonic, own.monotonic, is_effect, may_retry)
        self.running[ref] = _Running(ref, ticket, policy, progress, own.now, is_effect or bool(ticket.spec.uses))
        self._outbox.send(StartBody(ticket, ref, key, arguments))

    def ended(self, ref: AttemptRef, event: events.Returned | events.Raised) -> None:
        """Record how a body ended, also if the run had stopped waiting for it."""
        attempt = self.running.get(ref)
        if attempt is None:
            self.abandoned.pop(ref, None)
            self._outbox.write(Append((event,)))
            return
        self._retire(attempt)
        if not attempt.is_logged:
            event = msgspec.structs.replace(event, site=self._site(attempt), began=attempt.began)
        news = (event, *_take_spent(attempt)) if attempt.spent else (event,)
        spec = attempt.ticket.spec
        if spec.by_name and self.running:  # or a replay could give this result to a sibling that it has no record of
            siblings = [each for each in self.running.values() if each.ticket.spec.name == spec.name]
            news = (*news, *(began for each in siblings for began in self._announce(each)))
        self._outbox.write(Append(news, ref.call))

    def _site(self, attempt: _Running) -> Site | None:
        return None if attempt.ref.call in self._own.run.calls else attempt.ticket.site

    def _retire(self, attempt: _Running) -> None:
        if self._feed.items or attempt.progress.announced:
            self._publish([], leaving=attempt)
        del self.running[attempt.ref]

    def give_up(self, ref: AttemptRef, why: Reason, cancels_by: str = "") -> None:
        if attempt := self.running.get(ref):
            self._retire(attempt)
            self.abandoned[ref] = attempt.holds_workflow
            news = [
                *self._announce(attempt),
                events.GaveUp(ref.call, attempt=ref.number, why=why, killed=attempt.ticket.spec.is_isolated),
                *_take_spent(attempt),
            ]
            self._outbox.write(Append(news, ref.call, cancels_by=cancels_by))
            self._outbox.send(AbandonBody(ref))

    def interrupt(self, *, call: int | None = None, effects_too: bool = False) -> None:
        for ref, attempt in list(self.running.items()):
            if call in (None, ref.call) and (effects_too or not attempt.progress.is_effect):
                self.give_up(ref, "interrupt")

    def forget(self) -> None:
        """Whatever these bodies return is recorded as a late result."""
        self.running.clear()

    def cancel(self) -> None:
        for attempt in list(self.running.values()):
            if attempt.progress.cancelled is None:
                attempt.progress.cancelled = self._own.monotonic
                self._supervise(attempt)

    # Supervision

    def tick(self, unstarted: Collection[AttemptRef], lost: Collection[AttemptRef]) -> None:
        for ref in lost:
            self.give_up(ref, "interrupt")
        for attempt in list(self.running.values()):
            attempt.progress.has_entered = attempt.ref not in unstarted
            self._supervise(attempt)
        if self._feed.items and not self._is_publishing:
            self._publish([])

    def _supervise(self, attempt: _Running) -> None:
        ref, progress = attempt.ref, attempt.progress
        while isinstance(action := supervision.decide(attempt.policy, progress, self._own.monotonic), Action):
            if action is Action.CANCEL_RUN:
                return self.give_up(ref, "cancel", f"the supervisor, because {attempt.ticket.site.name} stalled")
            if action not in (Action.ANNOUNCE, Action.WARN, Action.RESUME):
                return self.give_up(ref, _REASONS.get(action, "cancel"))
            news = self._announce(attempt)
            if action is not Action.ANNOUNCE:
                progress.warned = action is Action.WARN
                news.append((events.Stalled if progress.warned else events.Resumed)(ref.call, attempt=ref.number))
            self._publish(news)
        if action is not None:
            self._outbox.wake_by(action)

    def _announce(self, attempt: _Running) -> list[Event]:
        """What puts the attempt on record, so that others can see it."""
        was_logged, attempt.is_logged, attempt.progress.announced = attempt.is_logged, True, True
        if was_logged:
            return []
        ref, deadline = attempt.ref, attempt.policy.deadline
        return [events.Began(ref.call, self._site(attempt), attempt=ref.number, at=attempt.began, deadline=deadline)]

    def next_tick(self, unstarted: Collection[AttemptRef]) -> float:
        """The earliest time that an attempt may need supervising, or inf if the alarm comes no later."""
        first = math.inf
        for attempt in list(self.running.values()):
            if attempt.progress.warned:
                return -math.inf
            if not attempt.progress.announced:
                first = min(
                    first, supervision.first_due(attempt.policy, attempt.progress, attempt.ref not in unstarted)
                )
        return first if first < self._outbox.alarm else math.inf

    def spend(self, spend: Spend) -> None:
        """It is written with the attempt's end or the next heartbeat, or at once if the attempt is over."""
        ref = spend.attempt
        call = self._own.run.calls.get(ref.call)
        if attempt := self.running.get(ref):
            attempt.spent = budgets.added(attempt.spent, spend.amounts)
        elif ref in self.abandoned or (call is not None and ref.number <= len(call.attempts)):
            self._outbox.write(Append((events.Spent(ref.call, attempt=ref.number, amounts=spend.amounts),)))

    # The feed

    def progressed(self, report: Progressed) -> None:
        attempt = self.running.get(report.attempt)
        if attempt and attempt.progress.report(report.message, report.done, report.total, self._own.monotonic):
            self._feed.progress(self._item("progress", attempt, report.message))

    def emitted(self, emitted: Emitted) -> None:
        epoch = self._own.now - self._own.monotonic
        for ref, data, at in emitted.values:
            if attempt := self.running.get(ref):
                attempt.progress.progressed = at
                self._feed.emit(FeedItem("emit", epoch + at, ref.call, ref.number, data=Raw(data)))

    @property
    def has_feed(self) -> bool:
        return bool(self._feed.items)

    def heartbeat(self) -> None:
        announced = [attempt for attempt in self.running.values() if attempt.progress.announced]
        if spent := [event for attempt in announced for event in _take_spent(attempt)]:
            self._outbox.write(Append(spent))
        self._feed.items.extend(
            FeedItem("heartbeat", self._own.now, each.ref.call, each.ref.number) for each in announced
        )
        if self._feed.items and not self._is_publishing:
            self._publish([])

    def _item(self, kind: str, attempt: _Running, message: str) -> FeedItem:
        ref, progress = attempt.ref, attempt.progress
        return FeedItem(kind, self._own.now, ref.call, ref.number, message, progress.done, progress.total)

    def _publish(self, news: list[Event], leaving: _Running | None = None) -> None:
        """An attempt is announced in the same commit as its report, or a frozen owner could hide its stall."""
        items, self._feed, self._is_publishing = self._feed.items, feed.Buffer(), True
        reporting = {item.call for item in items}
        for attempt in self.running.values():
            if attempt.ref.call in reporting:
                news += self._announce(attempt)
        report = [_pulse(each) for each in self.running.values() if each.progress.announced and each is not leaving]
        self._retention = self._retention or feed.Retention()
        keep = self._retention.rows_to_keep(items, {(ref.call, ref.number) for ref in self.running})
        self._outbox.write(Append(news, feed=(msgspec.json.encode(report), items, keep)))

    def published(self) -> None:
        self._is_publishing = False


def _take_spent(attempt: _Running) -> list[Event]:
    spent, attempt.spent = attempt.spent, None
    return [events.Spent(attempt.ref.call, attempt=attempt.ref.number, amounts=spent)] if spent else []


def _pulse(attempt: _Running) -> Pulse:
    ref, progress = attempt.ref, attempt.progress
    progressed = attempt.began + progress.progressed - progress.began
    milestone = (progress.message or "", progress.done, progress.total)
    return Pulse(ref.call, ref.number, attempt.ticket.site.name, progressed, attempt.policy.deadline, *milestone)
