"""Turns the driver's errors into `StoreError`s that name the cause and the remedy, and say whether to try again."""

import re

import psycopg

from surefoot.core.errors import StoreDamaged, StoreError, Unreachable
from surefoot.core.limits import shorten
from surefoot.store.postgres_wire import Unanswered, Unreplicated

DEADLOCK = "40P01"
_STANDBY = ("25006", "0A000")  # the second is what a standby says to a write where the default is serializable
_BROKEN = ("XX", "23", "3F", "42P01", "42703", "42883")  # corruption, a violated index, or a missing part of the schema

_BUSY = "is held up by another transaction. If that lasts, look for it in pg_stat_activity"
_DAMAGED = "is damaged. Run `surefoot verify`, and restore a backup or an export"
_FORBIDDEN = (
    "needs a privilege that the role lacks. Grant it the schema's use, or connect once as a role that may create or "
    "migrate the store"
)
_UNANSWERED = "did not answer. Check the server, and that any synchronous standby is connected (pg_stat_replication)"
_UNREPLICATED = "has a commit that no synchronous standby has confirmed. Check pg_stat_replication"
_UNREACHABLE = "cannot be reached. Check that the server is running, and the URL's host and port"

# By the start of the SQLSTATE; the first match decides.
_STATES: list[tuple[tuple[str, ...], bool, str]] = [
    (("40", "55P03", "57014", "25P04"), True, _BUSY),
    (("53100",), True, "cannot grow: the server's disk is full. Free some space"),
    (("53",), True, "is short of memory or connections. Raise the server's limits"),
    (_STANDBY, True, "is read-only. Give the address of the primary server"),
    (("08", "25P03", "57", "58"), True, _UNREACHABLE),
    (("42501",), False, _FORBIDDEN),
    (("54", "22"), False, "cannot hold a value that it was given. Shorten or correct the value"),
]

# Names of hosts, roles, databases and files, which may hold any of the words below.
_QUOTED = re.compile(r'".*?"' r"|(?<!\w)'.*?'")

# libpq gives no SQLSTATE for a refused connection, only words.
# The flag says whether waiting can help a first connection.
_REFUSALS: list[tuple[tuple[str, ...], bool, str]] = [
    (("password", "authentication", "pg_hba"), False, "refused the login. Check the URL's user and password"),
    (("permission denied for",), False, "needs a privilege that the role lacks. Grant it CONNECT on the database"),
    (("certificate", "not support SSL"), False, "cannot be reached over TLS. Check the URL's ssl options and files"),
    (("does not exist", "no such database"), False, "is not on that server. Create its database and its role"),
    (("too many", "slots are reserved"), True, "has no free connection. Raise max_connections, or use PgBouncer"),
    (("the database system is",), True, "is starting or stopping. Wait for the server"),
]

# What a server that is down or failing over looks like, directly or through PgBouncer. So does a wrong port.
_SILENCE = re.compile(
    r"Connection refused|Connection reset|closed the connection|timeout expired|server down|timed out"
    r"|No route to host|is unreachable|No such file or directory|Temporary failure in name resolution"
    r"|is read-only|hot standby|login has been failing"
)


def is_standby(error: psycopg.Error) -> bool:
    return error.sqlstate in _STANDBY


def from_statement(label: str, error: psycopg.Error) -> StoreError:
    if isinstance(error, Unanswered | Unreplicated):
        return _fault(label, _UNANSWERED if isinstance(error, Unanswered) else _UNREPLICATED, error, True)
    if error.sqlstate is None:
        is_lost = isinstance(error, psycopg.OperationalError)
        return _fault(label, _UNREACHABLE if is_lost else "refused a request. Check its values", error, is_lost)
    for states, transient, advice in _STATES:
        if error.sqlstate.startswith(states):
            return _fault(label, advice, error, transient)
    if error.sqlstate.startswith(_BROKEN):
        return _fault(label, _DAMAGED, error, False, StoreDamaged)
    return _fault(label, f"refused a request, with SQLSTATE {error.sqlstate}. See the server's log", error, False)


def from_connecting(label: str, error: Exception, *, is_first: bool) -> StoreError:
    """An address that never worked is probably wrong. One that has worked is having an outage."""
    said = _QUOTED.sub("", str(error))
    for words, passes, advice in _REFUSALS:
        if any(word in said for word in words):
            return _fault(label, advice, error, passes or not is_first)
    may_be_down = is_first and isinstance(error, psycopg.OperationalError) and _SILENCE.search(said)
    return _fault(label, _UNREACHABLE, error, not is_first, Unreachable if may_be_down else StoreError)


def _fault(
    label: str, advice: str, error: Exception, transient: bool, kind: type[StoreError] = StoreError
) -> StoreError:
    cause = shorten(" ".join(str(error).partition("\n")[0].split()), 300)
    return kind(f"The store {label} {advice}, then try again. ({cause})", transient=transient)
