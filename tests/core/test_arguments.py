"""What identifies a call, and what each attempt of it is given."""

import asyncio
import collections
import dataclasses
import threading
import types
import typing
from dataclasses import dataclass, field
from decimal import Decimal

import msgspec
import pydantic
import pytest

import surefoot
from surefoot import Blocked, Invalid, OutcomeUnknown
from surefoot.core import codec

LIMIT = 2**24


def defined(fn, kind="effect"):
    app = surefoot.App(":memory:")
    getattr(app, kind)(name="send")(fn)
    return app._registry["send"]


def fingerprint(value, rules=2):
    return defined(lambda value: None, "step").arguments((value,), {}, LIMIT).fingerprint(rules)


@dataclass
class Options:
    fast: bool = False


def counted():
    raise AssertionError("A factory may count, or read the clock, so a fingerprint must not call it.")


@pytest.mark.parametrize(
    ("hint", "default", "other"),
    [
        (bool, False, True),
        (Decimal, Decimal("0.0"), Decimal("0")),
        (typing.Literal["a", "b"], "a", "b"),
        (list[str], list, ["a"]),
        (list[str], lambda: ["en"], []),
        (Options, Options, Options(True)),
    ],
)
@pytest.mark.parametrize("style", ["dataclass", "struct", "array", "model"])
def test_a_new_field_at_its_default_changes_no_fingerprint(style, hint, default, other):
    how = {"default_factory" if callable(default) else "default": default}

    def order(*more):
        if style == "dataclass":
            return dataclasses.make_dataclass("Order", [("id", str), *[(name, hint, field(**how)) for name in more]])
        if style == "model":
            return pydantic.create_model("Order", id=str, **{name: (hint, pydantic.Field(**how)) for name in more})
        fields = [("id", str), *[(name, hint, msgspec.field(**how)) for name in more]]
        return msgspec.defstruct("Order", fields, array_like=style == "array")

    before, after = order(), order("new")
    assert fingerprint([before(id="o")]) == fingerprint([after(id="o")]) != fingerprint([after(id="o", new=other)])


def test_a_named_tuple_may_grow_a_tag_still_counts_and_no_factory_is_run():
    grown = collections.namedtuple("Point", "x y", defaults=[0])
    assert fingerprint(grown(1)) == fingerprint((1,)) != fingerprint(grown(1, 2))
    charge, refund = (dataclasses.make_dataclass(name, [("kind", typing.Literal[name], name)]) for name in "CR")
    assert fingerprint(charge()) != fingerprint(refund())
    ticket = dataclasses.make_dataclass("Ticket", [("n", int, field(default_factory=counted))])
    assert fingerprint(ticket(1)) != fingerprint(ticket(2))


def test_a_secret_is_stored_nowhere(sqlite_store, tmp_path):
    app, seen = surefoot.App(sqlite_store), []

    @app.effect
    def call(token: pydantic.SecretStr, path: str) -> str:
        seen.append(token.get_secret_value())
        return path

    @app.workflow
    def flow(token: pydantic.SecretStr) -> str:
        return call(token, "/a")

    assert flow.run("id", pydantic.SecretStr("hunter2")) == flow.run("id", pydantic.SecretStr("rotated")) == "/a"
    with pytest.raises(Invalid, match="could not supply 'token'"):
        flow.start("other", pydantic.SecretStr("hunter2"))
    with pytest.raises(Invalid, match="an argument of its own"):
        call.once("nested", [pydantic.SecretStr("hunter2")], "/a")
    assert seen == ["hunter2"] and not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_dict_that_is_reused_for_three_mails_goes_to_three_people(app):
    mailed = []

    @app.effect
    async def mail(message: dict) -> None:
        await filled.wait()
        mailed.append(message["to"])

    @app.workflow
    async def flow() -> None:
        message, tasks = {}, []
        for message["to"] in "abc":
            tasks.append(asyncio.create_task(mail(message)))
            await asyncio.sleep(0)
        filled.set()
        await asyncio.gather(*tasks)

    filled = asyncio.Event()
    asyncio.run(flow.run("id"))
    assert sorted(mailed) == ["a", "b", "c"]


@pytest.mark.parametrize("kind", ["step", "effect"])
def test_a_body_that_changes_its_arguments_does_not_change_the_next_attempts(app, kind):
    seen = []

    @getattr(app, kind)(retries=1, backoff=0)
    def send(lines: list[str]) -> None:
        seen.append(list(lines))
        lines.append("signature")
        if len(seen) == 1:
            raise surefoot.NotApplied

    app.workflow(lambda: send(["hello"])).run("id")
    assert seen == [["hello"], ["hello"]]


class Cart(pydantic.BaseModel, extra="allow"):
    items: list[int]
    _lock: object = pydantic.PrivateAttr(default_factory=threading.Lock)


@pytest.mark.parametrize(
    "hold",
    [
        lambda items: (items,),
        lambda items: collections.OrderedDict(a=items),
        lambda items: collections.defaultdict(list, a=items),
        lambda items: collections.deque([items], 3),
        lambda items: collections.UserDict(a=items),
        lambda items: types.MappingProxyType({"a": items}),
        lambda items: collections.namedtuple("Pair", "a")(items),
        lambda items: dataclasses.make_dataclass("Frozen", ["a"], frozen=True, slots=True)(items),
        lambda items: msgspec.defstruct("Frozen", ["a"], frozen=True)(items),
        lambda items: Cart.model_construct(items=items, more=items),
    ],
)
def test_arguments_are_copied_at_the_call_in_their_own_types(hold):
    items = [1]
    value = hold(items)
    before, arguments = repr(value), defined(lambda value: None).arguments((value,), {}, LIMIT)
    items.append(2)
    [given], _ = arguments.for_attempt(arguments.stored)
    assert repr(given) == before and type(given) is type(value)


def terms(style, cents):
    if style == "model":
        return pydantic.create_model("Terms", cents=(Decimal, Decimal(cents)))()
    return dataclasses.make_dataclass("Terms", [("cents", typing.Any, Decimal(cents))])()


@pytest.mark.parametrize("is_once", [False, True])
@pytest.mark.parametrize("style", ["dataclass", "model"])
def test_after_a_deploy_changes_defaults_a_resend_carries_what_the_intent_says(store, style, is_once):
    sent = []
    for cents in (100, 900):
        app = surefoot.App(store)

        @app.effect
        def pay(terms, cents=cents, fee=(Decimal(cents),)):
            sent.append((surefoot.current().key, type(terms).__name__, terms.cents, cents, fee))
            if len(sent) == 1:
                raise TimeoutError

        flow = app.workflow(name="flow")(lambda: pay(terms(style, cents)))  # noqa: B023
        send = (lambda id: pay.once(id, terms(style, cents))) if is_once else flow.run  # noqa: B023
        if cents == 100:
            with pytest.raises(OutcomeUnknown):
                send("id")
            app.get("id").resolve("not_applied")
        else:
            send("id")
        app.close()
    assert repr(sent[1]) == repr(sent[0]) and sent[0][2:] == (100, 100, (100,))


def test_nothing_is_sent_if_the_intents_arguments_cannot_be_rebuilt(store):
    sent = []

    def before(order, express=False):
        sent.append(order)
        raise TimeoutError

    for body, error, message in [
        (before, OutcomeUnknown, None),
        (lambda order: sent.append(order), Blocked, "express"),
    ]:
        app = surefoot.App(store)
        ship = app.effect(name="ship")(body)
        with pytest.raises(error, match=message):
            app.workflow(name="flow")(lambda: ship("o")).run("id")  # noqa: B023
        if body is before:
            app.get("id").resolve("not_applied")
        app.close()
    assert sent == ["o"]


def test_a_worker_does_not_send_a_dict_in_place_of_a_class_that_it_cannot_name():
    effect = defined(lambda options, when: None)
    [pair], _ = (
        defined(lambda x: None)
        .revive_arguments(defined(lambda x: None).arguments(((Decimal(1), {2}),), {}, LIMIT).stored)
        .for_attempt(None)
    )
    assert repr(pair) == "(Decimal('1'), {2})"
    with pytest.raises(Invalid, match="argument 'options' of send: it held a Options, and no annotation names"):
        effect.revive_arguments(effect.arguments((Options(), 1), {}, LIMIT).stored)


def test_a_class_may_be_renamed_between_an_intent_and_its_resend():
    renamed = dataclasses.make_dataclass("Choices", [("fast", bool)])

    def after(options: renamed): ...

    stored = defined(lambda options: None).arguments((Options(True),), {}, LIMIT).stored
    assert defined(after).revive_arguments(stored).for_attempt(stored) == ((renamed(True),), {})


def test_an_intent_with_no_notes_is_rebuilt_as_todays_types():
    """As the release wrote them."""
    for cents in (100, 900):
        recorded = codec.encode({"terms": terms("model", 100), "fee": Decimal(100), "n": 100}, "it")
        effect = defined(lambda terms, fee=Decimal(cents), n=cents: None)
        given, _ = effect.arguments((terms("model", cents),), {}, LIMIT).for_attempt(recorded)
        assert repr(given) == "(Terms(cents=Decimal('100')), Decimal('100'), 100)" and not given[0].model_fields_set
