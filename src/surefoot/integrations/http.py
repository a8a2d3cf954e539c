"""`guard` makes an httpx2 or httpx client send an effect's key, and say whether a failed write was applied.

`transient` says which errors of HTTP clients are worth another try.
"""

import contextlib
import importlib
import inspect
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import surefoot
from surefoot.integrations import _where
from surefoot.integrations._extras import require
from surefoot.integrations._http_errors import REFUSALS, transient

__all__ = ["REFUSALS", "guard", "transient"]

Client = TypeVar("Client")

_LIBRARIES = ("httpx2", "httpx")
_READS = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")
_NOT_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "InvalidURL")
_EXCERPT = 300


def guard(
    client: Client,
    *,
    header: str | None = "Idempotency-Key",
    quoted: bool = False,
    not_applied: Collection[int] = REFUSALS,
) -> Client:
    """Guard a `Client` or an `AsyncClient` in place, and return it. Only writes in an effect's body are changed.

    A write carries the effect's key in `header`, in double quotes if `quoted`; with None, no key is sent. If it never
    left, or was answered with a status in `not_applied`, it raises `NotApplied`. Any other failure, and any
    other answer but a 2xx or a 303, raises the library's own exception, which makes the effect unknown.
    """
    target: Any = client
    if header is not None and not (isinstance(header, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", header, re.ASCII)):
        raise surefoot.Invalid(f"header must be the name of an HTTP header, or None, but it is {header!r}.")
    if not (isinstance(not_applied, Collection) and all(status in range(400, 600) for status in not_applied)):
        raise surefoot.Invalid(f"not_applied must list statuses from 400 to 599, but it is {not_applied!r}.")
    rules = _Rules(_library_of(client), header, quoted, frozenset(not_applied))
    inner = getattr(target.send, "_unguarded", target.send)  # guarding again replaces the options

    def send(request: Any, **options: Any) -> Any:
        if (write := _begin(request, rules)) is None:
            return inner(request, **options)
        with write.traced(write.trace):
            response = inner(request, **options)
        if write.failure_in(response) is not None:
            response.close()
        return write.checked(response)

    async def send_async(request: Any, **options: Any) -> Any:
        if (write := _begin(request, rules)) is None:
            return await inner(request, **options)
        with write.traced(write.trace_async):
            response = await inner(request, **options)
        if write.failure_in(response) is not None:
            await response.aclose()
        return write.checked(response)

    target.send = send_async if isinstance(client, rules.library.AsyncClient) else send
    target.send._unguarded = inner
    return client


@dataclass(frozen=True)
class _Rules:
    library: Any  # the two have the same names for unrelated classes
    header: str | None
    quoted: bool
    not_applied: frozenset[int]


def _library_of(client: object) -> Any:
    for kind in type(client).__mro__:
        name = kind.__module__.partition(".")[0]
        if name in _LIBRARIES and kind.__name__ in ("Client", "AsyncClient"):
            require(name)
            return importlib.import_module(name)
    raise surefoot.Invalid(f"guard() takes a Client or an AsyncClient of httpx2 or httpx, but got {client!r}.")


@dataclass
class _Attempt:
    """What one attempt of an effect has sent, through any guarded client."""

    request: object  # identifies its one write
    unrefuted: int = 0  # sends of it that may have acted, those in flight included


_attempts: WeakKeyDictionary[object, _Attempt] = WeakKeyDictionary()
_lock = threading.Lock()


def _begin(request: Any, rules: _Rules) -> "_Write | None":
    current = _where.current()
    if current is None or not current.in_effect or request.method in _READS:
        return None
    if current in _where.transactions:
        raise surefoot.Invalid(
            f"{_label(request)} was not sent: a rollback cannot take it back, and a transaction is run again after "
            "any doubt. Send it from an effect of its own."
        )
    try:
        identity: object = (request.method, request.url, request.content)
    except rules.library.RequestNotRead:  # a stream, which cannot be compared with another
        identity = request.stream
    with _lock:
        attempt = _attempts.setdefault(current, _Attempt(identity))
        if attempt.request != identity:
            # Under the same key a provider would drop it, and a numbered key would shift whenever a write is skipped.
            raise surefoot.Invalid(
                f"{_label(request)} was not sent: this effect has already made another write, and an effect has one "
                "key. Give each write an effect of its own, and fetch tokens with a client that is not guarded."
            )
        attempt.unrefuted += 1
    write = _Write(request, rules, attempt)
    write.add_key(current.key)
    return write


class _Write:
    """One call of `send`."""

    def __init__(self, request: Any, rules: _Rules, attempt: _Attempt) -> None:
        self._request = request
        self._rules = rules
        self._attempt = attempt
        self._own_trace = request.extensions.get("trace")
        self._departures = 0  # redirects, authentication and retrying transports can each make more than one

    def add_key(self, key: str) -> None:
        header = self._rules.header
        if header is None:
            return
        if self._request.headers.get(header, key).strip('"') != key:
            error = surefoot.Invalid(
                f"it has an {header} of its own, which may differ after a crash. Leave it out or pass "
                "surefoot.current().key; to keep a stable key of your own, use guard(client, header=None)."
            )
            self._refute(f"was not sent: {error}", None)
            raise error
        self._request.headers[header] = f'"{key}"' if self._rules.quoted else key

    def trace(self, event: str, info: Any) -> Any:
        self._departures += event.endswith("send_request_headers.started")
        return self._own_trace and self._own_trace(event, info)

    async def trace_async(self, event: str, info: Any) -> None:
        if inspect.isawaitable(traced := self.trace(event, info)):
            await traced

    @contextlib.contextmanager
    def traced(self, trace: Any) -> Iterator[None]:
        request, extensions = self._request, self._request.extensions
        request.extensions = {**extensions, "trace": trace}
        try:
            yield
        except tuple(getattr(self._rules.library, name) for name in _NOT_SENT) as error:
            # A transport that does not trace still gives a redirect away, by failing on another request.
            if not self._departures and getattr(error, "_request", None) is request:
                self._refute(f"was not sent: {type(error).__name__}: {error}", error)
            raise
        finally:
            request.extensions = extensions

    def failure_in(self, response: Any) -> Any:
        """The response that leaves the write unproven. None if the write itself was answered with a 2xx or a 303.

        A 303 points to the write's result. The other redirects say that the address has moved, as to a login page, and
        a client follows some with a GET, whose success says nothing. So what counts is the last answer to the write.
        """
        answers = [hop for hop in (*response.history, response) if hop.request.method == self._request.method]
        if response.is_error or not answers:  # an authentication flow can drop the write from the history
            return response
        return None if answers[-1].is_success or answers[-1].status_code == 303 else answers[-1]

    def checked(self, response: Any) -> Any:
        """An unproven write must raise, or the effect would be recorded as applied."""
        if (failure := self.failure_in(response)) is None:
            return response
        answer = self._described(failure)
        error = self._rules.library.HTTPStatusError(
            f"{_label(self._request)} {answer}", request=failure.request, response=failure
        )
        if response.status_code in self._rules.not_applied and self._departures <= 1 and not response.history:
            self._refute(answer, error)
        raise error

    def _described(self, failure: Any) -> str:
        """A redirect's target and body are left out, since its URL may hold a token."""
        if failure.is_success:
            return f"led only to a {failure.request.method}, which does not say whether the write was made."
        answer = f"was answered with {failure.status_code}"
        if failure.is_redirect:
            return (
                f"{answer}, a redirect, which does not say whether the write was made. Check the address and the "
                "login. If this server reports success that way, catch this error and check its response's Location."
            )
        with contextlib.suppress(self._rules.library.ResponseNotRead):
            answer += f": {failure.text[:_EXCERPT]}" if failure.content else ""
        return answer

    def _refute(self, what: str, cause: Exception | None) -> None:
        """This send did nothing. Raises `NotApplied` if that goes for the whole attempt."""
        with _lock:
            self._attempt.unrefuted -= 1
            if not self._attempt.unrefuted:
                raise surefoot.NotApplied(f"{_label(self._request)} {what}") from cause


def _label(request: Any) -> str:
    """Messages are stored, so the password, path and query, where webhooks keep their secrets, are left out."""
    return f"The {request.method} to {request.url.netloc.decode() or 'a URL without a host'}"
