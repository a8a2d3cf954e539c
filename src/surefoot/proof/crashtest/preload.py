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
_LOADED_ON_USE = {"surefoot": "surefoot.store.sqlite", "urllib.request": "encodings.idna"}


def opening_imports(command: Sequence[str], cwd: str | None) -> list[str]:
    """The modules that `python script.py` imports before it does anything else."""
    modules = _opening(_script(command, cwd))[0]
    return modules + [later for name, later in _LOADED_ON_USE.items() if name in modules]


def has_only_opening_imports(command: Sequence[str], cwd: str | None) -> bool:
    rest = _opening(_script(command, cwd))[1]
    return not any(isinstance(node, ast.Import | ast.ImportFrom) for each in rest for node in ast.walk(each))


def _script(command: Sequence[str], cwd: str | None) -> list[ast.stmt]:
    if not (command[1:] and re.fullmatch(r"python(3[\d.]*)?", os.path.basename(command[0]))):
        return []
    try:
        return ast.parse(Path(cwd or ".", command[1]).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def _opening(statements: list[ast.stmt]) -> tuple[list[str], list[ast.stmt]]:
    """The modules that can be imported ahead, and the statements that follow."""
    modules: list[str] = []
    for index, statement in enumerate(statements):
        match statement:
            case ast.Expr(ast.Constant()):
                continue
            case ast.Import(names):
                named = [alias.name for alias in names]
            case ast.ImportFrom(str(module), _, 0):
                named = [module]
            case _:
                return modules, statements[index:]
        if any(name.partition(".")[0] not in _KNOWN or name.startswith("surefoot.integrations") for name in named):
            return modules, statements[index:]
        modules += named
    return modules, []
