"""Writes that a fixture does not state, but that a sound store must get right. Each scenario has a store of its own.

Their events are made from the fixture's, so that its projection can fold them. A scenario says only what to write, and
which replies are allowed. What must then be read back follows from the replies: see `audit`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from surefoot.core.limits import MAX_ID_LENGTH
from surefoot.core.streams import Event
from surefoot.proof.check.fixture import Delivery, Loaded
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.writes import Address, Reply, Write

_STORED: tuple[Reply, ...] = ("stored",)
_REJECTED: tuple[Reply, ...] = ("rejected",)
_NOT_STORED: tuple[Reply, ...] = ("duplicate", "rejected")
_STORED_OR_REJECTED: tuple[Reply, ...] = ("stored", "rejected")  # a store may have limits, if it says so

_MOST_SAMPLES = 20
_LONG_STREAM = 110  # past a page of 100, and past revisions 10 and 100, which sort wrongly as text
_FIRST_TIME = 1_700_000_000.0
_SIMILAR = (
    ("case", "CASE"),
    ("prefix-1", "prefix"),
    ("a-b", "a_b", "a.b", "a b", "a/b", "a%b"),
    ("7", "07"),
    ("née", "nèe", "nee"),
    ("x" * 119 + "1", "x" * 119 + "2"),
)
_SEPARATORS = ("", ":", "/", "-", "_", ".", "|")
_VALUES: tuple[Any, ...] = (
    "ünï 注文 🙂",
    " a\nb\r\nc\u2028d\t'\",;|\\ ",
    "007",
    "x" * 70_000,
    2**53 + 1,
    0.1 + 0.2,
    {"null": None, "false": False, "zero": 0, "text": "", "list": [], "table": {}},
    [2, 1, 1, [True]],
)


class Plan(NamedTuple):
    before: list[Write]  # the boundary
    after: list[Write]


class _Stream:
    """Plans the writes to one address. Each method gives one write, or none if the projection takes no more events."""

    def __init__(self, address: Address, number: int, samples: list[Delivery], version: int, fold: Fold) -> None:
        self._address = address
        self._number = number
        self._samples = samples
        self._version = version
        self._fold = fold
        self._state = fold.initial
        self._events: list[Event] = []

    def add(self, id: str | None = None, allowed: tuple[Reply, ...] = _STORED, **fields: Any) -> list[Write]:
        for event in self._candidates(id, fields):
            with contextlib.suppress(Exception):  # the user's projection may refuse it
                self._state = self._fold(self._state, event)
                self._events.append(event)
                return [Write(self._address, event, allowed)]
        return []

    def repeat(self, revision: int, *, as_next: bool = False, altered: bool = False) -> list[Write]:
        if revision > len(self._events):
            return []
        event = self._events[revision - 1]
        data = _varied(event.data, 1) if altered else event.data
        event = replace(event, data=data, revision=len(self._events) + 1 if as_next else revision)
        return [Write(self._address, event, _NOT_STORED)]

    def misplace(self, id: str, offset: int) -> list[Write]:
        """A new event, that far from the next revision."""
        event = next(self._candidates(id, {}))
        revision = event.revision + offset
        return [Write(self._address, replace(event, revision=revision), _REJECTED)] if revision > 0 else []

    def _candidates(self, id: str | None, fields: dict[str, Any]) -> Iterator[Event]:
        """First with data that no other stream has, so that a mix-up shows. Ids and times run against revisions."""
        revision = len(self._events) + 1
        turn = (revision - 1) % len(self._samples)
        samples = self._samples[turn:] + self._samples[:turn]
        id = id or f"s{self._number}-{1000 - revision}"
        for amount in (self._number, 0):
            for sample in samples:
                if isinstance(sample.data, dict) or not fields:
                    data = _varied(sample.data, amount)
                    data = data | fields if fields else data
                    yield Event(sample.type, data, revision, id, self._version, _FIRST_TIME - revision)


def _varied(data: Any, amount: int) -> Any:
    """With its numbers changed or, if it has none, its text."""
    if not amount or not isinstance(data, dict):
        return data
    numbers = {name: value + amount for name, value in data.items() if type(value) in (int, float)}
    return data | (numbers or {name: f"{value}{amount}" for name, value in data.items() if isinstance(value, str)})


class Planner:
    """Gives the same plans in every process."""

    def __init__(self, loaded: Loaded, fold: Fold, unsupported: Mapping[str, str]) -> None:
        self._loaded = loaded
        self._fold = fold
        self._unsupported = unsupported
        self._streams = 0
        sound = [each for each in loaded.deliveries if each.id not in loaded.fixture.expect.rejected]
        self._samples = (sound or loaded.deliveries)[:_MOST_SAMPLES]
        self._other_tenant = loaded.fixture.other_tenant
        self._other_stream = f"{loaded.fixture.stream[: MAX_ID_LENGTH - 3]}-2"

    def plans(self) -> dict[str, Plan | str]:
        """For each scenario its plan, or why it is not run."""
        found: dict[str, Plan | str] = {}
        for key, scenario in SCENARIOS.items():
            plan = self._unsupported.get(key) or scenario.plan(self)
            found[key] = plan if isinstance(plan, str) or plan.before else "the projection takes no such event"
        return found

    def second_tenant(self) -> Plan:
        return self._in_turn(self._stream(), self._stream(tenant=self._other_tenant))

    def second_stream(self) -> Plan:
        return self._in_turn(self._stream(), self._stream(stream=self._other_stream))

    def shared_ids(self) -> Plan:
        first, others = self._stream(), [self._stream(self._other_tenant), self._stream(stream=self._other_stream)]

        def everywhere(id: str) -> list[Write]:
            return first.add(id) + [write for each in others for write in each.add(id, _STORED_OR_REJECTED)]

        return Plan(everywhere("shared-1"), everywhere("shared-2"))

    def similar_names(self) -> Plan:
        names = [name for group in _SIMILAR for name in group]
        streams = [self._stream(tenant=name, stream="s") for name in names]
        streams += [self._stream(stream=name) for name in names]
        for separator in _SEPARATORS:  # the same text, if a store joins the tenant to the stream
            streams += [self._stream(f"p{separator}q", "r"), self._stream("p", f"q{separator}r")]
        writes = [write for each in streams for write in each.add(None, _STORED_OR_REJECTED)]
        for number, group in enumerate(_SIMILAR):
            stream = self._stream(stream=f"ids-{number}")
            writes += [write for id in group for write in stream.add(id, _STORED_OR_REJECTED)]
        return Plan(writes, [])

    def old_ids(self) -> Plan:
        stream = self._stream()
        contents = (False,) if "reused id" in self._unsupported else (False, True)
        ways = [(as_next, altered) for altered in contents for as_next in (False, True)]

        def again() -> list[Write]:
            return [
                write
                for as_next, altered in ways
                for revision in (1, 2, 3)
                for write in stream.repeat(revision, as_next=as_next, altered=altered)
            ]

        return Plan(stream.add() + stream.add() + stream.add() + again(), again() + stream.add())

    def rejected_writes(self) -> Plan | str:
        offsets = {"stale": (-1, -2), "gap": (1,) if self._loaded.fixture.gaps == "rejected" else ()}
        tried = [offset for probe, some in offsets.items() if probe not in self._unsupported for offset in some]
        if not tried:
            return self._unsupported["stale"]
        stream = self._stream()

        def rejected_then_right(id: str) -> list[Write]:
            """The writer tries again under the same id, which the store must not have marked as seen."""
            return [write for offset in tried for write in stream.misplace(id, offset)] + stream.add(id)

        before = rejected_then_right("first") + rejected_then_right("second") + rejected_then_right("third")
        return Plan(before, rejected_then_right("fourth"))

    def long_stream(self) -> Plan:
        stream = self._stream()
        writes = [write for _ in range(_LONG_STREAM) for write in stream.add()]
        oldest = [] if "duplicate" in self._unsupported else stream.repeat(1, as_next=True)
        return Plan(writes, oldest + stream.add())

    def unusual_values(self) -> Plan:
        streams = ((self._stream(stream=f"value-{number}"), value) for number, value in enumerate(_VALUES))
        return Plan(
            [write for each, value in streams for write in each.add(None, _STORED_OR_REJECTED, extra=value)], []
        )

    def _in_turn(self, one: _Stream, other: _Stream) -> Plan:
        """Each stream is at some point the one that is ahead, and they end level."""
        before = one.add() + other.add() + other.add() + one.add() + one.add()
        return Plan(before, other.add() + one.add() + other.add())

    def _stream(self, tenant: str | None = None, stream: str | None = None) -> _Stream:
        fixture = self._loaded.fixture
        self._streams += 1
        address = Address(tenant or fixture.tenant, stream or fixture.stream)
        return _Stream(address, self._streams, self._samples, fixture.schema_version, self._fold)


class Scenario(NamedTuple):
    expectation: str
    plan: Callable[[Planner], Plan | str]


# A subject's `unsupported` may hold these keys.
SCENARIOS = {
    "tenants": Scenario("A second tenant's writes are kept apart", Planner.second_tenant),
    "streams": Scenario("A second stream's writes are kept apart", Planner.second_stream),
    "ids": Scenario("An id that is used elsewhere is no duplicate", Planner.shared_ids),
    "names": Scenario("Similar tenants, streams and ids are told apart", Planner.similar_names),
    "duplicate": Scenario("Old ids delivered again change nothing", Planner.old_ids),
    "rejections": Scenario("A rejected write leaves no trace", Planner.rejected_writes),
    "long": Scenario("A long stream stays whole and in order", Planner.long_stream),
    "values": Scenario("Unusual values come back unchanged", Planner.unusual_values),
}
