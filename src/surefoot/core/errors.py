"""Every error that Surefoot raises. A message names the ids, expected against found, and the remedy."""

from typing import Any


class Error(Exception):
    """The base of Surefoot's errors. Facts are keyword attributes, so that every subclass pickles."""

    def __init__(self, message: str = "", /, **facts: Any) -> None:
        super().__init__(message)
        self.__dict__.update(facts)


class Conflict(Error):
    """The request contradicts what is stored: a reused id, a stale revision, a run that has ended."""

    expected: Any = None
    found: Any = None


class OutcomeUnknown(Error):
    """An effect may or may not have happened. Its run is parked until that is settled."""

    run_id: str = ""
    call: int = 0
    key: str = ""


class Blocked(Error):
    """A history is damaged, or does not fit today's code."""

    revision: int | None = None


class Cancelled(Error):
    """The run was cancelled. That says nothing about work which it had already sent."""


class NotFound(Error):
    """No such run, stream or revision in this tenant."""

    pruned: bool = False  # the run existed, and finished


class NotApplied(Error):
    """Raise this from an effect or a lookup to say that the provider certainly did nothing."""


class StepFailed(Error):
    """Stands in for an exception whose type is not kept in the log."""

    type_name: str = ""
    message: str = ""
    traceback: str = ""


class NoRun(Error):
    """A call that needs a run was made outside one."""


class Invalid(Error, ValueError, TypeError):
    """A wrong argument, option or input file. Nothing was run or stored."""


class StoreError(Error):
    """The store cannot be used. Nothing that it acknowledged is lost."""

    transient: bool = False


class NoStore(StoreError):
    """Nothing has created the store yet."""


class StoreDamaged(StoreError):
    """The database's own structure is broken."""


class Unreachable(StoreError):
    """The store's server has never answered this process: it is down, or the address is wrong."""


class NewerRelease(StoreError):
    """A run holds an event that only a later Surefoot knows. That is not damage."""


def not_found(what: str, name: str, tenant: str, *listed_by: str) -> NotFound:
    """The same whether or not another tenant has the name, since tenants must not learn of each other's."""
    listing = " and ".join(f"`surefoot {command}`" for command in listed_by)
    return NotFound(
        f"There is no {what} {name!r} in tenant {tenant!r}. "
        f"If it exists, it is not in this tenant: check the tenant, or see {listing}."
    )


# Stored failures, pickles and tracebacks then hold the public name, which can never move.
for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "surefoot"
