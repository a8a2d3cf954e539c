"""Finds a function of the user's from `module:name`."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.core.errors import Invalid


def load_function(target: str, what: str, folder: str) -> Callable[..., Any]:
    """It is looked for beside the fixture, then in the current folder, then among installed packages."""
    sys.path[:0] = [path for path in (str(Path(folder).resolve()), str(Path.cwd())) if path not in sys.path]
    module, colon, name = target.partition(":")
    try:
        found = pkgutil.resolve_name(module.removesuffix(".py") + colon + name)
    except (Exception, SystemExit) as error:
        fault = f"{type(error).__name__}: {error}"
        raise Invalid(f"{what} is {target!r}, and importing it failed with {fault}. Write module:name.") from None
    if not callable(found):
        raise Invalid(f"{what} is {target!r}, which is not a function or a class. Write module:name.")
    return found  # type: ignore[no-any-return]
