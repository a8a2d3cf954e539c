"""Exceptions as data. A stored name is only ever compared with types that the program already holds."""

import builtins
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from surefoot.core import codec, errors
from surefoot.core.limits import storable_text

ExceptionTypes = Sequence[type[BaseException]]

_MAX_STATE_BYTES = 64 * 1024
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


def capture(error: BaseException) -> Failure:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    trace = "".join(traceback.format_exception(error))[-16_000:] if error.__traceback__ else ""
    is_group = isinstance(error, BaseExceptionGroup)
    return Failure(
        types=[_name(kind) for kind in type(error).__mro__[:-2] or [type(error)]],
        message=storable_text(error.message if isinstance(error, BaseExceptionGroup) else message, 4000),
        traceback=storable_text(trace, 16_000),
        state=codec.ABSENT if is_group else _state(error),
        members=[capture(member) for member in getattr(error, "exceptions", ())[:_MAX_MEMBERS]] if is_group else [],
    )


def revive(failure: Failure, listed: ExceptionTypes = ()) -> Exception:
    """Built-in types, ours and the listed ones keep their type. Any other becomes `StepFailed`."""
    error = _rebuild(failure, listed) or errors.StepFailed(
        str(failure), type_name=failure.type_name, message=failure.message, traceback=failure.traceback
    )
    if failure.traceback:
        error.__cause__ = RecordedTraceback("\n" + failure.traceback)
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _state(error: BaseException) -> msgspec.Raw:
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:
        arguments = (error.errno, error.strerror, error.filename)
    attributes = {name: value for name, value in vars(error).items() if name[:2] != "__" and _encoded(value)}
    state = _encoded([arguments if _encoded(arguments) else None, attributes])
    return msgspec.Raw(state) if state else codec.ABSENT


def _encoded(value: object) -> bytes | None:
    try:
        return codec.encode(value, "an exception", _MAX_STATE_BYTES)
    except errors.Invalid:
        return None


def _rebuild(failure: Failure, listed: ExceptionTypes) -> Exception | None:
    if failure.members:
        return ExceptionGroup(failure.message, [revive(member, listed) for member in failure.members])
    kind = _BUILT_IN.get(failure.types[0]) or _nearest(failure.types, listed)
    if kind is None:
        return None
    arguments, attributes = codec.decode(failure.state) if len(failure.state) else (None, {})
    arguments = [failure.message] if arguments is None else arguments
    try:
        # The program's own constructors take what they like, so stored data is not passed to them.
        error: Any = kind(*arguments) if kind.__module__ == "builtins" else kind.__new__(kind, *arguments)
    except Exception:
        return None
    if kind.__module__ != "builtins":
        error.args = tuple(arguments)
    vars(error).update(attributes)
    return error if isinstance(error, Exception) else None


def _nearest(names: list[str], listed: ExceptionTypes) -> type[BaseException] | None:
    family = [member for kind in listed for member in _family(kind)]
    by_name = _OURS | {_name(kind): kind for kind in family}
    # A script's classes live in `__main__` when it is run and in its own module when a worker imports it.
    by_bare_name = {kind.__name__: kind for kind in listed}
    for name in names:
        if kind := by_name.get(name) or by_bare_name.get(name.rpartition(".")[2]):
            return kind
    return None


def _family(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
