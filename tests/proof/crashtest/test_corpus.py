"""Small programs, right and wrong, as other people write them. Each must get exactly its verdict."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from surefoot.proof.crashtest import syscalls
from surefoot.testing import crashtest
from tests.support.tools import find_program

CORPUS = Path(__file__).with_name("corpus")
PYTHON = f"{shlex.quote(sys.executable)} -S -c"
QUICK = ["kill", "lost-reply", "error-after-apply", "twice", "two-copies"]  # a slow reply is waited for
ROWS = """
import os, sqlite3
print(*sqlite3.connect(os.environ["SUREFOOT_TRIAL_DIR"] + "/shop.db").execute("select * from credits"))
"""
SERVICE = {"drive": "curl -sf -X POST http://127.0.0.1:$PORT/order-7", "timeout": 10, "points": ["provider"]}

RIGHT = {
    "stable_key.py": {"faults": None},
    "saved_key.py": {},
    "intent_first.py": {},
    "surefoot.py": {"faults": ["kill", "lost-reply", "twice"], "points": ["effect", "provider"]},
    "one_transaction.py": {"routes": None, "observe": f"{PYTHON} {shlex.quote(ROWS)}"},
    "service_inline.py": SERVICE,
    "token_first.cjs": {},
    "changing_wording.cjs": {"faults": ["kill"]},
    "fixed_path.cjs": {"faults": ["kill"], "points": ["provider"]},
    "key_for_each_provider.cjs": {"faults": ["kill", "lost-reply"]},
    "concurrent.cjs": {"faults": ["kill", "twice"]},
    "service_outbox.cjs": SERVICE | {"faults": ["kill", "twice"]},
}
# The options, and every trial that fails.
WRONG = {
    "send_then_record.py": (
        {"routes": None, "faults": None, "observe": "cat $SUREFOOT_TRIAL_DIR/ledger"},
        {"after write ledger #1": "duplicated"},
    ),
    "record_then_send.py": ({}, {"before apply #1": "lost"}),
    "retry_without_key.py": ({}, {"lost-reply #1": "duplicated"}),
    "retry_on_timeout.py": ({"faults": None}, {"slow-reply #1": "duplicated"}),
    "key_from_the_clock.py": ({"faults": ["kill"]}, {"after apply #1": "duplicated"}),
    "two_step_record.py": ({}, {"after unlink intent #1": "duplicated"}),
    "service_acknowledges_early.py": (SERVICE | {"at": "before apply #1"}, {"before apply #1": "lost"}),
    "key_is_ignored.cjs": ({"faults": ["kill"]}, {"after apply #2": "duplicated"}),
    "key_from_delivery.cjs": ({}, {"clean run": "duplicated"}),
    "retry_on_gateway_error.cjs": ({}, {"error-after-apply 502 #1": "duplicated"}),
    "forgets_when_done.cjs": ({"faults": ["kill", "twice"], "points": ["provider"]}, {"twice": "duplicated"}),
    "check_then_claim.cjs": ({"faults": ["kill", "two-copies"]}, {"two-copies #1": "duplicated"}),
    "key_from_a_counter.cjs": ({"faults": ["kill"]}, {"before apply #2": "lost"}),
    "service_remembers_in_memory.cjs": (
        SERVICE | {"faults": ["kill", "twice", "two-copies"]},
        {"after apply #1": "duplicated", "twice": "duplicated", "two-copies #1": "duplicated"},
    ),
}

pytestmark = pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())


@pytest.fixture
def sweep(tmp_path):
    def sweep(name, options):
        shutil.copytree(CORPUS, tmp_path / "shop")
        options = {"routes": "routes.toml", "faults": QUICK, "parked_exit": 75} | options
        command = [sys.executable if name.endswith(".py") else find_program("node"), name]
        return crashtest(command, cwd=tmp_path / "shop", check=False, **options)

    return sweep


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_program_passes(sweep, name):
    report = sweep(f"right_{name}", RIGHT[name])
    assert report.passed and "not reached" not in report.counts, str(report)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_program_fails_where_it_is_wrong(sweep, name):
    options, expected = WRONG[name]
    report = sweep(f"wrong_{name}", options)
    assert {trial.point: trial.verdict for trial in report.failures} == expected, str(report)


def test_every_program_is_swept():
    listed = [*(f"right_{name}" for name in RIGHT), *(f"wrong_{name}" for name in WRONG)]
    assert sorted(path.name for path in CORPUS.glob("*_*.*")) == sorted(listed)
