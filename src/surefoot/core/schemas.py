"""Declared event types: a stored name, a schema version, and the upcasters that bring old data up to it on reading."""

from collections.abc import Callable
from typing import Any

from surefoot.core import reloads
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Invalid
from surefoot.core.limits import check_id
from surefoot.core.streams import Event, check_version
from surefoot.core.values import Values


class Schemas:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._origins: dict[object, reloads.Origin] = {}  # of classes by name, and upcasters by name and version
        self.versions: dict[str, int] = {}  # the current one of each declared type
        self._classes: dict[str, type] = {}
        self._names: dict[type, str] = {}
        self._upcasters: dict[tuple[str, int], Callable[[Any], Any]] = {}

    def declare(self, name: str, version: int, kind: type) -> None:
        if not isinstance(kind, type):
            raise Invalid(f"@app.event({name!r}) goes on a class, such as a dataclass, but it is on {kind!r}.")
        if kind in self._names or not self._claim(name, kind):
            raise Invalid(
                f"The event {name!r} or its class is declared twice. Keep one class, and upcast old versions."
            )
        if version < self.versions.get(name, 1):
            raise Invalid(f"The event {name!r} has an upcaster to version {self.versions[name]}. Declare that version.")
        self._classes[name], self._names[kind], self.versions[name] = kind, name, version

    def add_upcaster(self, name: str, version: int, upcast: Callable[[Any], Any]) -> None:
        if not self._claim((name, version), upcast):
            raise Invalid(f"Version {version} of the event {name!r} has an upcaster already. Keep one.")
        if name in self._classes and version >= self.versions[name]:
            raise Invalid(
                f"The event {name!r} is declared at version {self.versions[name]}, so nothing can be upcast from "
                f"version {version}. Raise the version of its class."
            )
        self._upcasters[name, version] = upcast
        self.versions[name] = max(self.versions.get(name, 1), version + 1)

    def _claim(self, key: object, declared: object) -> bool:
        origin = reloads.origin(declared)
        is_free = key not in (*self._classes, *self._upcasters) or origin.replaces(self._origins[key])
        if is_free:
            self._origins[key] = origin
        return is_free

    def encode(self, event: object, data: object, version: int | None, limit: int) -> tuple[str, int, bytes]:
        """The type, version and data to store, given a type and its data, or an instance of a declared class."""
        if isinstance(event, str):
            name = check_id(event, "type of the event")
        elif type(event) in self._names and data is None:
            name, data = self._names[type(event)], event
        else:
            raise Invalid(
                "Give the event as a type and its data, or as one instance of a class declared with @app.event, "
                f"but it is a {type(event).__qualname__}."
            )
        current = self.versions.get(name)
        version = (current or 1) if version is None else check_version(version)
        if current is not None and version > current:
            raise Invalid(f"The event {name!r} is declared at version {current}, so version {version} is unreadable.")
        what = f"the data of the event {name!r}"
        if version != current or name not in self._classes:
            remedy = "Declare a class for the event with @app.event"
            return name, version, self._values.encode_document(data, what, limit, remedy)
        try:
            return name, version, self._values.encode_as(data, self._classes[name], what, limit, strict=False)
        except Invalid as error:
            raise error if what in str(error) else Invalid(f"Cannot store the event {name!r}: {error}.") from None

    def present(self, key: Key, event: Event, noted: bytes | None = None) -> Event:
        """A stored event in today's shape. The stored one is never rewritten. `noted` is from `streams.noted_data`."""
        current, data = self.versions.get(event.type), event.data
        if current is None:
            return event
        if event.version > current:
            raise _unreadable(key, event, f"this program knows it only up to version {current}. Deploy the newer code")
        for version in range(event.version, current):
            if (event.type, version) not in self._upcasters:
                remedy = f"Add @app.upcast({event.type!r}, version={version})"
                raise _unreadable(key, event, f"nothing brings version {version} to {version + 1}. {remedy}")
            data = self._upcasters[event.type, version](data)
        try:
            kind = self._classes.get(event.type, Any)
            is_current = event.version == current
            data = self._values.decode(noted, kind) if noted and is_current else self._values.shape(data, kind)
        except Invalid as error:
            raise _unreadable(key, event, f"{error}. Raise the class's version, and add an upcaster") from None
        return Event(event.type, data, event.revision, event.id, current, event._time, event._attributes)


def _unreadable(key: Key, event: Event, why: str) -> Blocked:
    return Blocked(
        f"Revision {event.revision} of {key.name!r} is version {event.version} of the event {event.type!r}, and {why}.",
        revision=event.revision,
    )
