"""What a trial left behind, as lists of lines that can be set beside the clean run's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surefoot.core.errors import Error, StoreError
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, Status
from surefoot.proof.crashtest.crasher import Entry
from surefoot.runtime import sight
from surefoot.runtime.app import App
from surefoot.runtime.flow import block
from surefoot.store import history
from surefoot.store.contract import Query


@dataclass
class Stores:
    """What the trial's Surefoot stores hold."""

    outcomes: list[str] = field(default_factory=list)  # of the runs that ended
    unknown: list[str] = field(default_factory=list)  # effects that are shown to a person as unknown
    blocked: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    effects: dict[str, tuple[Call, str]] = field(default_factory=dict)  # by key, with their arguments

    def longest_open_window(self) -> float:
        calls = (call for call, _ in self.effects.values() if call.outcome is None)
        return max((call.intent.window or 0.0 for call in calls if call.intent), default=0.0)


@dataclass
class Evidence:
    status: int | None  # of the last run; None if it hung
    output: str
    requests: list[str]  # those that the provider applied
    world: list[str]  # what `--observe` printed
    entries: list[str]
    stores: Stores
    observe_problem: str = ""


def read_stores(folder: Path) -> Stores:
    stores = Stores()
    for path in sorted(folder.glob("*.db")):
        app = App(path)
        try:
            for seen in _runs(app):
                _note(stores, seen)
        except Error as error:
            if not (isinstance(error, StoreError) and error.missing):
                stores.blocked.append(str(error))
        finally:
            app.close()
    return stores


def _runs(app: App) -> list[sight.Sight]:
    engine = app._place().engine
    return block(
        engine.read(
            lambda reader: [
                sight.look(reader, engine, head.key) for head in history.all_heads(reader.search, Query(space="run"))
            ]
        )
    )


def _note(stores: Stores, seen: sight.Sight) -> None:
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


def counted_entries(entries: list[Entry], stores: Stores) -> list[str]:
    """An entry counts as an effect, unless it came to nothing or repeats a key that the provider is said to honour."""
    lines, sent = [], set()
    for entry in entries:
        call, arguments = stores.effects.get(entry.key, (None, ""))
        if call is not None and call.intent is not None:
            states = [attempt.state for attempt in call.attempts if attempt.number == entry.attempt]
            if states in (["not_applied"], ["cleared"]) or (call.intent.window and entry.key in sent):
                continue
        sent.add(entry.key)
        lines.append(f"{entry.name} {arguments}".strip())
    return lines


def world_lines(printed: str) -> list[str]:
    """One fact a line. JSON is taken apart, so that a list which grows is seen to gain an item."""
    try:
        return list(_facts(json.loads(printed), ""))
    except (ValueError, RecursionError):
        return [line.strip() for line in printed.splitlines() if line.strip()]


def _facts(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _facts(each, f"{path}{name}: ")
    else:
        for each in value if isinstance(value, list) else [value]:
            yield path + json.dumps(each, sort_keys=True, ensure_ascii=False)
