"""Decorated functions under patches, other decorators, reloads and lazy annotations."""

import asyncio
import functools
import importlib
import sys
import textwrap
from dataclasses import dataclass
from unittest import mock

import pytest

import surefoot
from surefoot import Invalid


@pytest.fixture
def app(sqlite_store):
    app = surefoot.App(sqlite_store)
    yield app
    app.close()


def test_patching_fn_replaces_the_body(app):
    @app.effect
    def wire() -> str:
        return "real"

    class Bank:
        @app.step
        async def rate(self) -> str:
            return "real"

    @app.workflow
    async def flow() -> list[str]:
        return [await wire.aio(), await Bank().rate()]

    with mock.patch.object(wire, "fn", lambda: "fake"), mock.patch.object(Bank.rate, "fn", return_value="mock"):
        assert (wire.once("a"), asyncio.run(flow.run("b"))) == ("fake", ["fake", "mock"])
    assert (wire.once("c"), asyncio.run(flow.run("d"))) == ("real", ["real", "real"])


def checked(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        raise PermissionError

    return wrapper


def test_going_past_a_decorator_that_is_stacked_above_is_warned_of(app, caplog):
    refund, flow = app.effect(name="refund")(lambda: "sent"), app.workflow(name="flow")(lambda: None)
    guarded, guarded_flow = checked(checked(refund)), checked(flow)
    assert refund.once("a") == "sent" and not caplog.text
    assert guarded.once("b") == asyncio.run(guarded.aio.once("c")) == "sent"
    guarded_flow.run("d"), guarded_flow.start("e")
    assert [message.split(" SKIPS ")[0] for message in caplog.messages] == [
        "refund.once",
        "refund.aio.once",
        "flow.run",
        "flow.start",
    ]
    assert "put it below @app.effect" in caplog.text


MODULE = """
from dataclasses import dataclass
from the_app import app

@app.event("added")
@dataclass
class Added:
    n: int

@app.upcast("old", version=1)
def newer(data):
    return data

@app.projection(initial=0)
def total(so_far, event):
    return so_far + event.data.n

@app.effect
def pay():
    return {answer!r}

@pay.lookup
def find():
    return None

@app.workflow
def process():
    app.stream("s").append(Added(1))
    return pay()
"""


def test_a_module_can_be_reloaded_but_two_cannot_share_a_name(app, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "the_app", mock.Mock(app=app))
    (tmp_path / "billing.py").write_text(MODULE.format(answer="first"))
    (tmp_path / "shipping.py").write_text("from the_app import app\n@app.workflow\ndef process(): ...")
    (tmp_path / "twice.py").write_text("from the_app import app\n" + "@app.workflow\ndef twice(): ...\n" * 2)
    billing = importlib.import_module("billing")
    assert billing.process.run("a") == "first"
    (tmp_path / "billing.py").write_text(MODULE.format(answer="second"))
    handle = importlib.reload(billing).process.start("b")
    del sys.modules["billing"]
    with app.worker():
        assert handle.result() == "second"
    assert app.stream("s").project(billing.total).value == 2
    for name in ("shipping", "twice"):
        with pytest.raises(Invalid, match="already has a function named"):
            importlib.import_module(name)


def test_a_local_class_may_name_another(app):
    @dataclass
    class Line:
        cents: int

    @dataclass
    class Order:
        lines: "list[Line]"
        parent: "Order | None" = None

    @app.effect
    def order() -> "Order":
        return Order([Line(1)], Order([]))

    assert order.once("id") == Order([Line(1)], Order([]))


def test_an_annotation_may_name_a_later_class_or_one_imported_for_type_checking(app):
    source = textwrap.dedent("""
        from dataclasses import dataclass

        def make_id(db: Connection, n: int) -> str:
            return f"count/{n}"

        @app.effect(ignore="db", id=make_id)
        def count(db: Connection, n: int) -> list[Later]:
            return [Later(n)]

        @app.effect
        def unknown() -> Connection:
            raise AssertionError("sent")

        @dataclass
        class Later:
            n: int
    """)
    # From Python 3.14, annotations are evaluated late without being asked to.
    postponed = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    names = {"app": app, "__name__": "builtins"}
    exec(postponed + source, names)
    assert names["count"](object(), 1) == [names["Later"](1)]
    with pytest.raises(Invalid, match=r"cannot be resolved.*Connection"):
        names["unknown"].once("id")


def test_a_call_without_an_id_is_refused_in_the_name_of_the_function(app):
    flow, pay = app.workflow(name="flow")(lambda cents: None), app.effect(name="pay")(lambda cents: None)
    for name, method in {"flow.run": flow.run, "flow.start": flow.start, "pay.once": pay.once}.items():
        with pytest.raises(TypeError, match=rf"^{name}\(\) missing .* 'id'"):
            method(cents=1)
