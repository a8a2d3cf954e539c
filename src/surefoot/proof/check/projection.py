"""How a fixture's events fold into a state: by a rule for each type, or by a function of the user's."""

import copy
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten
from surefoot.core.streams import Event
from surefoot.proof.check.importing import load_function
from surefoot.proof.check.values import plain

_SIGNS = {"add": 1, "subtract": -1}
_RULES = (*_SIGNS, "set", "ignore")


class Projection(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    initial: Any
    rules: dict[str, str] | None = None
    function: str | None = None


class Fold:
    """What a subject is given: `fold(state, event)` is the next state, from `fold.initial` on."""

    def __init__(self, projection: Projection, folder: str) -> None:
        self.version = projection.version
        self._initial = projection.initial
        self._rules = projection.rules or {}
        self._function: Any = None
        if (projection.rules is None) == (projection.function is None):
            raise Invalid("`projection` needs either `rules` or `function`, and not both.")
        if projection.function is not None:
            self._function = load_function(projection.function, "`projection.function`", folder)
        elif not isinstance(projection.initial, dict):
            raise Invalid("With `rules`, `projection.initial` must be a table of fields, such as { units = 0 }.")
        for type, rule in self._rules.items():
            if rule not in _RULES:
                raise Invalid(f"`projection.rules.{type}` is {rule!r}. Use one of: {', '.join(_RULES)}.")

    @property
    def initial(self) -> Any:
        return copy.deepcopy(self._initial)

    def __call__(self, state: Any, event: Event) -> Any:
        if self._function is not None:
            return plain(self._function(copy.deepcopy(state), event))
        rule = self._rules[event.type]
        if rule == "ignore":
            return state
        fields = {name: value for name, value in event.data.items() if name in state}
        if rule != "set":
            fields = {name: _sum(state[name], value * _SIGNS[rule]) for name, value in fields.items()}
        return state | fields

    def check(self, type: str, data: Any) -> None:
        """Refuse an event that the rules would not know what to do with."""
        if self._function is not None or self._rules.get(type) == "ignore":
            return
        if type not in self._rules:
            raise Invalid(f"Its type {type!r} is not in `projection.rules`. Give it a rule: {', '.join(_RULES)}.")
        names = [name for name in data if name in self._initial] if isinstance(data, dict) else []
        if not names:
            raise Invalid(
                f"It has none of the fields of `projection.initial`: {shorten(', '.join(self._initial), 80)}."
            )
        for name in names if self._rules[type] in _SIGNS else ():
            for value in (data[name], self._initial[name]):
                if isinstance(value, bool) or not isinstance(value, int | float):
                    raise Invalid(f"To {self._rules[type]}, {name!r} must be a number, not {shorten(repr(value), 60)}.")


def _sum(one: float, other: float) -> float:
    """In decimal, as whoever wrote the expectation did it: 0.1 and 0.2 make 0.3."""
    return one + other if isinstance(one + other, int) else float(Decimal(repr(one)) + Decimal(repr(other)))
