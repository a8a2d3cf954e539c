"""What is asked of a subject, and what it answers. Nothing here judges."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from surefoot.core.errors import NotFound
from surefoot.core.streams import Event
from surefoot.proof.check.fixture import Delivery, Loaded
from surefoot.proof.check.subjects import Subject
from surefoot.proof.check.values import plain
from surefoot.proof.check.writes import Address, Receipt, Write, acknowledged, compared_fields

T = TypeVar("T")

_MOST_POSITIONS = 200
_MOST_POSITIONS_ELSEWHERE = 2
_UNWRITTEN = "never-written"


class Answer(msgspec.Struct, omit_defaults=True):
    value: Any = None
    error: str = ""
    is_not_found: bool = False

    @property
    def seen(self) -> Any:
        return self.error or self.value


class Reading(msgspec.Struct):
    """What a store says of one stream."""

    address: Address
    events: Answer
    positions: dict[int, Answer]
    latest: Answer


class Transcript(msgspec.Struct):
    """What was written to a store, and what was then read from it."""

    receipts: list[Receipt]
    readings: list[Reading]


class Crash(msgspec.Struct):
    """A store that was stopped part of the way through the fixture."""

    when: str
    folder: str
    receipts: list[Receipt]
    is_mid_write: bool = False  # the last receipt had not been given yet
    readings: list[Reading] = []


class Probe(msgspec.Struct):
    """A write after the reading is done, and what it changed."""

    receipt: Receipt
    before: Answer
    after: Answer


class Observation(msgspec.Struct):
    own: Reading
    elsewhere: Reading  # the same stream under the other tenant
    rebuilt: Answer
    probes: dict[str, Probe | str] = {}  # or why it was not made
    scenarios: dict[str, Transcript | str] = {}
    crashes: list[Crash] = []


def ask(question: Callable[[], Any]) -> Answer:
    try:
        return Answer(plain(question()))
    except Exception as error:
        return Answer(None, _worded(error), isinstance(error, LookupError | NotFound))


def _worded(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode("utf-8", "backslashreplace").decode()


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or `most` that are evenly spaced and end with the last."""
    count = min(len(items), most)
    return [items[(number + 1) * len(items) // count - 1] for number in range(count)]


class Client:
    """Uses one open store of the subject's."""

    def __init__(self, subject: Subject, loaded: Loaded) -> None:
        self._subject = subject
        self._fixture = loaded.fixture
        self._address = Address(loaded.fixture.tenant, loaded.fixture.stream)

    @property
    def unsupported(self) -> Mapping[str, str]:
        return getattr(self._subject, "unsupported", {})

    def close(self) -> None:
        self._subject.close()

    def write(self, write: Write) -> Receipt:
        try:  # a copy, or a subject that alters the event would alter what is expected of it too
            is_new = self._subject.append(*write.address, copy.deepcopy(write.event)) is not False
        except Exception as error:
            return Receipt(write, "rejected", _worded(error))
        return Receipt(write, "stored" if is_new else "duplicate")

    def deliver(self, delivery: Delivery, earlier: Sequence[Receipt]) -> Receipt:
        last = next((each.write.event.revision for each in reversed(earlier) if each.reply == "stored"), 0)
        revision = delivery.revision or last + 1
        event = Event(delivery.type, delivery.data, revision, delivery.id, self._fixture.schema_version)
        return self.write(Write(self._address, event))

    def read_back(self, receipts: Sequence[Receipt]) -> list[Reading]:
        """Every stream that was offered a write, and one that was not."""
        addresses = dict.fromkeys(
            [*(each.write.address for each in receipts), self._address._replace(stream=_UNWRITTEN)]
        )
        revisions = {each: [event.revision for event in acknowledged(receipts, each)] for each in addresses}
        return [self._read(each, spread(revisions[each][:-1], _MOST_POSITIONS_ELSEWHERE)) for each in addresses]

    def observe(self, receipts: Sequence[Receipt], empty: "Client") -> Observation:
        """Reads only. `empty` is the destination of the rebuild."""
        revisions = [event.revision for event in acknowledged(receipts)]
        positions = sorted({*spread(revisions, _MOST_POSITIONS), *map(int, self._fixture.expect.at)})
        elsewhere = self._address._replace(tenant=self._fixture.other_tenant)
        with contextlib.closing(empty):
            own = self._read(self._address, positions)
            return Observation(own, self._read(elsewhere, ()), ask(lambda: empty._rebuild(self._subject)))

    def probe(self, last: Event) -> dict[str, Probe | str]:
        """These come last, since a subject that fails one is left changed."""
        events = {
            "duplicate": last,
            "stale": replace(last, id="a stale writer's event"),
            "gap": replace(last, id="an event after a missing one", revision=last.revision + 9),
            "next": replace(last, id="the next event", revision=last.revision + 1),
        }
        if self._fixture.gaps == "accepted":  # it will be stored, so nothing can follow it
            events["gap"] = events.pop("gap")
        return {name: self.unsupported.get(name) or self._probe(event) for name, event in events.items()}

    def _probe(self, event: Event) -> Probe:
        before = ask(self._summary)
        return Probe(self.write(Write(self._address, event)), before, ask(self._summary))

    def _rebuild(self, source: Subject) -> dict[str, Any]:
        if held := ask(lambda: len(self._subject.events(*self._address))).value:
            raise ValueError(f"a new folder already holds {held} events. The subject must keep to its folder")
        for event in source.events(*self._address):
            self._subject.append(*self._address, event)
        return self._summary()

    def _summary(self) -> dict[str, Any]:
        subject = self._subject
        return {"state": subject.state(*self._address, None), "count": len(subject.events(*self._address))}

    def _read(self, address: Address, positions: Iterable[int]) -> Reading:
        """The latest state is read last, in case reading an earlier one disturbs it."""

        def state(at: int | None) -> Answer:
            return ask(lambda: self._subject.state(*address, at))

        events = ask(lambda: list(map(compared_fields, self._subject.events(*address))))
        return Reading(address, events, {at: state(at) for at in positions}, state(None))
