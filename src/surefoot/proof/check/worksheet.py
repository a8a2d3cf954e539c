"""The record of a check: each expectation at each boundary, and what it takes to repeat it."""

import contextlib
import platform
import subprocess
import tempfile
from collections import Counter
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import msgspec

from surefoot.core.errors import Invalid
from surefoot.proof.check.boundaries import WITH_CRASH_POINTS, Boundaries, Boundary, Crossing
from surefoot.proof.check.expectations import Expectation, Finding, expectations
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Observation
from surefoot.proof.check.writes import acknowledged, compared_fields

Result = Literal["passed", "failed", "not run"]

_MOST_FAULTS = 5
_LEFT_OUT = "Not crossed: --boundary left it out."


class Line(msgspec.Struct):
    expectation: str
    expected: Any
    result: Result = "not run"
    initial: Any = None
    recovered: Any = None
    note: str = ""


class Section(msgspec.Struct):
    boundary: Boundary
    happened: str
    expectations: list[Line]
    storage: str = ""
    last_acknowledged: Any = None
    tenant_queries: list[dict[str, Any]] = []


class Worksheet(msgspec.Struct):
    result: Result
    counts: dict[str, int]
    reproduce: dict[str, Any]
    boundaries: list[Section]
    not_proven: list[str]
    next_test: str


def blank(loaded: Loaded, subject: str, command: str) -> Worksheet:
    sections = [_section(loaded, boundary, Crossing(""), None) for boundary in Boundary]
    return _worksheet(loaded, subject, command, sections, "")


def fill(
    loaded: Loaded, subject: str, command: str, chosen: Collection[Boundary], keep: Path | None, timeout: float
) -> Worksheet:
    """Each boundary has its own store. A read before a crash could flush, so the first gives the initial values.

    With none `chosen`, every boundary that applies is crossed.
    """
    with tempfile.TemporaryDirectory(prefix="surefoot-") as scratch:
        root = _empty_folder(keep) if keep else Path(scratch)
        boundaries, sections, initial = Boundaries(loaded, subject, Path(scratch), timeout), [], None
        for boundary in Boundary:
            if chosen and boundary not in (*chosen, Boundary.SAME_PROCESS):
                sections.append(_section(loaded, boundary, Crossing(_LEFT_OUT), None))
                continue
            crossing = boundaries.cross(boundary, root / boundary)
            if boundary in chosen and crossing.report is None and not crossing.is_broken:
                raise Invalid(f"--boundary {boundary} does not apply to this subject. {crossing.happened}")
            initial = initial or (crossing.report.initial if crossing.report else None)
            sections.append(_section(loaded, boundary, crossing, initial))
            sections[-1].storage = str(root / boundary) if crossing.report or crossing.is_broken else ""
    storage = str(root) if keep else f"{root} (removed; --keep FOLDER keeps it)"
    return _worksheet(loaded, subject, command, sections, storage)


def _empty_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = not any(folder.iterdir())
    except OSError as error:
        raise Invalid(f"--keep cannot use {folder}: {error.strerror}.") from None
    if not is_empty:
        raise Invalid(f"--keep needs an empty folder, and {folder} is not. Name another.")
    return folder.resolve()


def _section(loaded: Loaded, boundary: Boundary, crossing: Crossing, initial: Observation | None) -> Section:
    report = crossing.report
    recovered = report.recovered if report else None
    expected = expectations(loaded, report.receipts if report else [], has_crashes=boundary in WITH_CRASH_POINTS)
    lines = [_line(each, initial, recovered) for each in expected]
    if crossing.is_broken:
        lines.insert(0, Line("The subject opens, writes and reads", "no fault", "failed", note=crossing.happened))
    section = Section(boundary, crossing.happened, lines)
    if report and recovered:
        stored = acknowledged(report.receipts)
        section.last_acknowledged = compared_fields(stored[-1]) if stored else None
        section.tenant_queries = [
            {"request": each.address._asdict() | {"query": "latest state"}, "response": each.latest.seen}
            for each in (recovered.own, recovered.elsewhere)
        ]
    return section


def _line(expectation: Expectation, initial: Observation | None, recovered: Observation | None) -> Line:
    line = Line(expectation.name, expectation.expected)
    if recovered is None:
        return line
    before, after = initial and expectation.judge(initial), expectation.judge(recovered)
    line.initial = before.observed if isinstance(before, Finding) else None
    if isinstance(after, Finding):
        line.result, line.recovered = "failed" if after.faults else "passed", after.observed
    line.note = "; ".join(after.faults[:_MOST_FAULTS]) if isinstance(after, Finding) else after
    return line


def _worksheet(loaded: Loaded, subject: str, command: str, sections: list[Section], storage: str) -> Worksheet:
    fixture = loaded.fixture
    found = Counter(line.result for section in sections for line in section.expectations)
    reproduce = {
        "commit": _commit(loaded.folder),
        "command": command,
        "subject": subject,
        "tenant": fixture.tenant,
        "stream": fixture.stream,
        "event_ids": [each.id for each in loaded.deliveries],
        "ordering": fixture.ordering,
        "gaps": fixture.gaps,
        "schema_version": fixture.schema_version,
        "projection_version": fixture.projection.version,
        "storage": storage,
        "versions": f"surefoot {metadata.version('surefoot')}, Python {platform.python_version()}, {platform.system()}",
    }
    result: Result = "failed" if found["failed"] else "passed" if found["passed"] else "not run"
    counts = {"passed": found["passed"], "failed": found["failed"], "not run": found["not run"]}
    return Worksheet(result, counts, reproduce, sections, _not_proven(sections), _next_test(sections))


def _having(result: Result, sections: list[Section]) -> list[tuple[Boundary, Line]]:
    return [(each.boundary, line) for each in sections for line in each.expectations if line.result == result]


def _not_proven(sections: list[Section]) -> list[str]:
    crossed = {boundary for boundary, _ in _having("passed", sections) + _having("failed", sections)}
    if Boundary.SIMULATED_POWER_LOSS in crossed:
        crashes = [
            "That real hardware keeps synced writes: power loss was simulated.",
            "That every crash in the middle of a write is safe: the power was cut only at syncs.",
        ]
    else:
        crashes = [
            "That writes survive power loss: it was not run, and SIGKILL leaves the system's cache intact.",
            "That a crash in the middle of a write is safe: none was tried.",
        ]
    return [
        "That other events, schema versions or projection versions replay correctly: all came from this fixture.",
        "That concurrent writers are safe: there was one writer.",
        *crashes,
        "That tenants are access-controlled: the check named each tenant itself.",
        "That side effects happen once: `surefoot crashtest` tests that.",
    ]


def _next_test(sections: list[Section]) -> str:
    """The most useful thing to try now. A blank worksheet leaves it to the reader."""
    if failed := _having("failed", sections):
        boundary, line = failed[0]
        return f'Mend "{line.expectation}". To see the files, run again with --boundary={boundary} --keep FOLDER.'
    if not _having("passed", sections):
        return ""
    if left_out := [each.boundary for each in sections if each.happened == _LEFT_OUT]:
        return f"Run without --boundary, which left out {', '.join(left_out)}."
    if unanswered := [line for _, line in _having("not run", sections) if line.note]:
        return f'Test "{unanswered[0].expectation}" in your application, since it was not run here.'
    if not_crossed := [each.boundary for each in sections if not each.storage]:
        return f"Test {not_crossed[0]} by other means, since this subject cannot face it here."
    return "Check a fixture of your real events, then the program that writes them, with `surefoot crashtest`."


def _commit(folder: str) -> str:
    command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty= with uncommitted changes"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()
    return "none: the fixture is not in a Git repository"
