import dataclasses
import enum
from decimal import Decimal
from typing import Any, Literal

import pydantic
import pytest

from surefoot.core import json_schema, shapes


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Refund:
    """Prose is left out."""

    amount: Decimal
    colour: Colour
    note: str | None = None


class Reply(pydantic.BaseModel):
    text: str = pydantic.Field(alias="Text")
    refund: Refund | None = None
    parent: "Reply | None" = None


class Opaque:
    pass


def recorded(annotation):
    return json_schema.recorded(json_schema.of_type(annotation), shapes.json_kinds(annotation))


@pytest.mark.parametrize(
    ("annotation", "words", "good", "bad"),
    [
        (float, "a JSON number", [1, 1.5], ["1", True, None]),
        (Literal["a", "b"], 'one of "a", "b"', ["a"], ["c", True]),
        (Literal[0, 1], "one of 0, 1", [1], [True]),
        (Colour, 'one of "blue", "red"', ["red"], ["RED", False]),
        (Decimal, "a JSON string (decimal)", ["1.50", 2], [True]),
        (int | None, "a JSON integer or a JSON null", [1, None], [1.5]),
        (list[Colour], "a JSON array", [["red"]], [["green"], "red"]),
        (Refund, "a JSON object with amount, colour", [{"amount": "1", "colour": "red"}], [{"amount": "1"}, True]),
        (Reply, "a JSON object with text", [{"text": "a", "parent": {"text": "b"}}], [{"text": "a", "refund": {}}]),
    ],
)
def test_a_schema_agrees_with_its_type(annotation, words, good, bad):
    schema = recorded(annotation)
    assert json_schema.in_words(schema) == words
    assert [json_schema.fits(value, schema) for value in good + bad] == [True] * len(good) + [False] * len(bad)
    for value in good:
        shapes.shape(value, annotation)


def test_plain_types_store_nothing_and_no_type_stores_much():
    assert [len(json_schema.of_type(each)) for each in (Any, None, bool, str, dict)] == [0] * 5
    wide = dataclasses.make_dataclass("Wide", [(f"field_{number}", Refund) for number in range(300)])
    assert recorded(wide) == {"title": "Wide", "type": "object"}
    assert (recorded(Opaque), recorded(bytes), recorded(Any)) == ({"title": "Opaque"}, {"title": "bytes"}, {})
    assert "Prose" not in str(recorded(Refund))
