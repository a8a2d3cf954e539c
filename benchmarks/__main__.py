"""Measures every topic, prints each as it ends, and writes docs/benchmarks.md."""

import argparse
import contextlib
import importlib
import os
import pickle
import shutil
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
    "desk",
    "release",
    "sizes",
]
PREPARED = ["conversation", "limits", "sizes"]
ROOT = Path(__file__).parent.parent
TOPIC_SECONDS = 600
SMALL = 0.02


def options():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"only print these, of: {', '.join(TOPICS)}")
    parser.add_argument("--resume", action="store_true", help="measure only what the last whole run did not finish")
    parser.add_argument("--small", action="store_true", help="only see that it runs; the page goes to build/")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.topics) - set(TOPICS):
        parser.error(f"There is no topic {min(unknown)!r}. Choose from: {', '.join(TOPICS)}.")
    return chosen


def measure_here(topic, shared):
    """A topic's own folder is inside the one that topics share."""
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        results = list(importlib.import_module(f"benchmarks.{topic}").measure(Path(folder)))
    (shared / topic).write_bytes(pickle.dumps(results))


@contextlib.contextmanager
def started(topic, shared, *options):
    """Nothing that a topic started is left to slow the next."""
    command = [sys.executable, "-m", "benchmarks", topic, "--inside", shared, *options]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, process_group=0) as child:
        try:
            yield child
        except subprocess.TimeoutExpired:
            print(f"Gave up waiting after {TOPIC_SECONDS} s.", file=sys.stderr)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def measure(topics, shared):
    """Yields each topic that succeeds, with its pickled results. A store that fails to build is tried again later."""
    began = time.monotonic()

    def announce(what):
        print(f"\n## {what} ({time.monotonic() - began:.0f} s so far)", flush=True)

    with contextlib.ExitStack() as stack:
        builders = [stack.enter_context(started(each, shared, "--prepare")) for each in PREPARED if each in topics]
        if builders:
            announce("Building the large stores")
        for child in builders:
            child.wait(TOPIC_SECONDS)
    for topic in topics:
        announce(topic)
        with started(topic, shared) as child:
            child.wait(TOPIC_SECONDS)
        if (shared / topic).exists():
            print(report.in_full(pickle.loads(pickled := (shared / topic).read_bytes())), flush=True)
            yield topic, pickled
        else:
            print(f"{topic} FAILED.", flush=True)
    announce("Done")


def write_page(kept, page, *, is_resumed):
    results = {topic: pickle.loads((kept / topic).read_bytes()) for topic in TOPICS if (kept / topic).exists()}
    missed = [each for found in results.values() for each in found if isinstance(each, Target) and not each.is_met]
    print(f"\n## Missed targets: {len(missed)}\n{report.in_full(missed)}")
    if results:
        page.write_text(report.page(results, [each for each in TOPICS if each not in results], is_resumed=is_resumed))
        print(f"\nWrote {page.relative_to(ROOT)}.")


def main(chosen):
    os.environ[SCALE_VARIABLE] = str(SMALL if chosen.small else 1)
    kept = ROOT / "build" / ("bench-small" if chosen.small else "bench")
    if not (chosen.topics or chosen.resume):
        shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir(parents=True, exist_ok=True)
    left = list(chosen.topics or (topic for topic in TOPICS if not (kept / topic).exists()))
    with (
        tempfile.TemporaryDirectory(prefix="surefoot-bench-", ignore_cleanup_errors=True) as shared,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for topic, pickled in measure(left.copy(), Path(shared)):
            left.remove(topic)
            if not chosen.topics:
                (kept / topic).write_bytes(pickled)
    if not chosen.topics:
        write_page(kept, (kept if chosen.small else ROOT / "docs") / "benchmarks.md", is_resumed=chosen.resume)
    if left:
        again = "" if chosen.topics else " `make bench ARGS=--resume` measures only those, and completes the page."
        sys.exit(f"Not measured: {', '.join(left)}.{again}")


if __name__ == "__main__":
    if (chosen := options()).prepare:
        importlib.import_module(f"benchmarks.{chosen.topics[0]}").prepare(chosen.inside)
    elif chosen.inside:
        measure_here(*chosen.topics, chosen.inside)
    else:
        main(chosen)
