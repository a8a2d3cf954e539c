import io

import pytest

import surefoot
from tests.support.programs import PATIENCE


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.mark.parametrize("command", [("undo", "r"), ("rewind", "r", 1)], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("stdin", "typed", "options", "acts"),
    [
        (Terminal, "y\n", (), True),
        (Terminal, "n\n", (), False),
        (Terminal, "", (), False),
        (Terminal, "y\n", ("--json",), False),
        (io.StringIO, "y\n", (), False),
        (io.StringIO, "", ("--yes",), True),
    ],
)
def test_going_back_needs_a_yes(cli, app, monkeypatch, command, stdin, typed, options, acts):
    pay = app.effect(name="pay")(lambda: "paid")
    with pytest.raises(ZeroDivisionError):
        app.workflow(name="flow")(lambda: (pay(), 1 / 0)).run("r")
    before = app.get("r").describe()
    monkeypatch.setattr("sys.stdin", stdin(typed))
    said = cli(*command, *options)
    assert (said.code, app.get("r").describe() != before) == (0 if acts else 2, acts)
    assert "pay({})" in said.err


@pytest.mark.parametrize(
    ("window", "has_lookup", "is_cancelled", "words"),
    [
        (None, False, False, "had neither a dedupe_window nor a lookup"),
        (60, False, True, "had no lookup, and its run is cancelled"),
        (60, True, True, "only asks the lookup of pay (call 1), and sends nothing"),
        (60, False, False, "sends pay (call 1) again under its key"),
    ],
)
def test_recheck_says_what_it_can_do_for_the_effect(cli, app, window, has_lookup, is_cancelled, words):
    @app.effect(name="pay", dedupe_window=window, backoff=0)
    def pay():
        raise TimeoutError

    if has_lookup:
        pay.lookup(lambda: None)
    with pytest.raises(surefoot.OutcomeUnknown):
        app.workflow(name="flow")(lambda: pay.once("paid")).run("r")
    if is_cancelled:
        app.get("r").cancel()
    assert words in cli("recheck", "--workflow", "flow").out
    assert words in cli("recheck", "r").out


def test_show_says_why_a_retry_would_be_refused(cli, app):
    pay = app.effect(name="pay")(lambda: "paid")
    with pytest.raises(ZeroDivisionError):
        app.workflow(name="flow")(lambda: (pay.once("paid"), 1 / 0)).run("r")
    app.get("paid").undo()
    assert "has the result of run 'paid', which was undone" in cli("show", "r").out


def test_the_preview_does_not_promise_to_leave_an_effect_whose_undo_was_declared_later(cli, app):
    reversed_ = []
    pay = app.effect(name="pay")(lambda: "paid")
    app.workflow(name="flow")(lambda: pay()).run("r")
    pay.undo(name="refund")(lambda receipt: reversed_.append(receipt))
    title, line = cli("undo", "r", "--yes").err.splitlines()
    assert "reversed if the code has been given one" in title and "pay({})" in line
    with app.worker():
        app.get("surefoot.undo/r").result(PATIENCE)
    assert reversed_ == ["paid"]
    header, *rows = cli("runs").out.splitlines()[:4]
    assert {row.index("succeeded") for row in rows} == {header.index("STATUS")}
