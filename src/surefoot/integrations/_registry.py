"""Registers steps and effects at first use, since a framework names its tools only as it calls them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import surefoot

_lock = threading.Lock()


def registered(
    app: surefoot.App, kind: str, name: str, options: Mapping[str, Any], register: Callable[[str], Any]
) -> Any:
    """What `register(name)` returned the first time. Agents are often built anew for each request, on one app.

    Names are stored, so they must not depend on which came first: only a tool's effect may ask for the bare name.
    """
    with _lock:
        known = vars(app).setdefault("_integration_functions", {})  # on the app, so as to live exactly as long
        if (kind, name) not in known:
            try:
                function = register(name)
            except surefoot.Invalid:  # the program has a function of that name; any other fault is raised again
                function = register(f"{name} ({kind})")
            known[kind, name] = function, dict(options)
        function, first = known[kind, name]
    if first != options:
        raise surefoot.Invalid(
            f"The {kind} {name!r} already has the options {first} on this app, but now has {dict(options)}. "
            "Give it the same options everywhere, or use another name or another app."
        )
    return function
