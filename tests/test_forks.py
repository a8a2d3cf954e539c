"""What the tests that kill and restart a forked program rely on."""

import json
import os

import pytest

FACTS = 'print(json.dumps([hash("order"), os.getppid(), os.getcwd(), os.environ["TURN"], sys.argv, input()]))'


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_each_start_is_a_child_with_its_own_settings_and_another_hash_seed_than_the_last(programs):
    hashes = []
    for turn in "123":
        out, _ = programs.start(programs.write(FACTS), turn, TURN=turn).communicate(f"line {turn}\n")
        hashed, *facts = json.loads(out)
        assert facts == [os.getpid(), str(programs.folder), turn, ["agent.py", turn], f"line {turn}"]
        hashes.append(hashed)
    assert hashes[0] != hashes[1] != hashes[2] or os.environ.get("PYTHONHASHSEED", "random") != "random"
