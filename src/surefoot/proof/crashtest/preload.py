"""Spares each run of a Python script its opening imports, which are most of a short trial's time.

Only the standard library and Surefoot are imported ahead: another package may read the environment, make an id or
start a thread as it is imported, and would then not behave as in a new process.
"""

import ast
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_KNOWN = (sys.stdlib_module_names | {"surefoot"}) - {"__main__", "antigravity", "this", "site"}
_LOADED_BY_A_STORE = "surefoot.store.sqlite"


def opening_imports(command: Sequence[str], cwd: str | None) -> list[str]:
    """The modules that `python script.py` imports before it does anything else."""
    if not (command[1:] and re.fullmatch(r"python(3[\d.]*)?", os.path.basename(command[0]))):
        return []
    try:
        statements = ast.parse(Path(cwd or ".", command[1]).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    modules: list[str] = []
    for statement in statements:
        match statement:
            case ast.Expr(ast.Constant()):
                continue
            case ast.Import(names):
                named = [alias.name for alias in names]
            case ast.ImportFrom(str(module), _, 0):
                named = [module]
            case _:
                break
        if any(name.partition(".")[0] not in _KNOWN or name.startswith("surefoot.integrations") for name in named):
            break
        modules += named
    return modules + [_LOADED_BY_A_STORE] * ("surefoot" in modules)
