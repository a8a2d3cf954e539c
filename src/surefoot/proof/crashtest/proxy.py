"""Stands between the program and its providers for one trial. It counts effects, plays the keys and spoils replies."""

import contextlib
import functools
import itertools
import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from surefoot.proof import provider
from surefoot.proof.crashtest import bodies
from surefoot.proof.crashtest.credentials import Credentials
from surefoot.proof.crashtest.injector import Injector
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.points import GATEWAY_ERROR
from surefoot.proof.crashtest.routes import MOCK, Route, base_of, mock_route
from surefoot.proof.loopback import WRITING_METHODS, Reply, Request, Server, forward, json_reply

APPLIED, REPLAYED, CONFLICT = "applied", "answered from its key", "refused: its key was used for another request"
UNMATCHED, DROPPED, READ = "matches no route", "dropped before it was applied", "no effect"
_ERROR = {"error": {"message": "surefoot crashtest: an error after the request was applied."}}
_SPOILED = {
    "kill": None,
    "lost-reply": None,
    "error-after-apply": json_reply(500, _ERROR),
    GATEWAY_ERROR: json_reply(502, _ERROR),
}
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 5.0


@dataclass
class Exchange:
    """A request, and what came of it. Of its headers, only the key is kept."""

    env: str
    method: str
    target: str
    body: str
    route: Route | None
    is_effect: bool
    key: str | None
    fields: bodies.Fields
    content: str  # the query and the body, whatever the order of their fields
    outcome: str = DROPPED
    fault: str | None = None

    @property
    def name(self) -> str:
        return f"{self.method} {self.target.partition('?')[0]}"

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal for two requests that are the same effect."""
        return self.env, self.name, self._chosen_fields() or self.content

    @property
    def effect(self) -> str:
        """The line that stands for it when runs are compared."""
        chosen, method = self._chosen_fields(), f" ({self.method})" * (self.method != "POST")
        return f"{self.target.partition('?')[0] if chosen else self.target}{method} {chosen or self.body}".strip()

    def __str__(self) -> str:
        key, fault = f" [key {self.key}]" * bool(self.key), f"; {self.fault}" * bool(self.fault)
        return f"{self.method} {self.target}{key}: {self.outcome}{fault}"

    def _chosen_fields(self) -> str:
        if self.route is None or self.route.fields is None:
            return ""
        return json.dumps({name: bodies.select(self.fields, name) for name in self.route.fields}, ensure_ascii=False)


class _Recording:
    """A body that is passed on as it comes, and that can be read again for a repeated key."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._source = iter(chunks)
        self._chunks: list[bytes] = []
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[bytes]:
        for index in itertools.count():
            with self._lock:
                self._chunks += itertools.islice(self._source, int(index == len(self._chunks)))
            if index == len(self._chunks):
                return
            yield self._chunks[index]

    def so_far(self) -> bytes:
        return b"".join(self._chunks)


class Proxy:
    """Listens once for each variable that the routes name, so two providers may use the same path.

    `injector` gives that of the current run. `overlap` runs the second copy of a `two-copies` trial.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        options: Options,
        credentials: Credentials,
        injector: Callable[[], Injector | None],
        overlap: Callable[[], object],
    ) -> None:
        self.exchanges: list[Exchange] = []
        self.upstream_problem = ""
        self.was_outwaited = False  # the program did not give up on a slow reply
        self._mock = mock_route(options.provider)
        self._routes = [*routes, *[self._mock] * all(route.env != MOCK for route in routes)]
        self._options = options
        self._credentials = credentials
        self._injector = injector
        self._overlap = overlap
        self._mock_effects: list[provider.ProviderCall] = []
        self._replies: dict[tuple[str, str], tuple[Exchange, Reply]] = {}
        self._recordings: list[_Recording] = []
        self._key_locks = defaultdict[tuple[str, str], threading.Lock](threading.Lock)
        self._lock = threading.Lock()
        names = dict.fromkeys(route.env for route in self._routes)
        self._servers = {env: Server(functools.partial(self._answer, env)) for env in names}
        self.addresses = {env: server.url + base_of(routes, env) for env, server in self._servers.items()}
        self._lookups: Server | None = None

    def lookup_address(self) -> str:
        """The mock provider for `--observe` and `--drive`, whose reads are not the program's and so are no points."""
        with self._lock:
            self._lookups = self._lookups or Server(functools.partial(provider.look_up, self._mock_effects))
            return self._lookups.url

    def close(self) -> None:
        for server in filter(None, (*self._servers.values(), self._lookups)):
            server.close()

    def drain(self) -> None:
        for server in self._servers.values():
            server.drain(_DRAIN_SECONDS)

    def expire_keys(self) -> None:
        self._replies.clear()

    def replies(self) -> str:
        return b"\n".join(each.so_far() for each in self._recordings).decode("utf-8", "replace")

    def _recorded(self, reply: Reply) -> Reply:
        self._recordings.append(recording := _Recording(reply.chunks))
        return reply._replace(chunks=recording)

    def unmatched(self) -> list[str]:
        large = [f"{name} (its body is over 32 MiB)" for each in self._servers.values() for name in each.oversized]
        return [f"{each.name} at ${each.env}" for each in self.exchanges if each.route is None] + large

    def repeats(self) -> tuple[list[Exchange], list[Exchange]]:
        """The effects that went past their route's `at_most`, and the repeats that it allows."""
        counts, excess, allowed = Counter[tuple[str, str, str]](), [], []
        for each in self.exchanges:
            says_nothing = each.route is self._mock and not each.fields and not each.body  # so two may well differ
            if each.route and each.outcome == APPLIED and not says_nothing:
                counts[each.identity] += 1
                if counts[each.identity] > each.route.at_most:
                    excess.append(each)
                elif counts[each.identity] > 1:
                    allowed.append(each)
        return excess, allowed

    def _answer(self, env: str, request: Request) -> Reply | None:
        exchange = self._record(env, request)
        if (route := exchange.route) is None:
            exchange.outcome = UNMATCHED
            return json_reply(501, {"error": {"message": f"surefoot crashtest: no route matches {exchange.name}."}})
        injector = self._injector()
        fault = self._arrive(injector, "before apply" if exchange.is_effect else "during request", exchange)
        if injector and fault == "two-copies":
            with injector.paused():
                self._overlap()
        if fault == "kill" or (fault and request.has_hung_up()):
            return None
        try:
            if not exchange.is_effect:
                exchange.outcome = READ
                return self._recorded(self._fetch(route, request, exchange))
            reply = self._apply(route, request, exchange)
        except ConnectionError as error:
            self.upstream_problem = f"The upstream {route.upstream} did not answer {exchange.name}: {error}."
            return None
        fault = self._arrive(injector, "after apply", exchange)
        if injector and fault == "slow-reply":
            with injector.paused():
                self._hold(request, exchange)
        if fault and exchange.key and route.honours_keys:
            time.sleep(1 - time.time() % 1)  # or a key made from the clock would be the same by chance
        return _SPOILED.get(fault or "", reply)

    def _record(self, env: str, request: Request) -> Exchange:
        base = base_of(self._routes, env)
        route = next((each for each in self._routes if each.env == env and each.matches(request, base)), None)
        is_effect = route is not None and route.is_effect(request.method)
        fields = bodies.fields_of(request) if is_effect else {}
        key: Any = route and (provider.key_in(request, route.key) or bodies.select(fields, route.key))
        others = sorted(field for field in fields.items() if route is None or field[0] != route.key)
        content = json.dumps([others, request.text if bodies.body_fields(request) is None else ""])
        exchange = Exchange(
            env,
            request.method,
            request.target,
            request.text,
            route,
            is_effect,
            str(key) if key else None,
            fields,
            content,
        )
        self._credentials.note(request)
        self.exchanges.append(exchange)
        return exchange

    def _arrive(self, injector: Injector | None, place: str, exchange: Exchange) -> str | None:
        fault = injector.arrive(place, exchange.name) if injector else None
        exchange.fault = fault or exchange.fault
        return fault

    def _apply(self, route: Route, request: Request, exchange: Exchange) -> Reply:
        slot = (route.env, exchange.key) if exchange.key and route.honours_keys else None
        with self._lock:
            turn = self._key_locks[slot] if slot else contextlib.nullcontext()
        with turn:
            if stored := slot and self._replies.get(slot):
                first, reply = stored
                is_same = (first.name, first.content) == (exchange.name, exchange.content)
                exchange.outcome = REPLAYED if is_same else CONFLICT
                return reply if is_same else provider.KEY_CONFLICT
            reply = self._fetch(route, request, exchange)
            if 400 <= reply.status < 500:
                exchange.outcome = f"refused by the upstream with {reply.status}"
                return reply
            exchange.outcome, reply = APPLIED, self._recorded(reply)
            if slot:
                self._replies[slot] = exchange, reply
            return reply

    def _fetch(self, route: Route, request: Request, exchange: Exchange) -> Reply:
        if route.upstream is not None:
            return self._forward(route, route.upstream, request)
        if route.reply is not None:
            return route.canned_reply()
        if request.method not in WRITING_METHODS and not exchange.is_effect:
            return provider.look_up(self._mock_effects, request)
        if not exchange.is_effect:
            return json_reply(200, {})
        with self._lock:
            self._mock_effects.append(provider.ProviderCall(request.target, request.text, exchange.key))
            return json_reply(200, provider.receipt(self._mock_effects, len(self._mock_effects) - 1))

    def _forward(self, route: Route, upstream: str, request: Request) -> Reply:
        """A fake that is never reset would remember a key from an earlier trial, so it gets a new one."""
        is_keyed = route.key in request.headers and not self._options.reset
        reply = forward(request, upstream, self._options.timeout, {route.key: os.urandom(16).hex()} if is_keyed else {})
        theirs, ours = "{0.scheme}://{0.netloc}".format(urlsplit(upstream)), self._servers[route.env].url
        headers = [
            (name, text.replace(theirs, ours) if name.lower() == "location" else text) for name, text in reply.headers
        ]
        return reply._replace(headers=headers)

    def _hold(self, request: Request, exchange: Exchange) -> None:
        """Until the program gives up or sends the request again. One with no timeout gets its reply in the end."""
        deadline, seen = time.monotonic() + self._options.patience, len(self.exchanges)
        while not request.has_hung_up(_POLL_SECONDS):
            if any(each.identity == exchange.identity and each.outcome != DROPPED for each in self.exchanges[seen:]):
                return
            if time.monotonic() > deadline:
                self.was_outwaited = True
                return
