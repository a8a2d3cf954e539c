"""Measures every topic, prints each as it ends, and writes docs/benchmarks.md."""

import argparse
import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.figures import SCALE_VARIABLE, Target

TOPICS = [
    "runs",
    "postgres",
    "agents",
    "crashtest",
    "scaling",
    "conversation",
    "limits",
    "state",
    "recovery",
    "release",
    "sizes",
    "desk",
]
ROOT = Path(__file__).parent.parent
TOPIC_SECONDS = 600
SMALL = 0.02


def options():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"only print these, of: {', '.join(TOPICS)}")
    parser.add_argument("--resume", action="store_true", help="measure only what the last whole run did not finish")
    parser.add_argument("--small", action="store_true", help="only see that it runs; the page goes to build/")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.topics) - set(TOPICS):
        parser.error(f"There is no topic {min(unknown)!r}. Choose from: {', '.join(TOPICS)}.")
    return chosen


def measure_here(topic, run_folder):
    """A topic's folder is inside the run's, which holds what topics share."""
    with tempfile.TemporaryDirectory(dir=run_folder) as folder:
        results = list(importlib.import_module(f"benchmarks.{topic}").measure(Path(folder)))
    (run_folder / topic).write_bytes(pickle.dumps(results))


def measure_apart(topic, run_folder):
    """Returns the pickled results, or None. Nothing that a topic started is left to slow the next."""
    command = [sys.executable, "-m", "benchmarks", topic, "--inside", run_folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr, process_group=0) as child:
        try:
            child.wait(TOPIC_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"{topic} did not end in {TOPIC_SECONDS} s.", file=sys.stderr)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return (run_folder / topic).read_bytes() if (run_folder / topic).exists() else None


def main(chosen):
    kept = ROOT / "build" / ("bench-small" if chosen.small else "bench")
    kept.mkdir(parents=True, exist_ok=True)
    os.environ[SCALE_VARIABLE] = str(SMALL if chosen.small else 1)
    if not (chosen.topics or chosen.resume):
        for topic in TOPICS:
            (kept / topic).unlink(missing_ok=True)
    results, failed = {}, []
    with tempfile.TemporaryDirectory(prefix="surefoot-bench-", ignore_cleanup_errors=True) as folder:
        for topic in chosen.topics or TOPICS:
            began, is_kept = time.monotonic(), chosen.resume and (kept / topic).exists()
            pickled = (kept / topic).read_bytes() if is_kept else measure_apart(topic, Path(folder))
            print(f"\n## {topic}: {'' if pickled else 'FAILED after '}{time.monotonic() - began:.0f} s", flush=True)
            if not pickled:
                failed.append(topic)
                continue
            results[topic] = pickle.loads(pickled)
            print(report.in_full(results[topic]), flush=True)
            if not chosen.topics:
                (kept / topic).write_bytes(pickled)
    if not chosen.topics:
        missed = [each for found in results.values() for each in found if isinstance(each, Target) and not each.is_met]
        print(f"\n## Missed targets: {len(missed)}\n{report.in_full(missed)}")
        page = (kept if chosen.small else ROOT / "docs") / "benchmarks.md"
        page.write_text(report.page(results, failed, is_resumed=chosen.resume))
        print(f"\nWrote {page.relative_to(ROOT)}.")
    if failed:
        again = "" if chosen.topics else " `make bench ARGS=--resume` measures only those, and completes the page."
        sys.exit(f"Failed: {', '.join(failed)}.{again}")


if __name__ == "__main__":
    if (chosen := options()).inside:
        measure_here(*chosen.topics, chosen.inside)
    else:
        main(chosen)
