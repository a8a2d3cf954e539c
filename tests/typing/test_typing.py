import subprocess
import sys
from pathlib import Path


def test_type_checkers_see_through_the_decorators(tmp_path):
    usage = Path(__file__).with_name("usage.py")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(usage)]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
