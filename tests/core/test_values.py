"""A value comes back as it was, or is refused, or is warned of. What the release stored reads as it did."""

import collections
import dataclasses
import json
import os
import subprocess
import sys
import threading
import typing
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

import msgspec
import pydantic
import pytest

import surefoot
from surefoot import Invalid
from surefoot.core import codec
from surefoot.core.values import Values
from tests.support import release
from tests.support.samples import BERLIN, Sku, portrait, sample

LIMIT = 2**24
SEEDS = range(int(os.environ.get("SAMPLES", 300)))


def through(value, annotation, values=None):
    values = values or Values()
    return values.decode(values.encode_as(value, annotation, "the sample", LIMIT), annotation)


def test_an_exactly_annotated_value_comes_back_whole(caplog):
    for seed in SEEDS:
        annotation, value = sample(seed, loose=False)
        assert portrait(through(value, annotation)) == portrait(value), (seed, annotation)
        assert not caplog.text, (seed, annotation)


def test_any_other_value_comes_back_whole_or_is_named(caplog):
    outcomes = collections.Counter()
    for seed in SEEDS:
        annotation, value = sample(seed, loose=True)
        caplog.clear()
        try:
            is_whole, said = portrait(through(value, annotation)) == portrait(value), caplog.text
        except Invalid as error:
            is_whole, said = False, str(error)
        assert not said if is_whole else "the sample" in said or "does not fit" in said, (seed, annotation, said)
        outcomes[is_whole] += 1
    assert min(outcomes[True], outcomes[False]) > len(SEEDS) / 20


def test_a_worker_gives_an_effect_the_types_that_its_caller_did():
    for seed in SEEDS:
        annotation, value = sample(seed, loose=False)
        effect = definition_taking(annotation, "effect")
        arguments = effect.arguments((value,), {}, LIMIT)
        for each in (arguments, effect.revive_arguments(arguments.stored)):
            assert portrait(each.for_attempt(arguments.stored)[0][0]) == portrait(value), (seed, annotation)


def definition_taking(annotation, kind):
    def body(value):
        pass

    body.__annotations__ = {"value": annotation, "return": annotation}
    app = surefoot.App(":memory:")
    getattr(app, kind)(name="body")(body)
    return app._registry["body"]


IN_THE_RELEASE = """
import json, sys
from surefoot import Invalid
from surefoot.core import shapes
from surefoot.core.arguments import Parameters, fingerprint
from tests.support.samples import portrait, sample

parameters = Parameters("body", lambda value: None, ())
for seed in range(int(sys.argv[1])):
    annotation, value = sample(seed, loose=True)
    found = {"fingerprint": fingerprint(parameters.canonical({"value": value}, 2**24))}
    try:
        stored = shapes.storable_result(value, annotation, "it", 2**24)
        found |= {"stored": stored.decode(), "read": portrait(shapes.revive_result(stored, annotation))}
    except Invalid:
        pass
    print(json.dumps(found))
"""


def test_the_releases_fingerprints_hold_and_what_it_accepted_reads_the_same(tmp_path):
    command, env = [sys.executable, "-c", IN_THE_RELEASE, str(len(SEEDS))], os.environ | release.install(tmp_path)
    lines = subprocess.run(command, env=env, cwd=release.ROOT, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    assert sum(b'"stored"' in line for line in lines) > len(SEEDS) / 2
    for seed, then in zip(SEEDS, map(json.loads, lines), strict=True):
        annotation, value = sample(seed, loose=True)
        step = definition_taking(annotation, "step")
        assert step.arguments((value,), {}, LIMIT).fingerprint(1) == then["fingerprint"], seed
        if "stored" in then:
            assert portrait(step.decode_result(then["stored"].encode())) == then["read"], seed
            step.encode_result(value, LIMIT)


class Money:
    def __init__(self, amount):
        self.amount = amount

    def __eq__(self, other):
        return type(other) is Money and repr(self.amount) == repr(other.amount)


class Purse(pydantic.BaseModel, arbitrary_types_allowed=True):
    coins: dict[str, list[Money | None]]


@dataclass
class Bill:
    total: Money
    due: datetime


class Till(msgspec.Struct):
    bills: tuple[Bill, ...]


MONEY = Money(Decimal("1.50"))
BILL = Bill(MONEY, datetime(2027, 3, 27, 10, tzinfo=BERLIN))


def teach(app):
    app.codec(Money, encode=lambda money: {"amount": money.amount}, decode=lambda data: Money(Decimal(data["amount"])))


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (MONEY, Money),
        (MONEY, Money | dict | None),
        (Purse(coins={"a": [MONEY, None]}), Purse),
        (Till((BILL,)), Till),
        ({"a": [MONEY]}, typing.TypedDict("Holder", {"a": typing.Iterable[Money]})),
    ],
)
def test_a_codec_holds_wherever_its_type_is_nested(value, annotation, caplog):
    app = surefoot.App(":memory:")
    with pytest.raises(Invalid, match=r"a Money is not data.*app\.codec\(Money"):
        through(value, annotation, app._values)
    teach(app)
    assert through(value, annotation, app._values) == value and not caplog.text


def test_codecs_and_time_zones_hold_wherever_a_value_is_stored(app):
    teach(app)
    app.event("billed")(Bill)

    @app.projection(initial=[], checkpoint_every=1)
    def bills(so_far: list[Bill], event) -> list[Bill]:
        return [*so_far, event.data]

    @app.effect
    def pay(bill: Bill) -> Bill:
        return bill

    @app.workflow
    def flow(bill: Bill) -> list[Bill]:
        app.get("id").signal("bill", bill)
        app.stream("bills").append(bill)
        app.state("owed").set({"total": bill.total}, expect=0)
        stream = app.stream("bills")
        answer = surefoot.wait("bill", Bill, details=bill)
        return [pay(bill), pay.once("paid", bill), answer, stream.events()[0].data, *stream.project(bills).value]

    found = [*flow.run("id", BILL), *flow.get("id").result(), *app.stream("bills").project(bills).value]
    assert found == [BILL] * 11 and {(bill.due + timedelta(days=1)).isoformat() for bill in found} == {
        "2027-03-28T10:00:00+02:00"
    }
    assert app.state("owed").read().value == {"total": {"amount": "1.50"}}
    shown = {"total": {"amount": "1.50"}, "due": "2027-03-27T10:00:00+01:00"}
    assert app.get("id").describe()["arguments"] == {"bill": shown}


def test_a_faulty_codec_is_named():
    app = surefoot.App(":memory:")
    for kind, encode, message in [(dict, str, "not plain data"), (Money, None, "two functions")]:
        with pytest.raises(Invalid, match=message):
            app.codec(kind, encode=encode, decode=str)
    for encode, message in [(lambda money: 1 / 0, "codec of Money raised ZeroDiv"), (vars, "codec of Money decoded a")]:
        app.codec(Money, encode=encode, decode=dict)
        with pytest.raises(Invalid, match=message):
            through(MONEY, Money, app._values)


class Session(pydantic.BaseModel):
    user: str
    _turns: list[tuple[int, Decimal]] = []
    _lock: object = pydantic.PrivateAttr(default_factory=threading.Lock)
    _client: object = None


def test_private_attributes_that_are_data_are_kept_and_the_loss_of_others_is_reported(caplog):
    session = Session(user="a")
    session._turns.append((1, Decimal(2)))
    assert through(session, Session)._turns == [(1, Decimal(2))] and not caplog.text
    session._client = threading.Event()
    assert through(session, Session)._client is None and "at ._client, a Event comes back as a NoneType" in caplog.text


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=2)

    def dst(self, moment):
        return None


@dataclass
class Charge:
    cents: int


@dataclass
class Refund:
    cents: int


class Surcharge(Charge):
    pass


@pytest.mark.parametrize(
    ("value", "annotation", "warning"),
    [
        ({"at": datetime(2030, 1, 2, tzinfo=Summer())}, dict[str, datetime], "['at'], a datetime loses its time zone"),
        ([Surcharge(1)], list[Charge], "[0], a Surcharge comes back as a Charge"),
        ({"a": (1,)}, typing.Any, "['a'], a tuple comes back as a list"),
        (collections.defaultdict(lambda: 1), collections.defaultdict[str, int], "loses its default_factory"),
    ],
)
def test_what_cannot_be_kept_is_warned_of_once(value, annotation, warning, caplog):
    values = Values()
    for _ in range(2):
        through(value, annotation, values)
    assert len(caplog.messages) == 1 and warning in caplog.text and "Annotate" in caplog.text


def test_a_state_warns_once_of_a_type_that_it_makes_plain(app, caplog):
    for name in "ab":
        app.state(name).set({"price": Decimal(1)}, expect=0)
    assert len(caplog.messages) == 1 and "a Decimal comes back as plain data" in caplog.text


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ([Refund(5), Charge(5)], list[Charge | Refund]),
        (["1", Decimal(1)], list[str | Decimal]),
        ([[]], list[list[Charge] | collections.deque[int]]),
        ([Sku("a")], list[Sku]),
        ([Charge(1)], typing.Iterable[Charge]),
        (collections.defaultdict(list, a=[1]), collections.defaultdict[str, list[int]]),
    ],
)
def test_what_the_plain_form_could_not_tell_is_noted(value, annotation, caplog):
    assert repr(through(value, annotation)) == repr(value) and not caplog.text


class Strict(pydantic.BaseModel):
    tier: typing.Literal["a"]
    at: datetime | None = None


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Strict.model_construct(tier="b"), Strict),
        (Strict.model_construct(tier="b", at=BILL.due), Strict),
        ({"cents": "x"}, typing.TypedDict("Wanted", {"cents": int})),
        ({}, typing.TypedDict("Wanted", {"cents": int})),
        ([BILL.due] * 2, typing.Annotated[list[datetime], msgspec.Meta(max_length=1)]),
        ("ab", tuple[str, str]),
    ],
)
def test_a_programs_own_types_stay_strict(value, annotation):
    with pytest.raises(Invalid, match="does not fit"):
        through(value, annotation)


def test_a_signal_keeps_undeclared_keys_unless_its_run_is_older():
    answer = typing.TypedDict("answer", {"ok": bool})  # noqa: UP013
    read = [Values().decode(b'{"ok":true,"why":"x"}', answer, rules=rules) for rules in (1, 2)]
    assert read == [{"ok": True}, {"ok": True, "why": "x"}]


def test_a_zone_whose_rules_have_changed_keeps_the_instant():
    stored = b'{"$value":"2027-03-27T10:00:00+05:00","$with":{"zone":"Europe/Berlin"}}'
    assert Values().decode(stored, datetime).isoformat() == "2027-03-27T10:00:00+05:00"


def test_a_users_text_is_never_taken_for_notes():
    value = {"$with": {"zone": "x"}, "$value": '"$with":', 'a"$with': 1}
    stored = Values().encode(value, "it", LIMIT)
    assert not codec.has_notes(stored) and codec.decode(codec.without_notes(stored)) == value


@dataclass
class Receipt:
    id: str
    raw: Money


@dataclass
class Draft:
    raw: Money | None = None
    lines: list[Charge] = field(default_factory=list)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Money | None, r"a Money is not data.*app\.codec\(Money"),
        (dict[str, list[Receipt]], r"in Receipt\.raw, a Money is not data"),
        (Purse, r"in Purse\.coins, a Money is not data"),
        (pydantic.SecretStr, "a SecretStr is not data"),
        (typing.Iterator[int], "a Iterator is not data"),
        (dataclasses.make_dataclass("Lazy", [("a", "Missing")]), "annotations of Lazy cannot be resolved.*Missing"),
    ],
)
def test_an_effect_whose_result_could_not_be_stored_is_refused_unsent(annotation, message, sqlite_store):
    app, sent = surefoot.App(sqlite_store), []

    def pay():
        sent.append(1)

    pay.__annotations__ = {"return": annotation}
    with pytest.raises(Invalid, match=message):
        app.effect(pay).once("id")
    assert not sent


def test_an_effect_whose_result_might_be_stored_is_sent_with_a_warning(app, caplog):
    @app.effect
    def draft() -> Draft:
        return Draft()

    assert draft.once("id") == Draft() and "in Draft.raw, a Money is not data" in caplog.text


def test_a_deeply_shared_value_is_refused_and_previewed_without_being_unfolded():
    shared = [0]
    for _ in range(100):  # unfolding it would never end
        shared = [shared, shared]
    step = definition_taking(typing.Any, "step")
    for value in (shared, Charge(shared), Money(shared)):
        with pytest.raises(Invalid):
            step.encode_result(value, 2**62)
        assert len(step.preview_result(value)) < 2100
    assert step.capture(ValueError(shared)).message.startswith("[[[[")
