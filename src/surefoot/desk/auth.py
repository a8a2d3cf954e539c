"""Who may reach the desk. It can move money, so any web page that its user visits counts as a stranger."""

import hmac
import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from surefoot.api.operator import whoami
from surefoot.core.errors import Invalid

Identify = Callable[[Request], str | Awaitable[str | None] | None]

SHORTEST_TOKEN = 16
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def _host_name(authority: str) -> str:
    try:
        parts = urlsplit("//" + authority)
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == authority and "@" not in authority else ""


class Auth:
    def __init__(self, token: str | None, identify: Identify | None, hosts: Iterable[str]) -> None:
        self._token = token
        self._identify = identify
        self._hosts = {_host_name(host) for host in ([hosts] if isinstance(hosts, str) else hosts)}
        self._has_login = token is not None or identify is not None
        if token is not None and not (len(token) >= SHORTEST_TOKEN and all("!" <= char <= "~" for char in token)):
            raise Invalid(f"The desk's token must be {SHORTEST_TOKEN} or more ASCII characters, with no spaces.")
        if "" in self._hosts:
            raise Invalid("Give each allowed host as a bare name, such as ops.example.com.")
        if not self._has_login and not all(map(is_loopback, self._hosts)):
            raise Invalid("A desk that answers to other host names needs a token (or, when mounted, identify=).")

    def check_request(self, request: Request) -> None:
        """The checks on every request, pages included."""
        authority = request.headers.get("host", "")
        host = _host_name(authority)
        # Rebinding DNS needs a name, so behind a login any literal address will do.
        if not (is_loopback(host) or host in self._hosts or (self._has_login and _address(host))):
            raise HTTPException(403, f"The desk does not answer to the host {authority!r}. See --allow-host.")
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{authority.lower()}", f"https://{authority.lower()}"):
            raise HTTPException(403, f"The desk refuses requests from another origin: {origin!r}.")
        is_near = request.client is not None and is_loopback(request.client.host)
        if not self._has_login and (not is_near or any(name in request.headers for name in _PROXY_HEADERS)):
            raise HTTPException(403, "Without a token the desk answers only this machine, and through no proxy.")

    async def authenticate(self, request: Request) -> str:
        """The further checks on the API. Returns the name under which this caller's actions are recorded."""
        if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise HTTPException(403, "The desk refuses requests from another site.")
        if self._token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), self._token.encode()):
                raise HTTPException(401, "This desk needs its token.", {"WWW-Authenticate": "Bearer"})
        if self._identify is None:
            return f"{whoami()} at the desk" if self._token is None else "a holder of the desk's token"
        found = self._identify(request)
        name = await found if inspect.isawaitable(found) else found
        if not isinstance(name, str) or not name:
            raise HTTPException(403, "You are not signed in as someone who may use the desk.")
        return name
