"""Measuring in a process of its own, so that nothing else's imports, heap or threads are counted."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function, *arguments):
    with process() as child:
        return child.submit(function, *arguments).result()


def peak_megabytes():
    """The most memory that this process has held."""
    if sys.platform == "linux":  # getrusage would also count what the parent held when it forked
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
