"""Finds the user's app from `module:name` or `file.py:name`."""

import importlib
import sys
import traceback
from pathlib import Path

from surefoot.api.app import App
from surefoot.core.errors import Invalid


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
        raise Invalid(f"Importing {source} failed with {_describe(error)}") from error
    if source.endswith(".py") and Path(module.__file__ or "").resolve() != Path(source).resolve():
        raise Invalid(f"{source} has the same name as the module {module_name!r}, which is loaded already. Rename it.")
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f"Try {source}:{apps[0]}." if apps else "It defines none."
        raise Invalid(f"{source} has no surefoot.App named {attribute!r}. {hint}")
    return app


def _describe(error: BaseException) -> str:
    """No traceback is printed, so the message says where in the user's code it happened."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    own = [frame for frame in frames if frame.name == "<module>"][-1:]
    place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in own)
    if isinstance(error, SystemExit):
        remedy = 'Put what it does as a script under `if __name__ == "__main__":`.'
    elif own or isinstance(error, SyntaxError):
        remedy = "Mend that, and try again."
    else:
        remedy = "Name your app as module:app or file.py:app."
    return f"{type(error).__name__}: {str(error).rstrip('.')}{place}. {remedy}"
