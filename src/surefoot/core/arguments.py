"""One call's arguments: their fingerprint, their stored form, and what each attempt receives.

They are copied at the call, since the caller may go on to change them, and again for each attempt, since a body may.

- A step receives that copy.
- A workflow receives what its annotations make of the stored arguments, so that its first run and a replay agree.
- An effect receives what is in its intent. That is the copy, unless a deploy has changed a default since. The intent
  notes the class of all that is not plain data, so that it can then be rebuilt as the same types.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal

from surefoot.core import codec, copies, hints, notes, shapes
from surefoot.core.chain import checksum
from surefoot.core.codec import Encoded, Form
from surefoot.core.errors import Invalid
from surefoot.core.notes import Noted
from surefoot.core.parameters import Named, Parameters, Spread
from surefoot.core.values import Values, first_difference

Kind = Literal["workflow", "step", "effect"]

PREVIEW_LENGTH = 120
_NEVER_CONVERTED = set(hints.PLAIN) - {float}


def fingerprint(canonical: bytes) -> str:
    return checksum(canonical).hex()


class ArgumentCodec:
    """Stores and rebuilds the arguments of one function. `hint` gives a parameter's annotation."""

    def __init__(self, kind: Kind, parameters: Parameters, hint: Callable[[str], Any], values: Values) -> None:
        self.kind = kind
        self.parameters = parameters
        self.values = values
        self.what = f"the arguments of {parameters.name}"
        self._hint = hint
        self._hints_or_any: dict[str, Any] = {}

    def is_plain(self, flat: Named) -> bool:
        """Whether flat arguments are stored as they are, and come back the same: no annotation or default converts."""
        defaults, hint_of = self.parameters.defaults, self._hint_or_any if self.kind == "effect" else self._hint
        try:
            for name, value in flat.items():
                hint = hint_of(self.parameters.taker_of(name))
                if not (type(value) is hint or hint is Any) or type(defaults.get(name)) not in hints.PLAIN:
                    return False
        except Invalid:  # `store` says why
            return False
        return True

    def store(self, named: Named, limit: int) -> bytes:
        if self.kind == "effect":
            stored = self.values.encode_whole(named, self.what, limit, Form.NAMED)
            is_clear = all(self._is_as_annotated(name, value) for name, value in named.items())
            return stored if is_clear else codec.with_notes(stored)
        try:
            parts = {name: self._store_part(name, value, limit) for name, value in named.items()}
        except Invalid as error:
            raise Invalid(f"Cannot start {self.parameters.name}: {error}") from None
        return codec.encode(parts, self.what, limit)

    def _is_as_annotated(self, name: str, value: Any) -> bool:
        """An intent without notes is read by its annotations, as under rules 1. They must not convert plain data."""
        hint = self._hint_or_any(name)
        return type(value) is hint or self.values.hints.reach(hint).classes <= _NEVER_CONVERTED

    def _hint_or_any(self, name: str) -> Any:
        """An effect's caller does not need its annotations, so they may name types that are not imported."""
        taker = self.parameters.taker_of(name)
        if taker not in self._hints_or_any:
            try:
                self._hints_or_any[taker] = self._hint(taker)
            except Invalid:
                self._hints_or_any[taker] = Any
        return self._hints_or_any[taker]

    def _store_part(self, name: str, value: Any, limit: int) -> Any:
        hint, what = self._hint(self.parameters.taker_of(name)), f"{self.parameters.name}'s argument {name!r}"
        if value is None:
            return None
        if name in self.parameters.defaults:
            plain = self.values.write(value, what, limit, Form.PLAIN)
            is_whole = self.parameters.is_default(name, value) or not notes.of(value)
            if is_whole and self._is_default(name, codec.decode(plain)):
                return Encoded(plain)
        try:
            if name == self.parameters.rest:
                return [Encoded(self.values.encode_as(item, hint, what, limit)) for item in value]
            return Encoded(self.values.encode_as(value, hint, what, limit))
        except Invalid as error:
            raise Invalid(str(error) if what in str(error) else f"{what}: {error}") from None

    def _is_default(self, name: str, plain: Any) -> bool:
        return name in self.parameters.defaults and self.parameters.equals_default(name, plain, Form.CANONICAL_1)

    def revive(self, stored: bytes) -> Named:
        """With no caller's arguments at hand."""
        if self.kind == "effect":
            return self._each(_nodes(stored), lambda name, node: self._as_sent(name, node, codec.has_notes(stored), ()))
        noted = codec.has_notes(stored)
        whole = notes.split(codec.decode(stored, noted=noted))[0]
        lean = notes.split(codec.decode(stored, for_models=True, noted=noted))[0] if b'"$' in stored else whole

        def revive_one(name: str, node: Any) -> Any:
            hint = self._hint(self.parameters.taker_of(name))
            if type(lean[name]) is not Noted and self._is_default(name, notes.strip(node)):
                return copy.deepcopy(self.parameters.defaults[name])  # a run may change it
            return self._shape(name, lean[name] if shapes.may_hold_models(hint) else node, hint)

        return self._each(whole, revive_one)

    def _each(self, nodes: Any, revive_one: Callable[[str, Any], Any]) -> Named:
        if type(nodes) is not dict:
            raise Invalid(f"{self.what} are not stored by name")
        named = {}
        for name, node in nodes.items():
            self.parameters.taker_of(name)
            try:
                named[name] = revive_one(name, node)
            except Invalid as error:
                raise Invalid(f"argument {name!r} of {self.parameters.name}: {error}") from None
        return named

    def _shape(self, name: str, node: Any, hint: Any) -> Any:
        if name == self.parameters.rest:
            return [self.values.shape(item, hint) for item in notes.split(node)[0]]
        return None if node is None else self.values.shape(node, hint)

    # An effect's intent

    def as_recorded(self, recorded: bytes, today: Named) -> Named:
        """The arguments in an intent, which differs from what today's would store."""
        is_named = codec.has_notes(recorded)

        def one(name: str, node: Any) -> Any:
            if name not in today:
                return self._as_sent(name, node, is_named, ())
            data, classes = codec.write(today[name], self.what, sys.maxsize, Form.NAMED, self.values.codecs)
            sent, now = notes.strip(node), codec.decode(data)
            is_same_data = first_difference(sent, now) is None and first_difference(now, sent) is None
            if is_same_data and classes and not is_named:  # an intent under rules 1 has no classes to compare
                return today[name]
            if not is_named and not classes and type(sent) is type(now):
                return sent
            try:
                return self._as_sent(name, node, is_named, classes, type(today[name]))
            except Invalid:
                if is_same_data:
                    return today[name]
                raise

        try:
            return self._each(_nodes(recorded), one)
        except Invalid as error:
            raise Invalid(
                f"{self.parameters.name} was not sent again, because its arguments differ from those in its intent, "
                f"which cannot be rebuilt ({error}). Restore the parameter or the type as it was"
            ) from None

    def _as_sent(self, name: str, node: Any, is_named: bool, classes: Iterable[type], like: Any = None) -> Any:
        if is_named and type(node) is not Noted:
            return node
        hint = self._hint_or_any(name) if is_named else self._hint(self.parameters.taker_of(name))
        reach = self.values.hints.reach(hint)
        if not is_named and type(node) is not Noted and self._is_default(name, node):
            return copy.deepcopy(self.parameters.defaults[name])
        if not is_named:
            is_alike = hint is Any and like not in (None, *hints.PLAIN) and name != self.parameters.rest
            with contextlib.suppress(Invalid):
                return self._checked(node, self._shape(name, node, like if is_alike else hint))
            whole = self._shape(name, Noted(*notes.split(node)), like if is_alike else hint)  # with undeclared keys
            return self._checked(node, whole)
        try:
            default = type(self.parameters.defaults.get(name))
            return self._checked(node, self.values.by_name(node, [default, *reach.classes, *classes]))
        except Invalid:
            if reach.has_any:
                raise
            return self._checked(node, self._shape(name, node, hint))  # its class may have been renamed

    def _checked(self, node: Any, value: Any) -> Any:
        again = codec.decode(self.values.write(value, self.what, sys.maxsize, Form.PLAIN))
        if (place := first_difference(notes.strip(node), again)) is not None:
            raise Invalid(f"it would not be as it was sent{place and f' at {place}'}")
        return value


def _nodes(stored: bytes) -> Any:
    return notes.split(codec.decode(stored, noted=True))[0]


class Arguments:
    """`stored` is for an effect's intent or a run's start. `unstored` holds the ignored and secret arguments."""

    stored = b""
    _handed: Named | None = None
    _is_plain = False

    def __init__(self, of: ArgumentCodec, named: Named, limit: int, stored: bytes | None = None) -> None:
        """With `stored`, these are the arguments that were revived from it."""
        parameters = of.parameters
        self._codec = of
        flat = None if parameters.ignored else codec.encode_if_flat(named, limit, True)
        self._is_flat = flat is not None
        self.unstored = {} if flat else parameters.unstored(named)
        if self.unstored:
            named = {name: value for name, value in named.items() if name not in self.unstored}
        if stored is None:
            may_be_default = parameters.defaults and parameters.defaults.keys() & named.keys()
            canonical = flat if flat and not may_be_default else self._canonical(named, limit, Form.CANONICAL_2)
            self._fingerprint, self.preview = fingerprint(canonical), codec.preview(canonical, PREVIEW_LENGTH)
        else:  # its run has the fingerprint, so that is seldom asked for
            self._fingerprint, self.preview = "", codec.preview(stored, PREVIEW_LENGTH)
        # Those that are the default itself are known now, before they are copied.
        self._given = (
            [name for name in named if not parameters.is_default(name, named[name])] if parameters.defaults else named
        )
        if of.kind != "step":
            whole = parameters.to_store(named, but=self.unstored)
            flat = flat and codec.encode_if_flat(whole, limit)
            self._is_flat = flat is not None
            if stored is None and flat and of.is_plain(whole):
                self.stored, self._is_plain = flat, True
            else:
                self.stored = of.store(whole, limit) if stored is None else stored
            named = named | whole
        self._named = named if self._is_flat or stored is not None else self._copy(named)

    @property
    def named(self) -> Named:
        """For reading only."""
        return self._named | self.unstored

    def fingerprint(self, rules: int) -> str:
        if rules == 1:
            # Where those rules refused the arguments, no run holds a fingerprint of them, and any will do.
            with contextlib.suppress(Invalid):
                return self._fingerprint_of(self._named, Form.CANONICAL_1)
        return self._fingerprint or self._fingerprint_of(self._named, Form.CANONICAL_2)

    def for_attempt(self, recorded: bytes | None) -> Spread:
        """What one attempt, lookup or workflow start receives. `recorded` is from the first intent or the run's start.

        Raises `Invalid` if the recorded arguments cannot be rebuilt, and today's are not the same.
        """
        of = self._codec
        if self._is_flat if recorded is None else self._is_plain and recorded == self.stored:
            return of.parameters.spread(self._named)
        is_revived_from_it = not self._fingerprint and recorded is not None and bytes(recorded) == self.stored
        if recorded is not None and of.kind == "workflow" and not is_revived_from_it:
            named = of.revive(bytes(recorded))
        else:
            named = self._named if self._is_flat else self._copy(self._named)
            if recorded is None or bytes(recorded) == self.stored:
                self._handed = None if self._is_flat else named
            else:
                named = named | of.as_recorded(bytes(recorded), of.parameters.to_store(named, but=self.unstored))
        return of.parameters.spread(named | self.unstored if self.unstored else named)

    def has_changed(self) -> bool:
        """Whether the body has changed what the last attempt was given."""
        if self._handed is None:
            return False
        try:
            return self._fingerprint_of(self._handed, Form.CANONICAL_2) != self.fingerprint(2)
        except Invalid:
            return True

    def _fingerprint_of(self, named: Named, form: Form) -> str:
        return fingerprint(self._canonical({name: named[name] for name in self._given}, sys.maxsize, form))

    def _canonical(self, named: Named, limit: int, form: Form) -> bytes:
        of = self._codec
        codecs = of.values.codecs if form is Form.CANONICAL_2 else codec.NO_CODECS
        return codec.write(of.parameters.identifying(named, form), of.what, limit, form, codecs)[0]

    def _copy(self, named: Named) -> Named:
        of = self._codec
        try:
            # A step's defaults are its own, and one that is not stored need not be data.
            copied = self._given if of.kind == "step" else of.parameters.to_store(named)
            return {
                name: copies.of(value, of.values.codecs) if name in copied else value for name, value in named.items()
            }
        except Exception as error:  # a codec, or a class's own `__copy__`
            raise Invalid(f"Cannot copy {of.what}: {error!r}.") from None
