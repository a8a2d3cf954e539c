"""The stores that a fixture can be checked against. All face it through `Subject`."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from surefoot.core.errors import Invalid
from surefoot.core.streams import Event
from surefoot.proof.check.importing import load_function


class Subject(Protocol):
    """Made by `factory(folder, fold)`, and again on the same folder after each boundary.

    A factory that takes `vfs=` and opens its files through apsw with it also faces simulated power loss.
    An `unsupported` mapping may say why a probe or a scenario does not apply; docs/check.md lists its keys.
    """

    def append(self, tenant: str, stream: str, event: Event) -> bool:
        """Store it as `event.revision`. Return False for a duplicate that was ignored, and raise to reject it."""

    def events(self, tenant: str, stream: str) -> Sequence[Event]: ...

    def state(self, tenant: str, stream: str, at: int | None) -> Any:
        """The latest state, or the one just after revision `at`. Raise `LookupError` if there is none."""

    def close(self) -> None: ...


Factory = Callable[..., Subject]

_BUILT_IN = {"surefoot": "own", "langgraph": "langgraph", "adk": "adk"}
_PACKAGES = {"langgraph": "langgraph langgraph-checkpoint-sqlite", "adk": "google-adk"}


def find(name: str, folder: str) -> Factory:
    kind, _, target = name.partition(":")
    if kind not in _BUILT_IN or (kind == "surefoot" and target):
        if not target:
            raise Invalid(f"There is no subject {name!r}. Use {', '.join(_BUILT_IN)}, or module:factory for your own.")
        return load_function(name, "--subject", folder)
    try:
        module = importlib.import_module(f"{__name__}.{_BUILT_IN[kind]}")
        if kind == "surefoot":
            return module.Surefoot  # type: ignore[no-any-return]
        make = load_function(target, "--subject", folder) if target else module.default_maker()
    except ImportError as error:
        raise Invalid(f"The subject {kind} needs {error.name}. Run: pip install {_PACKAGES[kind]}") from None
    return functools.partial(module.Adapter, make)
