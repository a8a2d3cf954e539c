"""What a trial left behind, as lists of lines that can be set beside the clean run's."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.api import describe
from surefoot.api.app import App
from surefoot.api.streams import recovery
from surefoot.core import codec
from surefoot.core.errors import Error, NoStore
from surefoot.core.listing import Head
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, Status
from surefoot.engine.flow import block
from surefoot.proof.crashtest.injector import Entry
from surefoot.store import paging
from surefoot.store.contract import Query, Reader

_FRAMEWORKS_OWN = ("adk/", "tool-calls/")  # the integrations' records of turns, to which a restart rightly adds
_SPACE = re.compile(r"\s*")


@dataclass
class Stores:
    """What the trial's Surefoot stores hold."""

    outcomes: list[str] = field(default_factory=list)  # of the runs that ended
    data: list[str] = field(default_factory=list)  # each field of a state, and each event of a stream
    unknown: list[str] = field(default_factory=list)  # effects that are shown to a person as unknown
    blocked: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    effects: dict[str, tuple[Call, str]] = field(default_factory=dict)  # by key, with their arguments

    def longest_open_window(self) -> float:
        calls = (call for call, _ in self.effects.values() if call.outcome is None)
        return max((call.intent.window or 0.0 for call in calls if call.intent), default=0.0)


class Observed(NamedTuple):
    """What `--observe` printed, and how it failed, if it did."""

    printed: str = ""
    problem: str = ""


class Ending(NamedTuple):
    """How the last process of a trial ended."""

    who: str
    status: int | None  # None if it hung
    output: str
    must_go_on: bool = False  # a service has failed if it exits at all

    @property
    def is_success(self) -> bool:
        return self.status == 0 and not self.must_go_on


class Traffic(NamedTuple):
    """What the proxy saw."""

    applied: list[str]
    excess: list[str]  # applied more often than the route allows
    allowed: list[str]  # repeats that the route allows
    conflicts: list[str]  # refused, because their key belonged to another request
    unmatched: list[str]
    in_order: list[str]
    bypassed: list[str]  # fakes that the program connected to directly
    replies: str  # every body that the program was given


@dataclass
class Evidence:
    ending: Ending
    traffic: Traffic
    world: Observed
    entries: list[tuple[str, str]]  # into effect bodies: the name and the arguments
    stores: Stores
    began: float
    ended: float  # by the program's clock, which an outage moves on


def read_stores(folder: Path) -> Stores:
    stores = Stores()
    for path in sorted(folder.glob("*.db")):
        app = App(path)
        try:
            runs, data = _read(app)
            stores.data += data
            for seen in runs:
                _note(stores, seen)
        except Error as error:
            if not isinstance(error, NoStore):
                stores.blocked.append(str(error))
        finally:
            app.close()
    return stores


def _read(app: App) -> tuple[list[describe.RunView], list[str]]:
    engine = app._place().engine

    def read(reader: Reader) -> tuple[list[describe.RunView], list[str]]:
        runs, streams = (list(paging.all_heads(reader.search, Query(space=each))) for each in ("run", "stream"))
        data = [
            line for head in streams if not head.key.name.startswith(_FRAMEWORKS_OWN) for line in _data(reader, head)
        ]
        return [describe.look(reader, engine, head.key) for head in runs], data

    return block(engine.read(read))


def _data(reader: Reader, head: Head) -> Iterator[str]:
    def plain(value: object) -> Any:
        return json.loads(codec.encode(value, "a stored value", sys.maxsize))

    named = f"{head.kind} {head.key.name}" + ("" if head.key.tenant == "default" else f" of {head.key.tenant}")
    if head.kind == "state":
        yield from _facts(plain(recovery.state_at(reader, head).value), f"{named}: ")
    else:
        for event in recovery.events(reader, head, recovery.floor_of(head).revision):
            yield f"{named}: {event.type} {_canonical(plain(event.data))}"


def _note(stores: Stores, seen: describe.RunView) -> None:
    run, status = seen.run, seen.summary.status
    named = f"run {seen.head.key.name} {status}"
    if status in ENDED and run is not None:
        stores.outcomes.append(f"{named}: {_ending(run)}")
    elif status == Status.UNKNOWN:
        stores.unknown.append(f"{named}: {seen.summary.reason}")
    else:
        (stores.blocked if status == Status.BLOCKED else stores.unfinished).append(f"{named}: {seen.summary.reason}")
    for call in run.calls.values() if run else ():
        if run and call.intent:
            stores.effects[call.intent.key] = call, _text(run.arguments_of(call))


def _ending(run: Run) -> str:
    return "" if run.end is None else str(run.end.failure) if run.end.failure else _text(run.end.value)


def _text(stored: Any) -> str:
    return bytes(stored).decode("utf-8", "replace")


def counted_entries(entries: list[Entry], stores: Stores) -> list[tuple[str, str]]:
    """An entry counts as an effect, unless it came to nothing or repeats a key that the provider is said to honour."""
    lines, sent = [], set()
    for entry in entries:
        call, arguments = stores.effects.get(entry.key, (None, ""))
        if call is not None and call.intent is not None:
            states = [attempt.state for attempt in call.attempts if attempt.number == entry.attempt]
            if states in (["not_applied"], ["cleared"]) or (call.intent.window and entry.key in sent):
                continue
        sent.add(entry.key)
        lines.append((entry.name, arguments))
    return lines


def is_json(printed: str) -> bool:
    return len(_documents(printed)) == 1


def world_lines(printed: str, *, as_json: bool) -> list[str]:
    """One fact a line. JSON is taken apart, so that a list which grows is seen to gain an item.

    The clean run decides `as_json`, because a ledger of JSON Lines is one document only until it gains a line.
    """
    if as_json and (documents := _documents(printed)):
        return [fact for document in documents for fact in _facts(document, "")]
    return [line.strip() for line in printed.splitlines() if line.strip()]


def _documents(printed: str) -> list[Any]:
    found, at, decode = [], 0, json.JSONDecoder(object_pairs_hook=_keeping_repeats).raw_decode
    try:
        while (at := _SPACE.match(printed, at).end()) < len(printed):  # type: ignore[union-attr]
            document, at = decode(printed, at)
            found.append(document)
    except (ValueError, RecursionError):
        return []
    return found


def _keeping_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A query that makes an object of rows, such as `json_group_object`, repeats a key for a repeated row."""
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: each if each[1:] else each[0] for name, each in values.items()}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _facts(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _facts(each, f"{path}{name}: ")
    else:
        for each in value if isinstance(value, list) else [value]:
            yield path + _canonical(each)
