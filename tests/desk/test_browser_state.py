"""A state's page and the playback around it, in Chromium."""

import contextlib
import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

import surefoot
from surefoot.cli import main
from surefoot.desk import Desk
from tests.support.desk import in_background
from tests.support.pages import button, choose, fact, position, region, scrub


def counted(app, changes, every=100):
    counter = app.state("counter", checkpoint_every=every)
    for _ in range(changes):
        counter.add("n", 1)
    return counter


def test_a_difference_is_the_real_change_however_large_the_value(app, page):
    state, filler = app.state("big"), {"text": "x" * 4000}
    state.set({"order": filler | {"city": "Åre"}, "essay": "y" * 4000 + " draft"}, expect=0)
    page.goto("#/stream?name=big")
    button(page, "Capture baseline").click()
    expect(region(page, "Baseline")).to_contain_text("The values are equal")
    state.set({"order": filler | {"city": "Oslo"}, "essay": "y" * 4000 + " final"}, expect=1)
    for panel in ("Difference", "Baseline"):
        table = region(page, panel).locator(".difference")
        expect(table.get_by_role("rowheader")).to_have_text(["essay", "order.city"])
        expect(table.get_by_role("cell")).to_have_text(
            [re.compile('^…y+ draft"'), re.compile('final"'), '"Åre"', '"Oslo"']
        )

    state.set({f"key-{number}": 10**30 for number in range(150)}, expect=2)
    expect(region(page, "Difference").get_by_role("rowheader")).to_have_count(150)
    assert "$int" not in page.locator("main").inner_text()
    button(page, "Compensate…").click()
    expect(page.get_by_role("dialog").get_by_role("cell", name=str(10**30))).to_have_count(150)


def test_damage_behind_a_checkpoint_gets_one_account_and_no_verdict_goes_stale(app, page, raw):
    counter = counted(app, 5, every=4)
    page.goto("#/stream?name=counter")
    expect(page.get_by_text("Verified: 5 events")).to_be_visible()
    counter.set({"n": 0}, expect=5)
    expect(page.get_by_text("Verified: 6 events")).to_be_visible()

    raw.alter_event("counter", 3)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Damaged:.*revision 3.*can still be read"))
    expect(page.get_by_role("heading", level=1)).to_have_text("counter damaged")
    expect(fact(page, "Status")).to_contain_text("in a damaged history")
    expect(fact(page, "Last change")).to_have_text("set")
    expect(page.locator(".chain b")).to_have_text(["add", "add", "unreadable", "add", "add", "set"])
    assert not re.search("Verified|blocked", page.locator("main").inner_text(), re.IGNORECASE)

    raw.sql("DELETE FROM streams WHERE name = 'counter'")
    expect(page.locator("main")).to_have_text(re.compile("^There is no stream 'counter'"))


def test_a_pruned_state_says_so_and_why_it_cannot_be_compensated(app, page, store):
    counted(app, 4, every=4)
    with contextlib.suppress(SystemExit):
        main(["prune", "counter", "--history", "--older-than", "0", "--store", store])
    page.goto("#/stream?name=counter")
    expect(page.get_by_text("pruned up to revision 4").first).to_be_visible()
    expect(button(page, "Compensate…")).to_be_disabled()
    expect(page.get_by_text(re.compile(r"It cannot be compensated now\. \w+"))).to_be_visible()


def test_a_page_outlasts_its_desk_and_meets_a_new_token_and_another_store(app, page, tmp_path):
    counted(app, 12)
    lab = page.context.new_page()
    with in_background(Desk(app)) as url:
        page.goto(url + "#/stream?name=counter")
        page.get_by_label("Notes").fill("about the first store")
        lab.goto(url + "#/lab?experiment=retry-guard")
        expect(position(lab)).to_be_visible()
    port = urlsplit(url).port
    scrub(page, 3)
    choose(lab, "Guard", "receipt")
    expect(page.get_by_text("Revision 3 could not be loaded")).to_be_visible()
    expect(fact(page, "Value")).to_have_count(0)
    expect(lab.get_by_role("alert")).to_contain_text("cannot be reached")
    with in_background(Desk(app), port=port):
        expect(fact(page, "Value")).to_have_text('{"n":3}')
        expect(position(lab)).to_have_text("Transition 0")

    with contextlib.closing(surefoot.App(tmp_path / "other.db")) as other:
        counted(other, 1)
        with in_background(Desk(other, token="a-token-of-some-length"), port=port):
            page.get_by_label("Token").fill("a-token-of-some-length")
            button(page, "Open the desk").click()
            expect(fact(page, "Value")).to_have_text('{"n":1}')
            expect(page.get_by_label("Notes")).to_have_value("")
    with in_background(Desk(app), port=port):
        expect(page.get_by_label("Notes")).to_have_value("about the first store")


def test_notes_from_two_tabs_and_from_the_first_release_are_all_kept(app, page):
    counted(app, 1)
    page.goto("")
    page.evaluate("""localStorage.setItem("surefoot.notes.state.default/counter", '"Old."')""")
    tabs, text = [page, page.context.new_page()], "Old."
    for tab in tabs:
        tab.goto("#/stream?name=counter")
        expect(tab.get_by_label("Notes")).to_have_value(text)
    for tab, more in zip(tabs, (" One.", " Two."), strict=True):
        expect(tab.get_by_label("Notes")).to_have_value(text)
        tab.get_by_label("Notes").press("End")
        tab.get_by_label("Notes").press_sequentially(more)
        text += more
    page.reload()
    expect(page.get_by_label("Notes")).to_have_value("Old. One. Two.")


def test_what_is_picked_or_playing_stays_in_view(app, page):
    counted(app, 60)
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto("#/stream?name=counter")
    page.get_by_role("button", name="revision 42").click()
    expect(page.locator(".chain .current")).to_contain_text("revision 42")
    expect(page.locator(".chain .current")).to_be_in_viewport(ratio=0.99)

    page.goto("#/lab?experiment=retry-guard")
    button(page, "2×").click()
    page.get_by_label("Id of the retry").focus()
    choose(page, "Id of the retry", "new")
    expect(page).to_have_url(re.compile("id=new"))
    expect(page.get_by_label("Id of the retry")).to_be_focused()
    expect(button(page, "2×")).to_have_attribute("aria-pressed", "true")
    button(page, "Play").click()
    while not page.locator(".box.active", has_text="Provider").count():
        button(page, "Next").click()
    expect(page.locator(".box.active", has_text="Provider")).to_be_in_viewport(ratio=0.9)
