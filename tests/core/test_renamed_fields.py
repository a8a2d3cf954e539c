"""Stored values that are read by a later version of their class."""

import dataclasses

import msgspec
import pydantic
import pytest

from surefoot.core.values import Values


class Model(pydantic.BaseModel):
    amount: int = 0


class Aliased(pydantic.BaseModel, populate_by_name=True):
    amount: int = pydantic.Field(0, alias="cents")


@dataclasses.dataclass
class Data:
    amount: int = 0


class Struct(msgspec.Struct):
    amount: int = 0


@pytest.mark.parametrize("kind", [Model, Data, Struct])
def test_a_renamed_field_that_takes_its_default_is_warned_of_once(kind, caplog):
    values = Values()
    for _ in range(2):
        assert values.decode(b'{"lines":[{"cents":5}]}', dict[str, list[kind]]) == {"lines": [kind()]}
    [message] = caplog.messages
    assert "'cents', which is dropped" in message and "'amount', which takes its default" in message


@pytest.mark.parametrize(
    ("kind", "stored"),
    [(Model, b"{}"), (Data, b'{"amount":5,"removed":1}'), (Aliased, b'{"cents":5}'), (Aliased, b'{"amount":5}')],
)
def test_adding_removing_or_aliasing_a_field_is_quiet(kind, stored, caplog):
    assert isinstance(Values().decode(stored, kind), kind)
    assert caplog.messages == []
