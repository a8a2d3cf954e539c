"""Seeded types and values. This imports nothing of Surefoot's, so that the release can be given the same ones."""

import collections
import dataclasses
import enum
import ipaddress
import random
import types
import typing
from collections import abc
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic


class Colour(enum.Enum):
    RED = "red"
    TWO = 2


class Level(enum.IntEnum):
    LOW = 1


class Sku(str):
    pass


BERLIN = ZoneInfo("Europe/Berlin")
KEYS = {
    str: ["", "é😀", "$with", "2030-01-02", "12.50"],
    int: [0, -1, 2**70],
    Colour: list(Colour),
    date: [date(2030, 1, 2)],
    UUID: [UUID(int=7)],
    Decimal: [Decimal("12.50"), Decimal("1E+3")],
}
LEAVES = KEYS | {
    bool: [True, False],
    float: [0.1, -0.0, 3.0, float("inf")],
    bytes: [b"", b"\xff"],
    type(None): [None],
    Level: list(Level),
    datetime: [
        datetime(2030, 1, 2, 3, 4),
        datetime(2030, 1, 2, tzinfo=UTC),
        datetime(2027, 3, 27, 10, tzinfo=BERLIN),
        datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN),  # no such time
        datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN),
        datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=-5), "EST")),
    ],
    time: [time(3, 4), time(3, 4, tzinfo=BERLIN)],
    timedelta: [timedelta(days=-1, microseconds=5)],
    PurePosixPath: [PurePosixPath("a/b")],
    ipaddress.IPv4Address: [ipaddress.IPv4Address("192.0.2.1")],
    typing.Literal["a", 1]: ["a", 1],
}


class Types:
    """Each method returns an annotation and a function that makes values for it.

    With `loose`, some annotations say less than their values hold, so that those cannot come back whole.
    """

    def __init__(self, seed, *, loose):
        self.random, self.loose, self.count = random.Random(seed), loose, 0

    def any(self, depth=3):
        makers = [self.sequence, self.mapping, self.union, self.pair, self.record, self.record]
        if depth == 0 or self.random.random() < 0.15:
            return self.leaf(LEAVES)
        return self.random.choice(makers + [self.vague] * self.loose)(depth - 1)

    def leaf(self, among):
        kind = self.random.choice(list(among))
        return kind, lambda: self.random.choice(among[kind])

    def several(self, make):
        return [make() for _ in range(self.random.randrange(3))]

    def sequence(self, depth):
        kind = self.random.choice([list, tuple, set, frozenset, collections.deque])
        item, make = self.leaf(KEYS) if kind in (set, frozenset) else self.any(depth)
        bound = [self.random.choice([None, 5])] if kind is collections.deque else []
        return tuple[item, ...] if kind is tuple else kind[item], lambda: kind(self.several(make), *bound)

    def mapping(self, depth):
        kind = self.random.choice([dict, dict, collections.OrderedDict])
        (key, make_key), (item, make) = self.leaf(KEYS), self.any(depth)
        return kind[key, item], lambda: kind(self.several(lambda: (make_key(), make())))

    def pair(self, depth):
        (one, first), (other, second) = self.any(depth), self.any(depth)
        return tuple[one, other], lambda: (first(), second())

    def union(self, depth):
        members = [self.any(depth), self.any(depth)]
        return typing.Union[members[0][0], members[1][0]], lambda: self.random.choice(members)[1]()  # noqa: UP007

    def vague(self, depth):
        item, make = self.any(depth)
        return self.random.choice(
            [
                (typing.Any, make),
                (list, lambda: self.several(make)),
                (abc.Sequence[item], lambda: tuple(self.several(make))),
                (dict[str, item], lambda: collections.defaultdict(lambda: 0, a=make())),
                (str, lambda: Sku("a")),
                (float, lambda: 1),
                (int, lambda: Level.LOW),
            ]
        )

    def record(self, depth):
        self.count += 1
        name, fields = f"Record{self.count}", {f"f{n}": self.any(depth) for n in range(self.random.randint(1, 3))}
        hints = {field: hint for field, (hint, _) in fields.items()}
        style = self.random.choice(["dataclass", "struct", "model", "tuple", "dict"])
        if style == "dataclass":
            more = [("tags", list[str], dataclasses.field(default_factory=list)), ("n", int, 1)]
            kind = dataclasses.make_dataclass(name, [*hints.items(), *more], frozen=self.random.random() < 0.5)
        elif style == "struct":
            options = self.random.choice([{}, {"tag": True}, {"array_like": True}, {"rename": "upper"}])
            kind = msgspec.defstruct(name, [*hints.items(), ("n", int, 1)], **options)
        elif style == "model":
            more = {"tags": (list[str], pydantic.Field(default_factory=list)), "note": (str | None, None)}
            kind = pydantic.create_model(name, **{field: (hint, ...) for field, hint in hints.items()}, **more)
        elif style == "tuple":
            kind = typing.NamedTuple(name, list(hints.items()))
        else:
            from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

            kind = TypedDict(name, hints)

        def make():
            given = {field: make() for field, (_, make) in fields.items()}
            made = kind(**given, **({"undeclared": [1]} if style == "dict" and self.random.random() < 0.5 else {}))
            if style == "dataclass" and self.random.random() < 0.3:
                vars(made)["_seen"] = (1, Decimal(2))
            return made

        return kind, make


def sample(seed, *, loose):
    """An annotation and a value of it."""
    for attempt in range(100):
        try:
            annotation, make = Types(f"{seed}/{attempt}", loose=loose).any()
            return annotation, make()
        except (pydantic.ValidationError, pydantic.PydanticUserError):  # Pydantic would not make such a model
            continue
    raise AssertionError(seed)


def portrait(value):
    """All that a program could tell about a value, as text."""
    kind = type(value).__name__
    if isinstance(value, pydantic.BaseModel):
        given = sorted(value.model_fields_set | set(value.model_extra or ()))  # what `exclude_unset` keeps
        return f"{kind}({portrait(vars(value) | (value.model_extra or {}))}, set={given})"
    if isinstance(value, msgspec.Struct):
        return kind + portrait(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return kind + portrait(dict(sorted(vars(value).items())))
    if isinstance(value, dict):
        return f"{kind}{{{', '.join(f'{portrait(key)}: {portrait(item)}' for key, item in value.items())}}}"
    if isinstance(value, set | frozenset):
        return f"{kind}({', '.join(sorted(map(portrait, value)))})"
    if isinstance(value, list | tuple | collections.deque):
        return f"{kind}({', '.join(map(portrait, value))}, {getattr(value, 'maxlen', '')})"
    if isinstance(value, datetime | time):
        return f"{value.isoformat()} {value.tzname()} {getattr(value.tzinfo, 'key', '')} {value.fold}"
    return f"{kind}:{value!r}" if isinstance(value, (*KEYS, float, bytes, timedelta, PurePosixPath)) else kind


class Wire:
    """JSON that a server might send, or a program might pass, for a type of a generated client."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def of(self, annotation, depth=0):
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if type(annotation).__name__ == "TypeAliasType":
            return self.of(annotation.__value__, depth) if depth < 8 else None
        if getattr(origin, "_name", getattr(origin, "__name__", "")) in ("Annotated", "Required", "NotRequired"):
            return self.of(parts[0], depth)
        if origin in (typing.Union, types.UnionType):
            return self.of(self.random.choice(parts), depth)
        if origin is typing.Literal:
            return "newer_than_the_client" if self.random.random() < 0.1 else self.random.choice(parts)
        if origin is dict:
            return {"key": self.of(parts[1], depth + 1)}
        if origin is not None:
            return [self.of(parts[0], depth + 1) for _ in range(self.random.randrange(3) if depth < 6 else 0)]
        if hasattr(annotation, "model_fields"):
            fields = annotation.model_fields.items()
            return self.object({f.alias or name: (f.annotation, f.is_required()) for name, f in fields}, depth)
        if hasattr(annotation, "__required_keys__"):
            hints = typing.get_type_hints(annotation, include_extras=True).items()
            return self.object({name: (hint, "Required[" in str(hint)[:30]) for name, hint in hints}, depth)
        known = {str: "é", int: 7, float: 0.5, bool: True, type(None): None, datetime: "2030-01-02T03:04:05Z"}
        return known.get(annotation, {"any": [1, None]})

    def object(self, fields, depth):
        made = {
            name: self.of(hint, depth + 1)
            for name, (hint, is_required) in fields.items()
            if self.random.random() < (0.97 if is_required else 0.6 if depth < 6 else 0)
        }
        return made | ({"newer_field": {"a": 1}} if self.random.random() < 0.1 else {})
