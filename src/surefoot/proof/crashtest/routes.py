"""The routes file: which requests are effects, where they go, and what makes two of them the same."""

import difflib
import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest.guard import is_loopback
from surefoot.proof.loopback import WRITING_METHODS, Reply, Request, json_reply, text_reply
from surefoot.proof.provider import KEY_HEADER, Mode

MOCK = "SUREFOOT_PROVIDER_URL"
_METHODS = ("GET", "HEAD", "OPTIONS", *WRITING_METHODS, "*")
_ONLY_FOR_EFFECTS = ("keys", "key", "identity", "at_most")
_RESERVED = ("PATH", "PORT", "PWD", "SUREFOOT_STORE", "SUREFOOT_TRIAL_DIR")
_MAX_FILE_BYTES = 1024 * 1024


class Route(msgspec.Struct, frozen=True):
    match: str
    env: str = MOCK
    upstream: str | None = None
    reply: str | dict[str, Any] | list[Any] | None = None
    effect: bool | None = None
    keys: Literal["honoured", "honored", "ignored"] = "ignored"
    key: str = KEY_HEADER
    identity: list[str] | str | None = None
    at_most: Annotated[int, msgspec.Meta(ge=0)] = 1

    @property
    def method(self) -> str:
        return self.match.split()[0].upper()

    @property
    def port(self) -> int | None:
        address = urlsplit(self.upstream or "")
        return address.port or {"http": 80, "https": 443}.get(address.scheme)

    @property
    def honours_keys(self) -> bool:
        return self.keys != "ignored"

    @property
    def fields(self) -> list[str] | None:
        return [self.identity] if isinstance(self.identity, str) else self.identity

    @property
    def base(self) -> str:
        """The upstream's path, such as /v1. The proxy's address ends with it too."""
        return urlsplit(self.upstream or "").path

    def is_effect(self, method: str) -> bool:
        return method in (*WRITING_METHODS, "*") if self.effect is None else self.effect

    def matches(self, request: Request, base: str) -> bool:
        pattern = self.match.split()[1]
        target = request.target if "?" in pattern else request.path
        return self._accepts(request.method, target, base)

    def covers(self, other: "Route", base: str) -> bool:
        """Whether this matches every request that `other` does. Only a `*` can match the other's `*`."""
        target = other.match.split()[1]
        return self.env == other.env and self._accepts(
            other.method, target if "?" in self.match else target.partition("?")[0], base
        )

    def _accepts(self, method: str, target: str, base: str) -> bool:
        expression = ".*".join(map(re.escape, self.match.split()[1].split("*")))
        return self.method in ("*", method) and any(
            re.fullmatch(expression, each) for each in (target, target.removeprefix(base.rstrip("/")))
        )

    def canned_reply(self) -> Reply:
        if not isinstance(self.reply, str):
            return json_reply(200, self.reply)
        try:
            json.loads(self.reply)
        except ValueError:
            is_stream = self.reply.startswith(("data:", "event:"))
            return text_reply(200, self.reply, "text/event-stream" if is_stream else "text/plain; charset=utf-8")
        return text_reply(200, self.reply, "application/json")


def mock_route(mode: Mode) -> Route:
    """The rules at the mock provider's address, where no route names it."""
    return Route("* *", keys="ignored" if mode == "plain" else "honoured")


def base_of(routes: Sequence[Route], env: str) -> str:
    return next((route.base for route in routes if route.env == env and route.upstream), "")


def check_address(url: str, what: str, *, allow_network: bool) -> None:
    try:
        address = urlsplit(url)
        is_sound = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or "@" in address.netloc:  # the address is not shown, since it may hold a password
        raise Invalid(f"{what} must be an address such as http://127.0.0.1:12111, with no user or password.")
    if not allow_network and not is_loopback(address.hostname or ""):
        raise Invalid(
            f"{what} is on {address.hostname}, which is beyond loopback. The test sends each request many times, "
            "so point it at a fake on this machine, or pass --allow-network."
        )


def read_routes(path: Path, *, allow_network: bool) -> list[Route]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise Invalid(f"{path} is over 1 MiB, which is too large for a routes file.")
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise Invalid(f"Cannot read the routes file {path}: {error.strerror}. --init writes one.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(f"{path} is not valid TOML: {error}.") from None
    tables = document.pop("route", None)
    if document:
        raise Invalid(f"{path} has the unknown key `{next(iter(document))}`. Begin each route with [[route]].")
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise Invalid(f"{path} has no `route`. Begin each with [[route]], in double brackets.")
    routes: list[Route] = []
    for number, table in enumerate(tables, 1):
        try:
            routes.append(_route(table, routes, allow_network))
        except (Invalid, msgspec.ValidationError) as error:
            raise Invalid(f"{path}, route {number}: {_reworded(str(error))}") from None
    return routes


def _reworded(error: str) -> str:
    wrong = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", error, re.DOTALL)
    if wrong and wrong[2] == "keys":
        return '`keys` must be "honoured" or "ignored".'
    return f"`{wrong[2]}` is wrong. {wrong[1].replace(' | null', '')}." if wrong else error


def _route(table: dict[str, Any], earlier: list[Route], allow_network: bool) -> Route:
    known = Route.__struct_fields__
    for name in table.keys() - known:
        near = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean `{near[0]}`?" if near else f"The keys are {', '.join(known)}."
        raise Invalid(f"`{name}` is not a key of a route. {advice}")
    route = msgspec.convert({"match": ""} | table, Route)
    words = route.match.split()
    if len(words) != 2 or words[0].upper() not in _METHODS or words[1][0] not in "/*":
        raise Invalid(f'`match` must be a method and a path, such as "POST /v1/refunds", but it is {route.match!r}.')
    if not re.fullmatch(r"[A-Za-z_]\w*", route.env, re.ASCII) or route.env in _RESERVED:
        raise Invalid("`env` must name the variable that holds the provider's address, such as OPENAI_BASE_URL.")
    if route.upstream is not None and route.reply is not None:
        raise Invalid("give `upstream` or `reply`, but not both.")
    if route.upstream is None and route.reply is None and route.env != MOCK:
        raise Invalid("give `upstream`, the address of your fake, or a canned `reply`.")
    if route.upstream is not None:
        check_address(route.upstream, "`upstream`", allow_network=allow_network)
        if route.base.rstrip("/") != base_of([*earlier, route], route.env).rstrip("/"):
            raise Invalid(f"`upstream` must end with the same path as in the earlier routes of {route.env}.")
    if not route.is_effect(route.method) and (idle := [name for name in _ONLY_FOR_EFFECTS if name in table]):
        raise Invalid(f"`{idle[0]}` applies only to an effect. Remove it, or write `effect = true`.")
    if any((each.env, each.match.split()) == (route.env, words) for each in earlier):
        raise Invalid(f"`match` is the same as in an earlier route of {route.env}, so this one would never apply.")
    first = next((each for each in earlier if each.covers(route, base_of(earlier, route.env))), None)
    if first and route.is_effect(route.method) and not first.is_effect(route.method):
        raise Invalid(f"the earlier route {first.match} takes its requests and counts no effect. Put this one first.")
    return route
