"""The release of store format 1, taken from this repository's history, for tests of upgrading from it."""

import subprocess
from pathlib import Path

from tests.support.tools import Missing, find_program

COMMIT = "d189f57249ba7c37c6791248b1dd005e00dae787"
ROOT = Path(__file__).parents[2]


def install(folder):
    """Unpack the release, and return the environment in which Python imports it in place of today's code."""
    archive = subprocess.run([find_program("git"), "archive", f"{COMMIT}:src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Missing(f"The release {COMMIT[:7]} is not in this checkout's history. Run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
