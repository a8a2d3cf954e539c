"""A limit as a program declares it, and the key that it gives each call."""

import inspect
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from surefoot.core.errors import Invalid
from surefoot.core.events import Use
from surefoot.core.limits import Duration, check_id, seconds, shorten, whole_number
from surefoot.core.parameters import Parameters

LONGEST_NAME = 128
MOST_LIMITS = 8  # on one function


class Limit:
    """Made by `app.limit`. Pass it as `limit=` to a workflow, a step or an effect."""

    def __init__(self, numbers: Use, key: Callable[..., object] | None = None) -> None:
        self._numbers = numbers
        self._key = key

    def by(self, key: Callable[..., object], /) -> "Limit":
        """The same limit with an allowance of its own for each key, within a tenant.

        `key` takes some of the decorated function's arguments, by name, and returns a string, an integer or a UUID.
        """
        if self._key is not None or not callable(key) or inspect.iscoroutinefunction(key):
            raise Invalid(
                f"The limit {self._numbers.name!r} takes one plain function in .by(), such as "
                f"`lambda customer, **_: customer`, but it got {'a second' if self._key else repr(key)}."
            )
        return Limit(self._numbers, key)

    def __repr__(self) -> str:
        return f"<Limit {self._numbers.name!r}>"


LimitOption = Limit | list[Limit] | tuple[Limit, ...] | None


def numbers_of(name: str, concurrency: int | None, rate: int | None, per: Duration, max_unknown: int | None) -> Use:
    name = check_id(name, "name of the limit", LONGEST_NAME)
    bounds = {"concurrency": concurrency, "rate": rate, "max_unknown": max_unknown}
    for what, bound in bounds.items():
        if bound is not None and whole_number(bound, f"The {what} of the limit {name!r}", least=1) > 10**9:
            raise Invalid(f"The {what} of the limit {name!r} is over a billion. Leave it out to have no bound.")
    if not any(bounds.values()):
        raise Invalid(f"The limit {name!r} limits nothing. Give it concurrency=, rate= or max_unknown=.")
    window = seconds(per, f"The per= of the limit {name!r}")
    if rate is None and window != 1:
        raise Invalid(f"The limit {name!r} has per= but no rate= to go with it.")
    return Use(name, None, concurrency, rate, window, max_unknown)


class Limits:
    """Those of one decorated function."""

    def __init__(self, option: LimitOption, parameters: Parameters) -> None:
        given = list(option) if isinstance(option, list | tuple | set | frozenset) else [option]
        if len(given) > MOST_LIMITS or not all(isinstance(each, Limit) for each in given):
            raise Invalid(
                f"limit= takes what app.limit() returns, or a list of up to {MOST_LIMITS}, but {parameters.name} has "
                f"{shorten(repr(option))}."
            )
        self.numbers = [each._numbers for each in given if each]
        self._keys = [each._key for each in given if each]
        self._parameters = parameters
        for numbers, key in zip(self.numbers, self._keys, strict=True):
            if key is not None:
                parameters.check_takes_some(key, f"key function of the limit {numbers.name!r}")

    def uses(self, named: Mapping[str, Any]) -> tuple[Use, ...]:
        """For a call with these arguments."""
        return tuple(
            numbers if key is None else structs.replace(numbers, key=self._key_of(numbers.name, key, dict(named)))
            for numbers, key in zip(self.numbers, self._keys, strict=True)
        )

    def _key_of(self, name: str, function: Callable[..., object], named: dict[str, Any]) -> str:
        what = f"key of the limit {name!r} for {self._parameters.name}"
        key = self._parameters.call_with_some(function, named)
        if not isinstance(key, str | int | uuid.UUID):
            raise Invalid(f"The {what} must be a string, an integer or a UUID, but it is {shorten(repr(key))}.")
        return check_id(key if isinstance(key, str) else str(key), what)
