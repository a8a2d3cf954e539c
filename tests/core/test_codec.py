import collections
import enum
import math
import typing
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import Invalid
from surefoot.core import codec
from surefoot.core.values import Values

any_text = st.text(st.characters(exclude_categories=())) | st.sampled_from(["$bytes", "$map", '{"$int'])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | any_text | st.binary()
plain = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=20)


@given(plain)
def test_plain_values_come_back_unchanged(value):
    assert repr(codec.decode(codec.encode(value, "it"))) == repr(value)


@given(st.dictionaries(scalars, plain, max_size=5))
def test_the_canonical_form_ignores_the_order_of_keys(value):
    turned = dict(reversed(value.items()))
    assert codec.encode(value, "it", canonical=True) == codec.encode(turned, "it", canonical=True)


def test_awkward_numbers_and_a_mapping_that_looks_like_a_tag():
    values = [-0.0, 1e22, 10**5000, math.inf, {"$bytes": "aGk="}, {"$map": [[1, 2]]}, {(1, 2): 3}]
    decoded = codec.decode(codec.encode([*values, math.nan], "it"))
    assert decoded[:-1] == values and math.isnan(decoded[-1])
    assert math.copysign(1, decoded[0]) == -1 and type(decoded[1]) is float


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    colour: Colour
    blob: bytes = b"\xff"


@dataclass
class Refund:
    cents: int


class Model(pydantic.BaseModel):
    at: datetime
    lines: list[Line]
    odd_name: int = pydantic.Field(alias="odd-name")


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: int


class Dog(msgspec.Struct, tag=True):
    pass


class Point(typing.NamedTuple):
    x: float


class Size(enum.Enum):
    SMALL = (1, 2)


class Patch(pydantic.BaseModel):
    cents: int = pydantic.Field(0, serialization_alias="amountCents")
    hidden: str = pydantic.Field("", exclude=True)
    email: str | None = None


class Holder(typing.TypedDict):
    item: Model | Patch | Line | Refund


LINE = Line(Decimal("0.10"), Colour.RED)
MODEL = Model(at=datetime(2030, 1, 2, tzinfo=UTC), lines=[LINE], **{"odd-name": 1})


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (LINE, Line),
        ([MODEL], list[Model]),
        (MODEL, Model | None),
        (MODEL, Model | str),
        ([Cat(9), Dog()], list[Cat | Dog]),
        ([LINE, Refund(5)], list[Line | Refund]),
        ({Colour.RED: (date(2030, 1, 2), timedelta(hours=1))}, dict[Colour, tuple[date, timedelta]]),
        ({UUID(int=1), UUID(int=2)}, set[UUID]),
        ({1: "a"}, dict[int, str]),
        (["a", b"a"], list[str | bytes]),
        (["\ud800", "\0"], list[str]),
        ([2**80], list[int]),
        (Point(1.5), Point),
        (Path("a/b"), Path),
        (Size.SMALL, Size),
        (collections.deque([LINE]), collections.deque[Line]),
        (collections.Counter(a=2), collections.Counter[str]),
        (pydantic.HttpUrl("https://example.com/"), pydantic.HttpUrl),
        (MODEL.at, pydantic.AwareDatetime),
        ({"a": [1]}, pydantic.JsonValue),
        ({"item": MODEL}, Holder),
    ],
)
def test_an_annotation_rebuilds_the_value(value, annotation):
    revived = Values().decode(codec.encode(value, "it"), annotation)
    assert revived == value and type(revived) is type(value)


def test_a_union_whose_members_cannot_be_told_apart_is_not_guessed():
    @dataclass
    class Charge:
        cents: int

    with pytest.raises(Invalid, match="more than one member"):
        Values().decode(codec.encode(Refund(5), "it"), Charge | Refund)


def test_a_model_keeps_aliased_and_excluded_fields_and_knows_which_were_set():
    stored = codec.encode([Patch(cents=1200, hidden="x")], "it")
    [revived] = Values().decode(stored, list[Patch])
    assert (revived.cents, revived.hidden, revived.model_fields_set) == (1200, "x", {"cents", "hidden"})
    assert Values().decode(stored, typing.Any) == [{"cents": 1200, "hidden": "x", "email": None}]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_limits_are_refused_by_name():
    assert codec.decode(codec.encode([nested(199), b""], "it")) == [nested(199), b""]
    cycle = []
    cycle.append(cycle)
    for value, message in [
        (nested(201), "more than 200 deep"),
        (cycle, "contains itself"),
        ([["x" * 1000] * 1000] * 10**6, "over the limit of 16,777,216 bytes"),
        ({"user": [pydantic.SecretStr("x")]}, r"at \['user'\]\[0\]: a SecretStr is not data"),
    ]:
        with pytest.raises(Invalid, match=message):
            codec.encode(value, "it")


@pytest.mark.parametrize(
    ("part", "is_json"),
    [
        *((each, True) for each in ("é", "$5", 2**63 - 1, 0.5, None, True, [[]], {"a-b": 1, "é": {}})),
        *((each, False) for each in ("\ud800", 2**63, float("nan"), b"", (1,), {1: 2}, {"$map": 1}, {"\ud800": 1})),
    ],
    ids=ascii,
)
def test_the_short_way_takes_only_what_the_walk_would_store_alike(part, is_json):
    value = {"b": [part], "a": part}
    walked = codec.encode(collections.OrderedDict(value), "it")
    assert codec.encode_if_json(value, 1000) == (walked if is_json else None)
    assert codec.encode_if_json(value, len(walked) - 1) is None


def test_a_large_list_of_small_records_takes_the_short_way():
    records = [{"number": number, "text": "x" * 74} for number in range(100_000)]
    assert len(codec.encode_if_json(records, 2**24)) > 10**7
