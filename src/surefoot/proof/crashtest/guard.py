"""Keeps a Python program under test on loopback. It stops accidents; it is not a sandbox.

The harness copies this file to a folder on PYTHONPATH as `sitecustomize`. It may run on another, older interpreter,
so it uses the standard library alone, and imports next to nothing.
"""

from __future__ import annotations

import _socket
import os
import sys

_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")
_MAPPED = bytes(10) + b"\xff\xff"


def _packed(host: str) -> bytes | None:
    for family in (_socket.AF_INET, _socket.AF_INET6):
        try:
            address = _socket.inet_pton(family, host.partition("%")[0])
        except (OSError, ValueError):
            continue
        return address[12:] if address.startswith(_MAPPED) else address
    return None


def is_loopback(host: str) -> bool:
    address = _packed(host)
    if address is None:
        return host.lower().rstrip(".") in ("", "localhost")
    return not any(address) or (address[0] == 127 if len(address) == 4 else address == bytes(15) + b"\1")


def _text(host: object) -> str:
    return host.decode("ascii", "replace") if isinstance(host, (bytes, bytearray)) else str(host or "")


def outside_host(event: str, arguments: tuple[object, ...]) -> str | None:
    """The host beyond loopback that an audit event is about to reach, if any."""
    if event in _SENDS:
        line, address = arguments
        if getattr(line, "family", None) in (_socket.AF_INET, _socket.AF_INET6) and isinstance(address, tuple):
            return None if is_loopback(_text(address[0])) else _text(address[0])
    elif event in _LOOKUPS:
        host = _text(arguments[0])  # looking up a number, or this machine's own name, reaches nobody
        return None if _packed(host) or is_loopback(host) or host == _socket.gethostname() else host
    return None


def refuse_outside(event: str, arguments: tuple[object, ...]) -> None:
    host = outside_host(event, arguments) if event.startswith("socket.") else None
    if host is not None:
        message = f"surefoot crashtest refused a connection to {host!r}. Use a mock, or pass --allow-network."
        os.write(2, (message + "\n").encode("ascii", "backslashreplace"))  # the program may swallow the error
        raise PermissionError(message)


def _run_hidden_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    folders = [os.path.abspath(each) for each in sys.path]
    here = folders.index(os.path.dirname(os.path.abspath(__file__)))
    spec = PathFinder.find_spec("sitecustomize", folders[here + 1 :])  # later ones only, or two could call each other
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        module.__dict__["refuse_outside"] = refuse_outside
        spec.loader.exec_module(module)


if __name__ in ("sitecustomize", "surefoot_guard"):
    sys.addaudithook(refuse_outside)
if __name__ == "sitecustomize":
    _run_hidden_sitecustomize()
