"""`make bench` measures every topic and writes docs/benchmarks.md. With topics as arguments it only prints those."""

import datetime
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.figures import Comparison, Figure, Target

TOPICS = [
    "runs",
    "postgres",
    "state",
    "supervision",
    "growth",
    "conversation",
    "scaling",
    "limits",
    "crashtest",
    "desk",
    "release",
    "release_slow",
]
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
PACKAGES = ["apsw", "psycopg", "dbos", "langgraph", "temporalio", "eventsourcing"]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def target_row(target):
    aim = f"at least {target.at_least:g}" if target.at_least is not None else f"at most {target.at_most:g}"
    verdict = "met" if target.is_met else "**missed**"
    return target.name, f"{aim} {target.unit}", f"{number(target.value)} {target.unit}", verdict


def figure_row(figure):
    spread = f"{number(min(figure.samples))} to {number(max(figure.samples))}" if len(figure.samples) > 1 else ""
    return figure.name, f"{number(figure.median)} {figure.unit}", spread, str(len(figure.samples))


def comparison_row(row):
    cost = f"**{row.cost:.2f}, worse**" if row.is_worse else f"{row.cost:.2f}"
    return row.today.name, number(row.release.median), f"{number(row.today.median)} {row.today.unit}", cost


TABLES = {
    Target: (["target", "aim", "measured", ""], target_row),
    Figure: (["figure", "median", "lowest to highest", "samples"], figure_row),
    Comparison: (["median", "release", "today", "relative cost"], comparison_row),
}


def section(topic):
    module = importlib.import_module(f"benchmarks.{topic}")
    with tempfile.TemporaryDirectory(prefix="surefoot-bench-") as folder:
        results = list(module.measure(Path(folder)))
    lines = [f"## {module.TITLE}", "", module.METHOD.strip()]
    for kind, (header, row) in TABLES.items():
        if rows := [row(each) for each in results if isinstance(each, kind)]:
            lines += ["", *(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))]
    return "\n".join(lines) + "\n"


def heading():
    info = Path("/proc/cpuinfo").read_text().splitlines() if os.path.exists("/proc/cpuinfo") else []
    cpu = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return (
        f"# Benchmarks\n\nOne run of `make bench` wrote this page on {datetime.date.today()}. "
        "[Performance](performance.md) says where the time goes.\n\n"
        f"- Machine: {os.cpu_count()} cores ({cpu}), {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}.\n- Packages: {versions}.\n"
        "- Contenders take turns within one run, at equal durability. Compare the ratios: the absolute figures "
        "follow the disk's sync time.\n"
    )


def main(topics):
    if unknown := set(topics) - set(TOPICS):
        sys.exit(f"There is no topic {min(unknown)!r}. Choose from: {', '.join(TOPICS)}.")
    if topics:
        print("\n".join(map(section, topics)))
        return
    sections = [heading()]
    for topic in TOPICS:  # each in a process of its own, so that no peer's threads linger
        command = [sys.executable, "-m", "benchmarks", topic]
        sections.append(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip() + "\n")
        print(sections[-1], flush=True)
    PAGE.write_text("\n".join(sections))


main(sys.argv[1:])
