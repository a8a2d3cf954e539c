"""Exceptions as data. A stored name is only ever compared with types that the program already holds."""

import builtins
import traceback
from collections.abc import Sequence
from typing import Any

import msgspec

from surefoot.core import codec, errors, exception_state, hints, previews
from surefoot.core.limits import storable_text
from surefoot.core.values import Values

ExceptionTypes = Sequence[type[BaseException]]

_NO_CODECS = Values()
_MAX_MEMBERS = 100
_OURS = {
    f"{kind.__module__}.{name}": kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.Error)
}
_BUILT_IN = {
    f"builtins.{name}": kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception)
}


class Failure(msgspec.Struct, omit_defaults=True, frozen=True):
    types: list[str]  # the exception's class, then its bases
    message: str
    traceback: str = ""
    state: msgspec.Raw = codec.ABSENT  # its arguments and attributes, where they are data
    members: list["Failure"] = []

    @property
    def type_name(self) -> str:
        return self.types[0].rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


class RecordedTraceback(Exception):
    """Shows where a revived exception was first raised."""


def capture(error: BaseException, listed: ExceptionTypes = (), values: Values = _NO_CODECS) -> Failure:
    """A listed exception keeps more: see `exception_state`."""
    members = error.exceptions[:_MAX_MEMBERS] if isinstance(error, BaseExceptionGroup) else ()
    is_listed = isinstance(error, tuple(listed))
    message, trace = _texts(error)
    has_state = not members or (is_listed and type(error).__module__ != "builtins")
    return Failure(
        types=[_name(kind) for kind in type(error).__mro__[:-2] or [type(error)]],
        message=storable_text(message, 4000),
        traceback=storable_text(trace[-16_000:], 16_000),
        state=exception_state.capture(error, values, is_listed=is_listed) if has_state else codec.ABSENT,
        members=[capture(member, listed, values) for member in members],
    )


def _texts(error: BaseException) -> tuple[str, str]:
    """Its message and its traceback."""
    if not previews.is_small(error.args):
        return previews.text(error.args, 4000), "".join(traceback.format_tb(error.__traceback__))
    try:
        message = error.message if isinstance(error, BaseExceptionGroup) else str(error)
    except Exception:
        message = "(its message cannot be printed)"
    return message, "".join(traceback.format_exception(error)) if error.__traceback__ else ""


def revive(failure: Failure, listed: ExceptionTypes = (), values: Values = _NO_CODECS) -> Exception:
    """Built-in types, ours and the listed ones keep their type. Any other becomes `StepFailed`."""
    error = _rebuild(failure, listed, values) or errors.StepFailed(
        str(failure), type_name=failure.type_name, message=failure.message, traceback=failure.traceback
    )
    if failure.traceback:
        object.__setattr__(error, "__cause__", RecordedTraceback("\n" + failure.traceback))  # it may be frozen
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _rebuild(failure: Failure, listed: ExceptionTypes, values: Values) -> Exception | None:
    kind = _BUILT_IN.get(failure.types[0]) or _nearest(failure.types, listed)
    if failure.members:
        members = [revive(member, listed, values) for member in failure.members]
        # A group that was stored without its state has always come back as a plain one.
        if not (kind and len(failure.state) and issubclass(kind, ExceptionGroup)):
            return ExceptionGroup(failure.message, members)
    if kind is None:
        return None
    try:
        state = exception_state.State(failure.state, kind, values)
        arguments = [failure.message] if state.arguments is None else state.arguments
        error: Any
        if failure.members:
            arguments = [failure.message, members]
            error = ExceptionGroup.__new__(kind, *arguments)  # type: ignore[type-var]
        else:  # the program's own constructors take what they like, so stored data is not passed to them
            error = kind(*arguments) if kind.__module__ == "builtins" else kind.__new__(kind, *arguments)
        if kind.__module__ != "builtins":
            object.__setattr__(error, "args", tuple(arguments))
        state.restore(error)
    except Exception:
        return None
    return error if isinstance(error, Exception) else None


def _nearest(names: list[str], listed: ExceptionTypes) -> type[BaseException] | None:
    family = [member for kind in listed for member in hints.family(kind)]
    # Of several classes with one name, as boto3 makes for its services, a listed one wins.
    by_name: dict[str, Any] = _OURS | {_name(kind): kind for kind in (*family, *listed)}
    # A script's classes live in `__main__` when it is run and in its own module when a worker imports it.
    by_bare_name = {kind.__name__: kind for kind in listed}
    for name in names:
        if kind := by_name.get(name) or by_bare_name.get(name.rpartition(".")[2]):
            return kind
    return None
