"""`surefoot check --junit`: a test case for each line of a worksheet, or for each stored run."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from surefoot.core.errors import Invalid
from surefoot.proof.check.runs import Replayed
from surefoot.proof.check.worksheet import Worksheet
from surefoot.proof.junit import Case, Result, document

_RESULTS: dict[str, Result] = {
    "passed": "passed",
    "failed": "failure",
    "not run": "skipped",
    "fits": "passed",
    "blocked": "failure",
    "not checked": "skipped",
}


def of_worksheet(sheet: Worksheet) -> Iterator[Case]:
    for section in sheet.boundaries:
        for line in section.expectations:
            yield Case(section.boundary, line.expectation, _RESULTS[line.result], line.note or section.happened)


def of_runs(runs: Iterable[Replayed]) -> Iterator[Case]:
    return (Case(f"{each.tenant}.{each.workflow}", each.id, _RESULTS[each.verdict], each.reason) for each in runs)


@contextlib.contextmanager
def report(path: Path | None) -> Iterator[list[Case]]:
    """Add the cases to the list. The file is written however the check ends, so that an old pass never stands."""
    cases: list[Case] = []
    if path is None:
        yield cases
        return
    with _open(path) as file:
        try:
            yield cases
        except BaseException as error:
            cases.append(Case("surefoot check", "The check runs to its end", "error", str(error) or repr(error)))
            raise
        finally:
            file.write(document("surefoot check", cases).encode())


def _open(path: Path) -> BinaryIO:
    try:
        if path.is_file():  # `check --junit inventory.toml` must not cost the fixture
            with path.open("rb") as old:
                if old.read(1) not in (b"", b"<"):
                    raise Invalid(f"--junit would overwrite {path}, which is not XML. Name another file after --junit.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")
    except OSError as error:
        raise Invalid(f"--junit cannot write {path}: {error.strerror}. Name another file.") from None
