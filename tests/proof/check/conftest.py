import json
import shutil
from pathlib import Path

import pytest

from surefoot.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`surefoot check`, in a folder with inventory.toml and stores.py."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["check", *arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("stores.py"), tmp_path)
    assert run("--init")[0] == 0
    return run


@pytest.fixture
def check(command):
    def run(*arguments):
        status, printed = command("inventory.toml", "--json", *arguments)
        sheet = json.loads(printed)
        assert status == (sheet["result"] == "failed")
        return sheet

    return run
