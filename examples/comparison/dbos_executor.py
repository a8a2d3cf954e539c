"""Starts DBOS, which recovers its executor's interrupted workflows."""

import contextlib
import fcntl
import itertools
import os

from dbos import DBOS

FOLDER = os.environ["SUREFOOT_TRIAL_DIR"]


def free_executor_id() -> str:
    """DBOS wants an id that no live process has, and that a restart takes over. A deployment would assign it."""
    for number in itertools.count():
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(os.open(f"{FOLDER}/executor-{number}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return f"executor-{number}"


def launch() -> None:
    url = f"sqlite:///{FOLDER}/dbos.db"
    DBOS(config={"name": "support", "system_database_url": url, "executor_id": free_executor_id()})
    DBOS.launch()
