"""The pages, in Chromium: the way through, playback and the lab."""

import json
import re
import signal
import threading

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import surefoot
from surefoot.desk import Desk, demo
from tests.support.desk import in_background
from tests.support.pages import button, choose, downloaded, fact, position, region, scrub
from tests.support.programs import PATIENCE, eventually
from tests.support.raw import Raw

AGENT = """
    app = surefoot.App()

    @app.effect
    def refund(order: str) -> str:
        return post("/refunds", order)["id"]

    @app.workflow
    def support(order: str) -> str:
        return "refunded as " + refund(order)

    if __name__ == "__main__":
        support.run("ticket-42", "order-7")
"""
# A headless browser never hides a tab by itself.
HIDE_THE_TAB = """
    Object.defineProperty(document, "hidden", { value: true });
    document.dispatchEvent(new Event("visibilitychange"));
"""


def test_a_killed_agent_shows_as_unknown_and_a_click_lets_it_finish_with_one_effect(app, page, programs, provider):
    page.goto("#/runs")
    expect(page.get_by_text("Nothing needs a person")).to_be_visible()
    provider.intercept = lambda moment, call: moment == "after apply" and (agent.kill() or True)
    agent = programs.start(programs.write(AGENT))
    assert agent.wait(PATIENCE) == -signal.SIGKILL
    provider.intercept = None

    row = page.get_by_role("link", name="ticket-42")
    expect(row).to_contain_text("unknown")
    expect(page.get_by_role("link", name="unknown 1")).to_be_visible()
    row.click()
    expect(region(page, "Needs a person")).to_contain_text("refund (call 1) may or may not have happened")
    expect(page.locator(".lane .crash")).to_have_count(1)
    programs.start("-m", "surefoot", "worker", "agent:app")
    button(page, "Resolve…").click()
    dialog = page.get_by_role("dialog")
    expect(button(dialog, "Resolve")).to_be_disabled()
    dialog.get_by_label("It was not applied").check()
    expect(dialog).to_contain_text(re.compile("order-7.*can send again.*refund"))
    dialog.get_by_label("It was applied").check()
    dialog.get_by_label("Result").fill("effect-1")
    dialog.get_by_label("Note").fill("seen in the provider's dashboard")
    button(dialog, "Resolve").click()

    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    expect(region(page, "Recent transitions")).to_contain_text("seen in the provider's dashboard")
    assert app.get("ticket-42").result() == "refunded as effect-1"
    assert (len(provider.effects), len(provider.calls)) == (1, 1)


def test_a_stalled_tool_appears_live_and_can_be_cancelled(app, page):
    over = threading.Event()

    @app.step(name="search", deadline=0.2)
    def search():
        surefoot.progress("first page", done=1, total=3)
        over.wait(2 * PATIENCE)

    page.goto("#/runs")
    expect(page.get_by_text("Nothing needs a person")).to_be_visible()
    run = app.workflow(name="research")(lambda: search()).start("research-1")
    with app.worker():
        try:
            page.get_by_role("link", name=re.compile("stalled.*research-1")).click()
            expect(fact(page, "State", "Worker inspector")).to_have_text("stalled")
            expect(fact(page, "Last report", "Worker inspector")).to_have_text("first page · 1 of 3")
            expect(region(page, "Product panel")).to_contain_text("Warning: search is making no progress")
            for kind in ("progress", "deadline", "stall"):
                expect(page.locator(f".lane .{kind}")).to_have_count(1)
            choose(page, "Update policy", "final")
            expect(region(page, "Product panel")).to_contain_text("Nothing has been published")
            button(page, "Cancel run…").click()
            button(page, "Cancel the run").click()
            expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
        finally:
            over.set()
    assert run.status() == "cancelled"


def test_approving_rejecting_and_retrying_by_keyboard(app, page):
    @app.effect(name="charge")
    def charge(cents):
        if surefoot.current().attempt == 1:
            raise surefoot.NotApplied("declined")

    @app.workflow
    def order():
        answers = [surefoot.wait("approve", bool), surefoot.wait("gift wrap", bool), surefoot.wait("account", int)]
        charge(4900)
        return answers

    def press(scope, name):
        expect(button(scope, name)).to_be_enabled()
        button(scope, name).press("Enter")

    run, dialog = order.start("order"), page.get_by_role("dialog")
    with app.worker():
        page.goto("#/run?id=order")
        for name, verb in (("approve", "Approve"), ("gift wrap", "Reject")):
            expect(region(page, "Needs a person")).to_contain_text(re.compile(f"'{name}#.' needs an answer"))
            press(region(page, "Needs a person"), verb)
            press(dialog, verb)
        press(page, "Answer…")
        dialog.get_by_label("Answer", exact=True).fill(str(2**62 + 1))
        press(dialog, "Answer")
        press(page, "Retry…")
        expect(dialog).to_contain_text(re.compile("can send again.*charge.*4900"))
        press(dialog, "Retry and allow a resend")
        expect(fact(page, "Result", "Record")).to_have_text(f"[true,false,{2**62 + 1}]")
    assert run.result() == [True, False, 2**62 + 1]


def test_the_retry_dialog_warns_of_an_undo_that_stays_applied(app, page):
    give_back, ship = app.effect(name="give_back")(lambda: None), app.step(name="ship")(lambda: 1 / 0)

    @app.workflow
    def order():
        try:
            ship()
        finally:
            give_back()

    with pytest.raises(ZeroDivisionError):
        order.run("order")
    page.goto("#/run?id=order")
    button(page, "Retry…").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("not undone.*give_back, call 2"))


def test_markup_in_stored_text_stays_text(app, page):
    markup = """<img src=x class=planted>"'&amp;</pre><script class=planted></script>#?/"""

    @app.step(name=markup)
    def step(text):
        surefoot.progress(text)
        return text

    @app.workflow(name=markup + "!")
    def flow(text):
        surefoot.wait(text, details=step(text))

    with app.using(tenant=markup):
        app.state(markup).set({markup: markup}, expect=0)
        run = flow.start(markup, markup)
    with app.worker():
        eventually(run.pending)
    page.goto("#/runs")
    page.get_by_role("link", name=markup).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(markup)
    expect(fact(page, "Arguments", "Record")).to_contain_text(json.dumps(markup))
    expect(region(page, "Product panel")).to_contain_text(f"{markup}: {markup}")
    region(page, "Timeline").get_by_role("button").first.click()
    button(page, "Approve").click()
    expect(page.get_by_role("dialog")).to_contain_text(markup)
    assert page.locator(".planted").count() == 0
    page.goto("#/streams")
    page.get_by_role("link", name=markup).click()
    expect(region(page, "Difference")).to_contain_text(markup)
    assert page.locator(".planted").count() == 0


def open_with_stopped_clock(page, address, first):
    page.clock.install(time=0)
    page.goto(address)
    expect(position(page)).to_have_text(first)
    page.clock.pause_at(10 * PATIENCE)


def after(page, seconds, shown):
    page.clock.run_for(round(seconds * 1000))
    assert position(page).text_content() == shown


def test_playing_pausing_stepping_and_speed(page):
    open_with_stopped_clock(page, "#/lab?experiment=state-replay&policy=add", "Transition 0")
    button(page, "Play").click()
    after(page, 2.9, "Transition 0")
    after(page, 0.2, "Transition 1")
    button(page, "Pause").click()
    after(page, 10, "Transition 1")
    button(page, "Next").click()
    after(page, 10, "Transition 2")

    button(page, "Play").click()
    after(page, 1.5, "Transition 2")
    button(page, "2×").click()  # half of the transition has passed, and the other half now takes 0.75 s
    after(page, 0.65, "Transition 2")
    after(page, 0.2, "Transition 3")
    for label, seconds in (("1×", 3), ("½×", 6), ("¼×", 12)):
        button(page, label).click()
        button(page, "Restart").click()
        expect(button(page, label)).to_have_attribute("aria-pressed", "true")
        button(page, "Play").click()
        after(page, seconds - 0.1, "Transition 0")
        after(page, 0.2, "Transition 1")
    expect(page.get_by_label("Write policy")).to_have_value("add")

    scrub(page, 5)
    after(page, 30, "Transition 5")
    button(page, "Play").click()
    page.evaluate(HIDE_THE_TAB)
    after(page, 30, "Transition 5")
    button(page, "Play").click()
    choose(page, "B adds", "5")
    after(page, 30, "Transition 0")
    expect(button(page, "Play")).to_be_visible()


def test_a_slow_tool_plays_in_modelled_time_and_is_stalled_with_a_fresh_heartbeat(page):
    open_with_stopped_clock(page, "#/lab?experiment=stalled-tool&tool=slow&deadline=15&updates=final", "0 s")
    for stop in ("5 s", "20 s"):
        button(page, "Next").click()
        expect(position(page)).to_have_text(stop)
    button(page, "Play").click()
    after(page, 5.1, "25 s")
    seen = {
        name: fact(page, name, "Worker inspector").text_content()
        for name in ("State", "Heartbeat age", "Progress age", "Work units")
    }
    assert list(seen.values()) == ["stalled", "0 s", "20 s", "0 of 2"]
    expect(region(page, "Product panel")).to_contain_text("The product says waiting")
    expect(page.locator(".lane .heartbeat")).to_have_count(5)
    assert "succeeded" not in page.content()
    after(page, 60, "60 s")
    expect(button(page, "Play")).to_be_visible()
    expect(fact(page, "Ended after")).to_have_text("33 s")


def test_a_lost_update_survives_recovery_and_a_missing_event_blocks_it(page):
    page.goto("#/lab?experiment=state-replay")
    expect(page.get_by_label("Retry stale intent")).to_be_enabled()
    choose(page, "Write policy", "last_wins")
    expect(page.get_by_label("Retry stale intent")).to_be_disabled()
    scrub(page, "end")
    for name, value in (
        ("Committed values", "1, 2, 3, 4"),
        ("Actual", "4 at revision 4"),
        ("Intended", "6"),
        ("Status", "recovered"),
    ):
        expect(fact(page, name)).to_have_text(value)

    for label, value in (("Write policy", "cas"), ("Checkpoint every", "5"), ("Delivery", "first_missing")):
        choose(page, label, value)
    scrub(page, 3)
    expect(position(page)).to_have_text("Transition 3")
    assert "blocked" not in page.content()
    exported = json.loads(downloaded(page, "Export JSON"))
    assert exported["inspected"] == exported["steps"][:4] != exported["steps"]
    assert [event["revision"] for event in exported["delivered_events"]] == [2, 3, 4]
    assert (exported["settings"]["delivery"], exported["final_snapshot"]["status"]) == ("first_missing", "blocked")
    assert "expected revision 1, got 2" in exported["recovery_error"]
    scrub(page, "end")
    expect(fact(page, "Actual")).to_have_text("0 at revision 0")
    expect(fact(page, "Recovery error")).to_contain_text("expected revision 1, got 2")


def test_durable_receipts_pay_twice_beside_a_baseline_with_notes_and_full_screen(page):
    def compared(name):
        return region(page, "Baseline").locator(f"th:text-is('{name}') ~ td")

    page.goto("#/lab?experiment=retry-guard&guard=receipt")
    scrub(page, "end")
    expect(fact(page, "Effects")).to_have_text("2")
    expect(fact(page, "Provider calls")).to_have_text("2")
    button(page, "Capture baseline").click()
    choose(page, "Guard", "surefoot")
    scrub(page, "end")
    expect(compared("Effects")).to_have_text(["2", "1"])
    expect(compared("Guard")).to_have_text(["Durable receipts", "Surefoot"])
    button(page, "Replace baseline").click()
    expect(compared("Effects")).to_have_text(["1", "1"])
    button(page, "Clear baseline").click()
    expect(compared("Effects")).to_have_count(0)

    page.get_by_label("Notes").fill("A receipt comes too late.")
    page.reload()
    expect(page.get_by_label("Notes")).to_have_value("A receipt comes too late.")
    assert re.search("Guard: Surefoot.*A receipt comes too late", downloaded(page, "Export notes"), re.S)

    for leave in (lambda: button(page, "Exit full screen").click(), lambda: page.keyboard.press("Escape")):
        button(page, "Full screen").click()
        page.wait_for_function("() => document.fullscreenElement !== null")
        assert region(page, "Playback").evaluate("element => element.offsetHeight === innerHeight")
        leave()
        page.wait_for_function("() => document.fullscreenElement === null")
        expect(button(page, "Full screen")).to_be_visible()
    expect(page.locator("[inert]")).to_have_count(0)


def test_a_stored_run_and_a_state_play_back_and_the_state_is_compensated(app, page):
    tell = app.step(name="tell")(lambda: "the ending")
    app.workflow(name="tale")(lambda: tell()).run("tale")
    page.goto("#/run?id=tale")
    expect(fact(page, "Status")).to_have_text("succeeded")
    button(page, "Restart").click()
    expect(fact(page, "Status")).to_have_text("queued")
    button(page, "Next").click()
    expect(fact(page, "Status")).to_have_text("running")
    assert not re.search("the ending|succeeded", page.content())
    exported = json.loads(downloaded(page, "Export JSON"))
    assert (len(exported["inspected"]), exported["final_snapshot"]["result"]) == (2, "the ending")
    button(page, "Live").click()
    expect(fact(page, "Status")).to_have_text("succeeded")

    counter = app.state("counter", checkpoint_every=2)
    for delta in (1, 2, 3):
        counter.add("n", delta)
    page.goto("#/stream?name=counter")
    expect(page.get_by_text("Verified: 3 events")).to_be_visible()
    expect(fact(page, "Checkpoints drawn")).to_have_text("2")
    page.get_by_role("button", name="revision 2").click()
    expect(fact(page, "Value")).to_have_text('{"n":3}')
    expect(region(page, "Difference").get_by_role("cell")).to_have_text(["1", "3"])
    expect(page.get_by_role("button", name="revision 3")).to_have_count(0)
    button(page, "Live").click()
    button(page, "Compensate…").click()
    expect(page.get_by_role("dialog").get_by_role("cell")).to_have_text(["6", "3"])
    button(page, "Compensate").click()
    expect(position(page)).to_have_text("Revision 4")
    assert counter.read().value == {"n": 3}


def test_damage_is_shown_as_blocked(app, store, page):
    app.workflow(name="flow")(lambda: None).run("hurt")
    app.state("torn").add("n", 1)
    for name, view in (("hurt", "run?id=hurt"), ("torn", "stream?name=torn")):
        Raw(store).delete_event(name, 1)
        page.goto("#/" + view)
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"{name} blocked")
        expect(page.get_by_role("alert").first).to_contain_text("revision 1")


def test_mounted_under_a_prefix_with_a_token_and_read_only(app, page):
    app.workflow(name="flow")(lambda: None).start("job")
    desk = Desk(app, token="a-token-of-some-length", read_only=True)
    with in_background(desk, Starlette(routes=[Mount("/ops/desk", desk)])) as url:
        page.goto(url + "ops/desk#/run?id=job")
        for token in ("a-wrong-token", "a-token-of-some-length"):
            page.get_by_label("Token").fill(token)
            button(page, "Open the desk").click()
            expect(page.get_by_text("That is not the token." if "wrong" in token else "read-only")).to_be_visible()
        expect(button(page, "Cancel run…")).to_be_disabled()
        app.get("job").cancel()
        expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_demo_fills_every_view_and_each_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    with demo.live_demo() as app, in_background(Desk(app)) as url:
        page.goto(url + "#/runs")
        statuses = page.get_by_role("list", name="Runs").locator(".badge")
        expect(statuses).to_contain_text(["unknown", "blocked", "stalled", "waiting", "running"])
        for view, shown, diagram in (
            ("overview", "refund may or may not have happened", None),
            ("runs?show=all", "renewal-88", None),
            ("run?id=ticket-4821", "may or may not have happened", "Timeline diagram"),
            ("streams", "inventory", None),
            ("stream?name=refund-budget", "undoes 7", "Revisions diagram"),
            ("lab", "What it does not prove", "Experiment diagram"),
        ):
            page.goto(f"{url}#/{view}")
            expect(page.get_by_text(shown).first).to_be_visible()
            if diagram:
                assert page.get_by_label(diagram).evaluate("element => element.scrollWidth > element.clientWidth")
            assert page.evaluate("document.documentElement.scrollWidth") == 360, view
