"""What is asked of a subject, and what it answers. Nothing here judges."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from surefoot.core.errors import NotFound
from surefoot.core.streams import Event
from surefoot.proof.check.fixture import Delivery, Loaded
from surefoot.proof.check.subjects import Subject
from surefoot.proof.check.values import plain

Outcome = Literal["stored", "duplicate", "rejected"]
_MOST_POSITIONS = 200


class Answer(msgspec.Struct, omit_defaults=True):
    value: Any = None
    error: str = ""
    is_not_found: bool = False

    @property
    def seen(self) -> Any:
        return self.error or self.value


class Receipt(msgspec.Struct):
    event: Event
    outcome: Outcome
    error: str = ""


class Probe(msgspec.Struct):
    """A write after the reading is done, and what it changed."""

    receipt: Receipt
    before: Answer
    after: Answer


class Observation(msgspec.Struct):
    latest: Answer
    events: Answer
    positions: dict[int, Answer]
    elsewhere: Answer  # the same query under the other tenant
    events_elsewhere: Answer
    rebuilt: Answer
    probes: dict[str, Probe | str] = {}  # or why it was not made


def ask(question: Callable[[], Any]) -> Answer:
    try:
        return Answer(plain(question()))
    except Exception as error:
        return Answer(None, _worded(error), isinstance(error, LookupError | NotFound))


def _worded(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode("utf-8", "backslashreplace").decode()


def essence(event: Event) -> dict[str, Any]:
    return {
        "revision": event.revision,
        "id": event.id,
        "type": event.type,
        "data": event.data,
        "version": event.version,
    }


class Examiner:
    def __init__(self, subject: Subject, loaded: Loaded) -> None:
        self._subject = subject
        self._loaded = loaded
        self._where = (loaded.fixture.tenant, loaded.fixture.stream)

    def deliver(self) -> list[Receipt]:
        receipts, stored = [], 0
        for delivery in self._loaded.deliveries:
            receipts.append(self._append(self._event(delivery, delivery.revision or stored + 1)))
            stored += receipts[-1].outcome == "stored"
        return receipts

    def observe(self, empty: Subject) -> Observation:
        """Reads only. `empty` is the destination of the rebuild."""
        subject, fixture = self._subject, self._loaded.fixture
        count = len(self._loaded.deliveries)
        spread = range(1, count + 1, -(-count // _MOST_POSITIONS))
        elsewhere = (fixture.other_tenant, fixture.stream)
        return Observation(
            self._state(None),
            ask(lambda: list(map(essence, subject.events(*self._where)))),
            {at: self._state(at) for at in sorted({*spread, *map(int, fixture.expect.at)})},
            ask(lambda: subject.state(*elsewhere, None)),
            ask(lambda: list(map(essence, subject.events(*elsewhere)))),
            ask(lambda: self._rebuild(empty)),
        )

    def probe(self, last: Event) -> dict[str, Probe | str]:
        """These come last, since a subject that fails one is left changed."""
        unsupported = getattr(self._subject, "unsupported", {})
        writes = {
            "duplicate": last,
            "stale": msgspec.structs.replace(last, id="a stale writer's event"),
            "gap": msgspec.structs.replace(last, id="an event after a missing one", revision=last.revision + 9),
            "next": msgspec.structs.replace(last, id="the next event", revision=last.revision + 1),
        }
        return {name: unsupported.get(name) or self._probe(event) for name, event in writes.items()}

    def _probe(self, event: Event) -> Probe:
        before = ask(lambda: self._summary(self._subject))
        return Probe(self._append(event), before, ask(lambda: self._summary(self._subject)))

    def _rebuild(self, empty: Subject) -> dict[str, Any]:
        with contextlib.closing(empty):
            if held := ask(lambda: len(empty.events(*self._where))).value:
                raise ValueError(f"a new folder already holds {held} events. The subject must keep to its folder")
            for event in self._subject.events(*self._where):
                empty.append(*self._where, event)
            return self._summary(empty)

    def _summary(self, subject: Subject) -> dict[str, Any]:
        return {"state": subject.state(*self._where, None), "count": len(subject.events(*self._where))}

    def _state(self, at: int | None) -> Answer:
        return ask(lambda: self._subject.state(*self._where, at))

    def _event(self, delivery: Delivery, revision: int) -> Event:
        return Event(delivery.type, delivery.data, revision, delivery.id, self._loaded.fixture.schema_version)

    def _append(self, event: Event) -> Receipt:
        try:
            is_new = self._subject.append(*self._where, event) is not False
        except Exception as error:
            return Receipt(event, "rejected", _worded(error))
        return Receipt(event, "stored" if is_new else "duplicate")
