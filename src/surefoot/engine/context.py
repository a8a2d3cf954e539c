"""Where the calling code is: in a workflow, in the body of a step or effect, or outside any run."""

import os
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING

from surefoot.core.events import Site

if TYPE_CHECKING:
    from surefoot.api.inside import Current
    from surefoot.engine.owner.attempt import Attempt
    from surefoot.engine.owner.calls import Calls
    from surefoot.engine.owner.execution import Execution


class Scope:
    __slots__ = ("attempt", "calls", "current", "execution", "number", "site", "tenant", "thread")

    def __init__(
        self, tenant: str, site: Site | None = None, execution: "Execution | None" = None, number: int = 1
    ) -> None:
        self.tenant = tenant
        self.site = site
        self.execution = execution
        self.number = number  # of the attempt
        self.attempt: Attempt | None = None
        self.calls: Calls | None = None  # set in workflow code only
        self.current: Current | None = None
        self.thread = 0


SCOPE: ContextVar[Scope | None] = ContextVar("surefoot.scope", default=None)


def workflow_calls() -> "Calls | None":
    """The recorder of the calling workflow. A thread of the user's has none, even if it copied the context."""
    scope = SCOPE.get()
    return scope.calls if scope is not None and scope.thread == threading.get_ident() else None


def note_store_fault(error: BaseException) -> None:
    """The program's code is about to get a store's fault. Whatever it makes of that must not become an outcome."""
    scope = SCOPE.get()
    if scope is None or scope.execution is None or (scope.attempt is not None and scope.attempt.is_over):
        return
    if scope.attempt is not None:
        scope.attempt.is_void = True
    scope.execution.fail(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: SCOPE.set(None))
