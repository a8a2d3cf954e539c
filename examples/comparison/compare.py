"""Crash-tests one agent on three frameworks, and prints the table. `--write` puts it into docs/crashtest.md."""

import re
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

from surefoot.testing import crashtest

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent.parent / "docs" / "crashtest.md"
FRAMEWORKS = {"surefoot": "Surefoot", "dbos": "DBOS", "langgraph": "LangGraph"}
PROVIDERS = {"dedupe": "honours keys", "plain": "has no keys", "expiring": "keys expired"}
COLUMNS = {
    "before the provider applies": "before apply",
    "after it applies, before it replies": "after apply",
    "at a sync": ("fsync", "fdatasync"),
}


def sweep(package, provider, **options):
    command = [sys.executable, HERE / f"on_{package}.py", *["--keys"] * (provider != "plain")]
    return crashtest(command, provider=provider, check=False, **options)


def cell(report, places):
    counts = Counter(trial.verdict for trial in report.trials if trial.point.startswith(places))
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in report.counts if counts[verdict]) or "not tried"


def table():
    rows = [f"| provider | framework | {' | '.join(COLUMNS)} |", "|---" * (2 + len(COLUMNS)) + "|"]
    for provider, described in PROVIDERS.items():
        for package, name in FRAMEWORKS.items():
            report = sweep(package, provider, points=["provider", "sync"], timeout=180)  # those that all three have
            cells = [cell(report, places) for places in COLUMNS.values()]
            rows.append(f"| {described} | {name} {metadata.version(package)} | {' | '.join(cells)} |")
            print(f"{name}, provider {described}. {report.summary}", *report.notes, file=sys.stderr)
    return "\n".join(rows)


def with_table(page, rows):
    before, after = re.split(r"^\| provider \| framework .*\n(?:\|.*\n)*", page, flags=re.M)  # there must be one
    return f"{before}{rows}\n{after}"


if __name__ == "__main__":
    print(rows := table())
    if "--write" in sys.argv:
        PAGE.write_text(with_table(PAGE.read_text("utf-8"), rows), "utf-8")
