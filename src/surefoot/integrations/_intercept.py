"""Puts a function around one object's method, for a framework that has no hook there.

The object keeps its identity and its type, which frameworks and their users rely on. It is changed for good, so
`around` must pass on the calls that are not its business.
"""

import inspect
from collections.abc import Callable
from typing import Any


def intercept(owner: object, method: str, around: Callable[..., Any]) -> None:
    """From now on the method calls `around(owner, the_real_method, *args, **kwargs)`. Doing it again adds nothing."""
    found = vars(owner).get(method)
    if not isinstance(found, _Interceptor):
        vars(owner)[method] = _Interceptor(owner, method, around, found)
    elif found.owner is not owner:  # a shallow copy of an object that was intercepted
        vars(owner)[method] = _Interceptor(owner, method, around, found.own)


class _Interceptor:
    def __init__(self, owner: object, method: str, around: Callable[..., Any], own: Any) -> None:
        self.owner = owner
        self.own = own  # what the instance, rather than its class, had under that name
        self._method = method
        self._around = around

    @property
    def _real(self) -> Any:
        return self.own or inspect.getattr_static(type(self.owner), self._method).__get__(self.owner, type(self.owner))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._real)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.owner, self._real, *args, **kwargs)
