"""An app's way from values to stored bytes and back. It holds the app's codecs, and says when a value would change."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from surefoot.core import changes, codec, hints, notes, rebuild, shapes
from surefoot.core.changes import Change
from surefoot.core.codec import Codec, Form
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten
from surefoot.core.notes import Noted

_MAX_WARNINGS = 10_000
_log = logging.getLogger("surefoot")


class Values:
    def __init__(self) -> None:
        self.codecs: dict[type, Codec] = {}
        self.hints = hints.Hints(self.codecs)
        self._rebuilder = rebuild.Rebuilder(self.hints)
        self._warned: set[object] = set()

    def add_codec(self, kind: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        if not isinstance(kind, type) or kind in (*hints.PLAIN, object):
            raise Invalid(f"app.codec takes a class that is not plain data already, but got {kind!r}.")
        if not (callable(encode) and callable(decode)):
            raise Invalid(f"The codec of {kind.__qualname__} needs two functions: encode(value) and decode(data).")
        self.codecs[kind] = Codec(encode, decode)
        self.hints.forget()

    def warn_once(self, about: object, message: str) -> None:
        if about not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(about)
            _log.warning("%s", message)

    # Storing

    def write(self, value: object, what: str, limit: int, form: Form) -> bytes:
        return codec.write(value, what, limit, form, self.codecs)[0]

    def encode(self, value: object, what: str, limit: int, *, canonical: bool = False, rules: int = 2) -> bytes:
        """The stored form, or with `canonical` the form that a run under `rules` takes a fingerprint of."""
        if canonical and rules == 1:
            with contextlib.suppress(Invalid):  # then no run under those rules holds a fingerprint of it yet
                return codec.encode(value, what, limit, canonical=True)
        if canonical:
            return self.write(value, what, limit, Form.CANONICAL_2)
        return self.encode_whole(value, what, limit, Form.NOTED)

    def encode_whole(self, value: object, what: str, limit: int, form: Form) -> bytes:
        """With notes, unless only they would make it too large."""
        try:
            return self.write(value, what, limit, form)
        except Invalid:
            return self.write(value, what, limit, Form.PLAIN)

    def encode_document(self, value: object, what: str, limit: int, remedy: str, *, place: object = None) -> bytes:
        """For a state or an undeclared event, which is a JSON document: a tuple is one way to write an array.

        It warns of anything else that is not plain data, once for each `place`, which is `what` by default.
        """
        data, classes = codec.write(value, what, limit, Form.PLAIN, self.codecs)
        if lost := sorted(kind.__qualname__ for kind in classes - {tuple}):
            self.warn_once((place or what, lost[0]), f"In {what}, a {lost[0]} comes back as plain data. {remedy}.")
        return data

    def encode_as(self, value: object, annotation: Any, what: str, limit: int, *, strict: bool = True) -> bytes:
        """The form in which `annotation` brings the value back best. It warns of what would still change.

        Raises `Invalid` if the value does not fit, or, if `strict`, if an object's data would change.
        """
        if annotation is Any:
            data, classes = codec.write(value, what, limit, Form.PLAIN, self.codecs)
            if classes and (about := (what, frozenset(classes))) not in self._warned:
                self._warn(about, what, changes.between(value, codec.decode(data), self.codecs), "Annotate its type")
            return data
        if type(value) is annotation:
            if exact := codec.encode_if_json(value, limit):
                return exact
            if annotation in _SCALARS:
                return codec.encode(value, what, limit)
        tried: list[bytes] = []
        best: tuple[bytes, list[Change]] | None = None
        refusal: Invalid | None = None
        for form in self._forms(annotation):
            try:
                data, classes = codec.write(value, what, limit, form, self.codecs)
                data = codec.with_notes(data) if form is Form.NAMED else data
                if data in tried or (best and form is Form.PLAIN):
                    continue
                tried.append(data)
                back = self._shape(_read(data, annotation), annotation, lenient=False)
                found = changes.between(value, back, self.codecs, is_plain=not classes)
                if strict and classes and not all(change.in_sdk for change in found):
                    self._check_data(value, back, what)
            except Invalid as error:
                refusal = refusal or error
                continue
            if not found:
                return data
            if best is None or len(found) < len(best[1]):
                best = data, found
        if best is None:
            assert refusal is not None
            raise refusal
        self._warn(
            (what, best[1][0].what), what, best[1], "Annotate its exact type, or give the app an app.codec for it"
        )
        return best[0]

    def _forms(self, annotation: Any) -> tuple[Form, ...]:
        """To try in turn, the simplest first."""
        reach = self.hints.reach(annotation)
        if reach.has_dict_union:
            return Form.NAMED, Form.PLAIN
        return (Form.PLAIN,) if reach.classes.issubset(hints.PLAIN) else (Form.NOTED, Form.NAMED, Form.PLAIN)

    def _check_data(self, value: Any, back: Any, what: str) -> None:
        """Refuse an object whose data would change, such as a subclass under its base's name."""
        with contextlib.suppress(Exception):  # equality is the program's code
            if type(value) is type(back) and value == back:
                return
        given, again = (codec.decode(self.write(each, what, sys.maxsize, Form.PLAIN)) for each in (value, back))
        if given != value and (place := first_difference(given, again)) is not None:
            raise Invalid(
                f"{what} would not come back unchanged{_at(place)}. Annotate its exact class, and make its "
                "validators safe to run twice"
            )

    def _warn(self, about: object, what: str, found: list[Change], remedy: str) -> None:
        if found:
            self.warn_once(about, f"In {what}{_at(found[0].place)}, {found[0].what} once stored. {remedy}.")

    def check_storable(self, annotation: Any, what: str) -> None:
        reach = self.hints.reach(annotation)
        if reach.unstorable:
            raise Invalid(f"Cannot store {what}: {reach.unstorable}.")
        if reach.doubtful:
            self.warn_once((what, reach.doubtful), f"It may not be possible to store {what}: {reach.doubtful}.")

    # Reading

    def decode(self, raw: bytes | msgspec.Raw, annotation: Any, *, rules: int = 1) -> Any:
        """Raises `Invalid`, naming the type and the field.

        A value that was stored without its annotation at hand, as a signal is, keeps the keys that a `TypedDict` does
        not declare only under `rules` 2. Older runs hold fingerprints made without them.
        """
        node = _read(bytes(raw), annotation)
        if type(node) is annotation:
            return node
        if (
            rules > 1
            and type(node) is not Noted
            and any(map(hints.is_typed_dict, self.hints.reach(annotation).classes))
        ):
            with contextlib.suppress(Invalid):
                return self.shape(Noted(node, {}), annotation)
        value = self.shape(node, annotation)
        if annotation is not Any and value is not node and not self.hints.reach(annotation).classes <= _PLAIN:
            self._warn_of_renaming(node, value, annotation)
        return value

    def _warn_of_renaming(self, node: Any, value: Any, annotation: Any) -> None:
        """A field that was renamed, and has a default, would take that default in silence."""
        with contextlib.suppress(Invalid):
            again = codec.decode(self.write(value, "it", sys.maxsize, Form.PLAIN))
            if found := _renamed(notes.strip(node), again):
                name, old, new = shapes.type_name(annotation), *(shorten(repr(key), 80) for key in found)
                self.warn_once(
                    (name, old),
                    f"A stored {name} has {old}, which is dropped, and lacks {new}, which takes its default. If the "
                    "field was renamed, keep the old name until the runs that hold it have ended.",
                )

    def decode_result(self, raw: bytes | msgspec.Raw, annotation: Any) -> Any:
        """None fits any annotation: a person may settle an effect without knowing its result."""
        data = bytes(raw)
        return None if data == codec.NULL else self.decode(data, annotation)

    def shape(self, node: Any, annotation: Any) -> Any:
        """As `decode`, for data that is decoded already."""
        return self._shape(node, annotation, lenient=True)

    def _shape(self, node: Any, annotation: Any, *, lenient: bool) -> Any:
        """With `lenient`, a client's model is read though it no longer validates, as after an upgrade of the client."""
        if annotation is Any:
            return notes.strip(node)
        if type(node) is annotation:
            return node
        reach = self.hints.reach(annotation)
        if type(node) is not Noted and not reach.has_codec:
            try:
                return _refusing_iterators(shapes.shape(node, annotation), reach)
            except Invalid:
                if not (lenient and reach.needs_parts):
                    raise
        try:
            return self._rebuilder.by_annotation(node, annotation)
        except Exception as error:  # validators and codecs are the program's code, and may raise anything
            raise shapes.misfit(annotation, error) from None

    def by_name(self, node: Any, classes: Iterable[type]) -> Any:
        """Data in the named form, as the classes that it had. They must be among `classes`, or have codecs."""
        try:
            return self._rebuilder.by_name(node, rebuild.finder([*classes, *self.codecs]))
        except Exception as error:
            raise Invalid(shorten(str(error), 400)) from None


_SCALARS = (*hints.SCALARS, bool, type(None))
_PLAIN = frozenset(hints.PLAIN)


def _read(data: bytes, annotation: Any) -> Any:
    if annotation is Any or codec.DOLLAR not in data:
        return codec.decode(data)
    return codec.decode(data, for_models=shapes.may_hold_models(annotation), noted=codec.has_notes(data))


def _refusing_iterators(value: Any, reach: hints.Reach) -> Any:
    """Pydantic makes an iterator of an `Iterable` in a `TypedDict`, which can be read only once, and not stored."""
    if reach.has_dict_union:
        codec.write(value, "it", sys.maxsize, Form.PLAIN)
    return value


def _at(place: str) -> str:
    return f" at {shorten(place, 80)}" if place else ""


def _renamed(stored: Any, again: Any) -> tuple[Any, Any] | None:
    """A key whose value was lost, and a key that appeared beside it. An alias only moves a value."""
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(stored, dict) and isinstance(again, dict):
        added = {key: item for key, item in again.items() if key not in stored}
        for key, item in stored.items() if added else ():
            if key not in again and item not in added.values():
                return key, next(iter(added))
        parts = ((item, again[key]) for key, item in stored.items() if key in again)
    elif isinstance(stored, list) and isinstance(again, list):
        parts = zip(stored, again, strict=False)
    return next((found for one, other in parts if one != other and (found := _renamed(one, other))), None)


def first_difference(given: Any, again: Any) -> str | None:
    """The place in plain data `given` that `again` does not have alike. It may have more keys."""
    if isinstance(given, dict) and isinstance(again, dict):
        parts = [(key, item, again.get(key, ...)) for key, item in given.items()]
    elif isinstance(given, list) and isinstance(again, list) and len(given) == len(again):
        parts = list(zip(range(len(given)), given, again, strict=True))
    else:
        return None if given == again or (given != given and again != again) else ""
    for key, item, other in parts:
        if item != other and (place := first_difference(item, other)) is not None:
            return f"[{key!r}]{place}"
    return None
