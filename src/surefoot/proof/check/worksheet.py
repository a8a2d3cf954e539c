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
from surefoot.proof.check.boundaries import Boundary, Crosser, Crossing
from surefoot.proof.check.expectations import Expectation, Finding, expectations
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Observation, essence
from surefoot.proof.check.trial import last_stored

Result = Literal["passed", "failed", "not run"]

NOT_PROVEN = (
    "That other events, schema versions or projection versions replay correctly: only this fixture was tried.",
    "That concurrent writers are safe: there was one writer.",
    "That a crash in the middle of a write is safe: the writer was stopped between writes.",
    "That real hardware keeps synced writes: SIGKILL leaves the system's cache intact, and power loss was simulated.",
    "That tenants are access-controlled: one query was made under one other tenant.",
    "That side effects happen once: `surefoot crashtest` tests that.",
)
_MOST_FAULTS = 5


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
    not_proven: tuple[str, ...] = NOT_PROVEN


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
        crosser, sections, initial = Crosser(loaded, subject, Path(scratch), timeout), [], None
        for boundary in Boundary:
            if chosen and boundary not in (*chosen, Boundary.SAME_PROCESS):
                sections.append(_section(loaded, boundary, Crossing("Not crossed: --boundary left it out."), None))
                continue
            crossing = crosser.cross(boundary, root / boundary)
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
    lines = [_line(each, initial, recovered) for each in expectations(loaded, report.receipts if report else [])]
    if crossing.is_broken:
        lines.insert(0, Line("The subject opens, writes and reads", "no fault", "failed", note=crossing.happened))
    section = Section(boundary, crossing.happened, lines)
    if report and recovered:
        fixture, last = loaded.fixture, last_stored(report.receipts)
        section.last_acknowledged = last and essence(last)
        section.tenant_queries = [
            {"request": {"tenant": tenant, "stream": fixture.stream, "query": "latest state"}, "response": answer.seen}
            for tenant, answer in ((fixture.tenant, recovered.latest), (fixture.other_tenant, recovered.elsewhere))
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
        "ordering": fixture.ordering,
        "schema_version": fixture.schema_version,
        "projection_version": fixture.projection.version,
        "storage": storage,
        "versions": f"surefoot {metadata.version('surefoot')}, Python {platform.python_version()}, {platform.system()}",
    }
    result: Result = "failed" if found["failed"] else "passed" if found["passed"] else "not run"
    counts = {"passed": found["passed"], "failed": found["failed"], "not run": found["not run"]}
    return Worksheet(result, counts, reproduce, sections)


def _commit(folder: str) -> str:
    command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty= with uncommitted changes"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()
    return "none: the fixture is not in a Git repository"
