"""A run's page, in Chromium: its advice, its forms and its relatives."""

import contextlib
import dataclasses
import enum
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import msgspec
import pytest
from playwright.sync_api import expect

import surefoot
from surefoot.core import chain
from surefoot.desk import Desk
from surefoot.store import open_store
from surefoot.store.contract import Append
from surefoot.testing import virtual_clock
from tests.support.desk import in_background
from tests.support.pages import button, fact, region
from tests.support.programs import eventually, is_suspended


@dataclasses.dataclass
class Receipt:
    id: str
    cents: int
    note: str | None = None


class Carrier(enum.Enum):
    POST = "post"
    COURIER = "courier"


@pytest.fixture
def pay(app):
    @app.effect(name="pay")
    def pay(invoice: str) -> Receipt:
        raise TimeoutError

    return pay


def needs(page):
    return region(page, "Needs a person")


def suspend(app, *handles):
    with app.worker():
        eventually(lambda: all(map(is_suspended, handles)))


def test_an_unknown_effect_shows_when_its_latest_attempt_was_sent(app, page, pay):
    with virtual_clock() as clock:
        for _ in range(2):
            with contextlib.suppress(surefoot.NotFound):
                app.get("twice").resolve("not_applied")
            clock.advance(7200)
            with pytest.raises(surefoot.OutcomeUnknown):
                pay.once("twice", "inv-1")
    first, second = (each["began"] for each in app.get("twice").describe()["calls"][0]["attempts"])
    assert app.get("twice").pending()[0].since == second > first + 7000
    page.goto("#/run?id=twice")
    times = "(times) => times.map((each) => new Date(each * 1000).toLocaleTimeString([], { timeStyle: 'long' }))"
    latest, earlier = map(re.escape, page.evaluate(times, [second, first]))
    expect(fact(page, "Sent", "Needs a person")).to_have_text(re.compile(f"{latest} attempt 2.*{earlier} attempt 1"))


def test_resolving_names_the_call_and_asks_for_its_result_in_a_form(app, page, pay):
    flow = app.workflow(name="flow")(lambda: [pay("inv-1"), pay("inv-2")][1].cents)
    with pytest.raises(surefoot.OutcomeUnknown):
        flow.run("r")
    app.get("r").resolve("applied", result=Receipt("re_1", 1))
    with pytest.raises(surefoot.OutcomeUnknown):
        flow.run("r")
    page.goto("#/run?id=r")
    button(page, "Resolve…").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(rf"pay \(call 2\).*inv-2.*{app.get('r').pending()[0].key}"))
    dialog.get_by_label("It was applied").check()
    for id, cents, complaint in (
        ("", "", "result is required"),
        (" ", " ", "result is required"),
        ("007", "", "cents is required"),
        ("007", "12.5", "cents must be a whole number"),
    ):
        dialog.get_by_label("id", exact=True).fill(id)
        dialog.get_by_label("cents").fill(cents)
        button(dialog, "Resolve").click()
        expect(dialog.get_by_role("alert")).to_contain_text(complaint)
    dialog.get_by_label("cents").fill(str(10**22 + 1))
    button(dialog, "Resolve").click()
    expect(needs(page)).to_have_count(0)
    assert flow.run("r") == 10**22 + 1
    expect(fact(page, "Result", "Record")).to_have_text(str(10**22 + 1))
    assert "$int" not in page.locator("main").inner_text()


def test_each_wait_gets_a_form_for_its_type(app, page):
    kinds = {"size": Literal["S", "L"], "carrier": Carrier, "price": Decimal, "receipt": Receipt, "name": str}
    got = {}

    @app.workflow
    def order():
        got.update({name: surefoot.wait(name, kind) for name, kind in kinds.items()})
        got.update(untyped=surefoot.wait("untyped"), day=surefoot.wait("day", datetime))

    run, dialog = order.start("order"), page.get_by_role("dialog")

    def opened(name):
        expect(needs(page)).to_contain_text(f"'{name}#")
        expect(button(page, "Approve")).to_have_count(int(name == "untyped"))
        button(page, "Answer…").click()
        return dialog.locator("select, input, textarea")

    with app.worker():
        page.goto("#/run?id=order")
        for name, choice in (("size", "L"), ("carrier", "courier")):
            opened(name).select_option(label=choice)
            button(dialog, "Answer").click()
        typed = {"price": ["12.50"], "receipt": ["re_1", "5"], "name": ['Ann "A"'], "untyped": ["42"], "day": ["soon"]}
        for name, texts in typed.items():
            fields = opened(name)
            for index, text in enumerate(texts):
                fields.nth(index).fill(text)
            button(dialog, "Answer").click()
        expect(needs(page)).to_contain_text(re.compile('The answer "soon" from .* was set aside'))
        opened("day")
        button(dialog, "Enter JSON").click()
        dialog.get_by_label("Answer (JSON)").fill('"2026-03-14T09:30:00Z"')
        button(dialog, "Answer").click()
        run.result()
    day = datetime(2026, 3, 14, 9, 30, tzinfo=UTC)
    assert list(got.values()) == ["L", Carrier.COURIER, Decimal("12.50"), Receipt("re_1", 5), 'Ann "A"', "42", day]


def test_a_dialog_left_open_cannot_approve_the_next_request(app, page):
    flow = app.workflow(name="flow")(lambda: [surefoot.approval("pay", details=cents) for cents in (100, 9_000_000)])
    run, dialog = flow.start("r"), page.get_by_role("dialog")
    with app.worker():
        page.goto("#/run?id=r")
        button(page, "Approve").click()
        run.signal("pay#1", True)
        expect(page.get_by_text("The approval 'pay#2' needs an answer")).to_be_attached()
        button(dialog, "Approve").click()
        expect(dialog).to_contain_text(re.compile("100.*is over"))
        button(dialog, "Go back").click()
        button(page, "Reject").click()
        button(dialog, "Reject").click()
        assert run.result() == [True, False]


def test_a_newer_releases_run_is_shown_as_that_and_offers_no_action(app, page, store):
    app.workflow(name="flow")(lambda: None).start("r")
    key = chain.Key("default", "run", "r")
    with contextlib.closing(open_store(store)) as opened:
        link = opened.read(lambda reader: reader.heads([key]))[key].link
        records = chain.seal(link, [chain.Envelope("run.teleported", 0.0, 1, msgspec.Raw(b"{}"))])
        opened.append([Append(key, "run", link, records)])
    page.goto("#/run?id=r")
    expect(page.get_by_text("A newer release of Surefoot wrote this run")).to_be_visible()
    expect(button(page, "Cancel run…")).to_have_count(0)


def test_a_wait_that_has_timed_out_offers_no_answer(app, page):
    run = app.workflow(name="flow")(lambda: surefoot.wait("go", bool, timeout=3600)).start("late")
    suspend(app, run)
    page.goto("#/run?id=late")
    expect(button(page, "Approve")).to_be_visible()
    with virtual_clock() as clock, contextlib.closing(surefoot.App(app._place().address)) as later:
        clock.advance(7200)
        with in_background(Desk(later)) as url:
            page.goto(url + "#/run?id=late")
            expect(needs(page)).to_contain_text("has timed out")
            expect(needs(page).get_by_role("button")).to_have_count(0)


def test_a_recheck_says_what_it_may_send_and_adopts_a_receipt(app, page):
    sent, found = [], []

    @app.effect(name="mail")
    def mail() -> str:
        sent.append("mail")
        raise TimeoutError

    mail.lookup(settle=0)(lambda: found[0] if found else None)
    with pytest.raises(surefoot.OutcomeUnknown):
        mail.once("r")
    found.append("m-1")
    page.goto("#/run?id=r")
    button(page, "Recheck…").click()
    expect(page.get_by_role("dialog")).to_contain_text('sends mail (call 1) again if its lookup says "not applied"')
    button(page, "Recheck").click()
    expect(needs(page)).to_contain_text("A recheck has been asked for. It waits for a worker")
    with app.worker():
        expect(fact(page, "Result", "Record")).to_have_text('"m-1"')
    assert sent == ["mail"]


def test_a_waiting_run_is_rewound_at_a_call_and_another_payment_is_shown_beside_the_first(app, page):
    amounts, paid = [500, 700], []
    think = app.step(name="think")(lambda: amounts.pop(0))
    refund = app.effect(name="refund")(lambda cents, to: paid.append(cents))
    flow = app.workflow(name="flow")(lambda: [refund(think(), "<b>"), surefoot.wait("a"), surefoot.wait("b")])
    run, dialog = flow.start("r"), page.get_by_role("dialog")
    suspend(app, run)
    page.goto("#/run?id=r")
    expect(button(page, "Rewind…")).to_be_visible()
    expect(button(page, "Undo…")).to_have_count(0)
    page.get_by_role("button", name="step 1").click()
    button(page, "Rewind to before this…").click()
    expect(dialog.get_by_role("list", name="Asked again")).to_have_text("the wait 'a'")
    run.signal("a", "yes")
    suspend(app, run)
    button(dialog, "Rewind").click()
    expect(dialog.get_by_role("alert")).to_contain_text("has changed since you looked")
    expect(dialog.get_by_role("list", name="Asked again")).to_contain_text('its answer "yes" is set aside')
    button(dialog, "Rewind").click()
    expect(dialog).to_have_count(0)
    with app.worker():
        expect(needs(page)).to_contain_text("The approval 'rewound#")
        button(page, "Approve").click()
        for scope in (needs(page), dialog):
            expect(scope.get_by_label("Already applied")).to_contain_text('refund({"cents":500,"to":"<b>"})')
            expect(scope.get_by_label("New, and not sent yet")).to_contain_text('refund({"cents":700,"to":"<b>"})')
        assert paid == [500]
        button(dialog, "Approve and send").click()
        expect(needs(page)).to_contain_text("The wait 'a#")
    assert paid == [500, 700]


def test_a_cancelled_undo_goes_on_and_asks_for_a_missing_receipt(app, page):
    receipts, dialog = [], page.get_by_role("dialog")

    @app.effect(name="book")
    def book() -> str:
        raise TimeoutError

    book.undo(name="unbook")(lambda booking: receipts.append(booking))
    with pytest.raises(surefoot.OutcomeUnknown):
        book.once("trip")
    app.get("trip").resolve("applied")
    app.get("trip").undo().cancel()
    page.goto("#/run?id=surefoot.undo%2Ftrip")
    button(page, "Retry…").click()
    expect(dialog).to_contain_text("The undo sends each reversal that has not been made.")
    button(dialog, "Retry").click()
    with app.worker():
        button(page, "Supply a result…").click()
        dialog.get_by_label("Result").fill("B-1")
        button(dialog, "Resolve").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    assert receipts == ["B-1"]


def test_an_undo_is_previewed_and_each_refused_reversal_is_settled_its_own_way(app, page):
    tried, dialog = [], page.get_by_role("dialog")
    book = app.effect(name="book")(lambda what: what.upper())
    mail = app.effect(name="mail")(lambda: None)
    tool = app.step(name="tool")(lambda: mail.once("mail"))

    @book.undo(name="unbook")
    def unbook(booking, what) -> None:
        tried.append(what)
        if tried.count(what) == 1:
            raise surefoot.NotApplied("closed")

    app.workflow(name="trip")(lambda: [*map(book, ("flight", "hotel", "car")), tool()]).run("trip")
    page.goto("#/run?id=trip")
    button(page, "Undo…").click()
    order = dialog.get_by_role("list", name="Reversed once, in this order").get_by_role("listitem")
    expect(order).to_contain_text(["car", "hotel", "flight"])
    expect(dialog.get_by_role("list", name="Left applied")).to_have_text("mail({}) in run 'mail': it has no undo")
    button(dialog, "Undo the run").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("surefoot.undo/trip")
    with app.worker():
        for what, opener, verb in (
            ("car", "Retry…", "Retry and allow a resend"),
            ("hotel", "Resolve as applied…", "Resolve"),
            ("flight", "Resolve as failed…", "Leave it applied"),
        ):
            expect(needs(page)).to_contain_text(re.compile(f"was refused.*{what}.*closed", re.DOTALL))
            expect(region(page, "Still applied")).to_contain_text(what)
            button(page, opener).click()
            button(dialog, verb).click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    assert tried == ["car", "car", "hotel", "flight"]
    expect(region(page, "Still applied").get_by_role("listitem")).to_contain_text(["mail", "flight"])
    expect(region(page, "Still applied").get_by_role("listitem")).to_have_count(2)
    expect(button(page, "Undo…")).to_have_count(0)

    page.get_by_text("This is the undo of run").get_by_role("link", name="trip").click()
    expect(page.get_by_text(re.compile("^Its undo is run")).get_by_role("link")).to_have_text("surefoot.undo/trip")
    expect(page.get_by_text(re.compile("^Its undo is run"))).to_contain_text(
        re.compile("succeeded.*still applied: .*flight")
    )
    tree = region(page, "Parent and children").get_by_role("listitem")
    expect(tree).to_contain_text(["trip", "mail · called from a body", "trip.undo · its undo", "unbook"])
    expect(button(page, "Undo…")).to_have_count(0)
    page.get_by_role("link", name="mail").click()
    expect(tree).to_contain_text(["trip", "mail"])
    expect(tree).to_have_count(2)


def test_a_family_is_a_tree_and_a_childs_wait_is_answered_from_its_parent(app, page, serve):
    leaf = app.workflow(name="leaf")(lambda: surefoot.wait("go", bool))
    note = app.effect(name="note")(lambda: None)

    @app.workflow(name="middle")
    def middle():
        with app.using(tenant="other"):
            note.once("abroad")
        return leaf.run("leaf")

    top = app.workflow(name="top")(lambda: middle.run("middle")).start("top")
    suspend(app, top)
    tree = region(page, "Parent and children").get_by_role("listitem")
    page.goto(f"{serve(tenant='default').base_url}#/run?id=top")
    expect(tree).to_contain_text(["top", "middle", "abroad in tenant 'other'", "leaf"])
    expect(page.get_by_role("link", name="abroad")).to_have_count(0)
    page.goto("#/run?id=leaf")
    expect(tree).to_contain_text(["top", "middle", "leaf"])
    page.get_by_role("link", name="top").click()
    expect(tree).to_contain_text(["top", "middle", "succeeded", "leaf"])
    assert [each.get_attribute("aria-level") for each in tree.all()] == ["1", "2", "3", "3"]
    expect(page.get_by_text("It waits on another run").get_by_role("link")).to_have_text(["middle", "leaf"])
    button(page, "Approve").click()
    button(page.get_by_role("dialog"), "Approve").click()
    with app.worker():
        assert top.result() is True


def test_a_cancelled_run_says_what_stays_applied_and_who_settled_it_long_ago(app, page, pay):
    count = app.step(name="count")(lambda number: number)
    flow = app.workflow(name="flow")(lambda: [pay("inv-1"), *map(count, range(60)), surefoot.wait("go")])
    with pytest.raises(surefoot.OutcomeUnknown):
        flow.run("r")
    app.get("r").resolve("applied", by="ada", note="seen at the bank")
    suspend(app, app.get("r"))
    app.get("r").cancel(by="bo")
    page.goto("#/run?id=r")
    expect(region(page, "After the cancel")).to_contain_text("Applied, and not undone: pay (call 1)")
    expect(region(page, "Decisions").get_by_role("listitem")).to_contain_text(
        ["Cancel requested by bo", re.compile("resolved as applied by ada.*seen at the bank")]
    )


def test_a_budget_shows_what_was_spent_and_is_granted_from_the_page(app, page):
    think = app.step(name="think")(lambda turn: surefoot.spend(tokens=1200))
    run = app.workflow(name="agent", budget={"tokens": 2000})(lambda: [think(turn) for turn in range(3)]).start("r")
    with app.worker():
        page.goto("#/run?id=r")
        expect(page.get_by_text("Yes grants another 2,000 tokens")).to_be_visible()
        expect(page.get_by_text("2,400 of 2,000 tokens used")).to_be_visible()
        button(page, "Approve").click()
        button(page.get_by_role("dialog"), "Approve").click()
        run.result()
    page.goto("#/overview")
    expect(region(page, "Spent")).to_contain_text("agent: 3,600 tokens")
