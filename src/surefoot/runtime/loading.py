"""Finds the user's app from `module:name` or `file.py:name`."""

import importlib
import sys
from pathlib import Path

from surefoot.core.errors import Invalid
from surefoot.runtime.app import App


def load_app(target: str) -> App:
    source, colon, attribute = target.rpartition(":")
    if not colon or not attribute.isidentifier():
        source, attribute = target, "app"
    folder, module_name = Path.cwd(), source
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise Invalid(f"There is no file {source}. Name your app as module:app or file.py:app.")
        folder, module_name = path.parent, path.stem
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise Invalid(f"Importing {source} failed with {type(error).__name__}: {error}. Name module:app.") from error
    if source.endswith(".py") and Path(module.__file__ or "").resolve() != Path(source).resolve():
        raise Invalid(f"{source} has the same name as the module {module_name!r}, which is loaded already. Rename it.")
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f"Try {source}:{apps[0]}." if apps else "It defines none."
        raise Invalid(f"{source} has no surefoot.App named {attribute!r}. {hint}")
    return app
