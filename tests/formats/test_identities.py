"""What identifies a stored call. Were any of this to change, unfinished runs would block, and effects get new keys."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import ip_address
from pathlib import PurePosixPath
from uuid import UUID

import msgspec
import pydantic
import pytest

import surefoot
from surefoot.core import chain, codec, failures, moves
from surefoot.core.arguments import fingerprint
from surefoot.core.events import Site


class Colour(enum.Enum):
    RED = 1


@dataclass
class Line:
    sku: str
    count: int = 1


class Tagged(msgspec.Struct, tag="card", rename="camel"):
    last_digits: str


class Order(pydantic.BaseModel):
    id: int
    note: str = ""


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([None, True, -(2**63), 2**63], '[null,true,-9223372036854775808,{"$int":"0x8000000000000000"}]'),
        ([1.0, -0.0, 0.1, 1e15, 1e16, 1e22, 1e-5, 1e-7], "[1.0,-0.0,0.1,1000000000000000.0,1e16,1e22,0.00001,1e-7]"),
        ([float("nan"), float("-inf")], '[{"$float":"nan"},{"$float":"-inf"}]'),
        ('é😀"\\/\n\x01\x7f\u2028', '"é😀\\"\\\\/\\n\\u0001\x7f\u2028"'),
        (["\ud800", b"\xff"], '[{"$str":"7aCA"},{"$bytes":"/w=="}]'),
        ({"b": 1, "é": 2, "B": 3, "a": {"z": 1, "y": 2}}, '{"B":3,"a":{"y":2,"z":1},"b":1,"é":2}'),
        ({10: "a", 9: "b", "$x": "c"}, '{"$map":[["$x","c"],[10,"a"],[9,"b"]]}'),
        ([{10, 9}, (2, 1)], "[[10,9],[2,1]]"),
        (datetime(2026, 1, 2, 3, 4, 5, 600, UTC), '"2026-01-02T03:04:05.000600Z"'),
        ([date(2026, 1, 2), time(3, 4), timedelta(1, 2.5)], '["2026-01-02","03:04:00","P1DT2.5S"]'),
        ([Decimal("12.50"), UUID(int=1)], '["12.50","00000000-0000-0000-0000-000000000001"]'),
        ([Colour.RED, PurePosixPath("a/b"), ip_address("::1")], '[1,"a/b","::1"]'),
        ([Line("a"), Tagged("42"), Order(id=1)], '[{"count":1,"sku":"a"},{"lastDigits":"42","type":"card"},{"id":1}]'),
    ],
)
def test_the_canonical_form_of_a_value(value, text):
    assert codec.encode(value, "it", canonical=True).decode() == text


def test_a_fingerprint_a_key_and_a_chain():
    app = surefoot.App(":memory:")
    app.effect(name="refund", ignore=["client"])(lambda self, order, cents, reason="", client=None: None)
    arguments = app._registry["refund"].arguments((object(), "o-7", 1200), {"client": object()}, 1000)
    canonical = b'{"cents":1200,"order":"o-7"}'
    assert arguments.fingerprint(1) == arguments.fingerprint(2) == fingerprint(canonical)
    assert fingerprint(canonical) == "5012a3a49c0cbf4faab21667ea7f54b1"
    site = Site("effect", "refund", fingerprint(canonical), 2)
    assert moves.call_key(moves.run_seed("store", "tenant", "run"), site) == "sf_dbba2601456f2b30d5459e752308f3f4"
    start = chain.origin(chain.Key("tenant", "run", "id"))
    assert chain.link_hash(start.hash, 1, b"{}").hex() == "5913f5fb9b30c723328ce30153e163a8"


def test_our_errors_are_stored_under_their_public_names():
    assert failures.capture(surefoot.NotApplied()).types[:2] == ["surefoot.NotApplied", "surefoot.Error"]
