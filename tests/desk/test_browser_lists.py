"""The overview, the list of runs and the actions on many, in Chromium, and a night on call by each way in."""

import contextlib
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import surefoot
from surefoot.desk import Desk
from tests.support.desk import in_background
from tests.support.pages import button, choose, region

TOKEN = "a-token-of-some-length"


@pytest.fixture
def bank(app):
    """`bank.park` leaves payments unknown. `bank.sent` counts each one's sends."""

    sent = Counter()

    def park(flow, *ids):
        for id in ids:
            with contextlib.suppress(surefoot.OutcomeUnknown):
                flow.run(id, id)

    @app.effect(name="pay")
    def pay(invoice: str) -> str:
        sent[invoice] += 1
        if surefoot.current().attempt == 1:
            raise TimeoutError
        return "paid"

    settle, other = (app.workflow(name=name)(lambda invoice: pay(invoice)) for name in ("settle", "other"))
    return SimpleNamespace(sent=sent, park=park, settle=settle, other=other)


def rows(page):
    return page.get_by_role("list", name="Runs").get_by_role("link")


@pytest.mark.parametrize(
    ("kind", "way", "many"),
    [
        ("sqlite_store", "open", 200),
        ("postgres_store", "token", 200),
        ("postgres_store", "tenant", 3),
        ("sqlite_store", "mounted", 3),
    ],
)
class TestANightOnCall:
    @pytest.fixture
    def store(self, request, kind):
        return request.getfixturevalue(kind)

    @pytest.fixture
    def url(self, app, page, way):
        """Of a desk that the page has been let into."""
        options = {"token": {"token": TOKEN}, "tenant": {"tenant": "default"}, "mounted": {"identify": lambda _: "ada"}}
        app.runs()
        desk = Desk(app, **options.get(way, {}))
        with in_background(desk, Starlette(routes=[Mount("/ops", desk)]) if way == "mounted" else None) as root:
            url = root + "ops/" * (way == "mounted")
            page.goto(url)
            if way == "token":
                page.get_by_label("Token").fill(TOKEN)
                button(page, "Open the desk").click()
            yield url

    def test_an_outage_a_failed_run_and_a_blocked_run_are_sorted_out(self, app, page, url, bank, way, many):
        """One test, since a desk and a tab for each part would treble its time."""
        self.settle_by_label(app, page, bank, way, many)
        self.rewind_a_failed_run(app, page, url, way)
        self.mend_a_blocked_run(app, page, url)

    def settle_by_label(self, app, page, bank, way, many):
        ids = [f"inv-{number}" for number in range(many)]
        with app.using(labels={"batch": "night"}):
            bank.park(bank.settle, *ids)
        with app.using(labels={"batch": "day"}):
            bank.park(bank.settle, "unrelated")
        with app.using(tenant="europe", labels={"batch": "night" if way == "tenant" else "day"}):
            bank.park(bank.settle, "abroad")
        seen = many + 1 + (way != "tenant")
        page.get_by_role("link", name=re.compile(f"{seen} runs of settle.*pay may or may not.*since")).click()
        page.get_by_role("searchbox").fill("batch=night")
        expect(page.get_by_role("link", name=f"unknown {many}")).to_be_visible()
        button(page, "Resolve all…").click()
        dialog = page.get_by_role("dialog")
        expect(dialog.get_by_role("list", name="Listed").get_by_role("listitem")).to_have_count(many)
        dialog.get_by_label("It was applied").check()
        expect(button(dialog, f"Resolve {many}")).to_be_disabled()  # until giving None is agreed to

        app.get("inv-1").resolve("applied", result="by hand")
        with app.using(labels={"batch": "night"}):
            bank.park(bank.settle, "late")
        dialog.get_by_label("It was not applied").check()
        button(dialog, f"Resolve {many} and allow resends").click()
        expect(page.get_by_role("status")).to_contain_text(
            re.compile(f"Resolved {many - 1} of {many} effects.*Skipped inv-1: It has changed")
        )
        expect(rows(page)).to_have_text([re.compile("late")])
        assert Counter(bank.settle.run(id, id) for id in ids) == {"paid": many - 1, "by hand": 1}
        assert bank.sent == dict.fromkeys(ids, 2) | dict.fromkeys(("inv-1", "late", "unrelated", "abroad"), 1)
        [settled] = app.get("inv-0").describe()["calls"][0]["settlements"]
        assert (settled["by"] == "ada") == (way == "mounted")

    def rewind_a_failed_run(self, app, page, url, way):
        replies, paid = ["nonsense", "7"], []
        think = app.step(name="think")(lambda: replies.pop(0))
        refund = app.effect(name="refund")(lambda cents: paid.append(cents))
        agent = app.workflow(name="agent")(lambda: int([think(), refund(500)][0]))
        with pytest.raises(ValueError, match="nonsense"):
            agent.run("ticket")
        page.goto(url + "#/run?id=ticket")
        button(region(page, "Needs a person"), "Rewind…").click()
        dialog = page.get_by_role("dialog")
        expect(button(dialog, "Rewind")).to_be_disabled()
        choose(dialog, "Rewind to before", "1")
        expect(dialog.get_by_role("list", name="Applied, and not sent again")).to_have_text('refund({"cents":500})')
        expect(dialog.get_by_role("list", name="Made again")).to_have_text("think (call 1)")
        button(dialog, "Rewind").click()
        expect(region(page, "Unclaimed receipts")).to_contain_text('refund({"cents":500})')
        expect(page.get_by_role("button", name="effect 2 · rewound")).to_be_visible()
        assert (agent.run("ticket"), paid) == (7, [500])
        expect(page.get_by_role("heading", level=1)).to_have_text("ticket succeeded")
        expect(region(page, "Unclaimed receipts")).to_have_count(0)
        by = {"mounted": "ada", "token": "a holder of the desk's token"}.get(way, "")
        expect(region(page, "Decisions")).to_contain_text(f"Rewound by {by}")

    def mend_a_blocked_run(self, app, page, url):
        @app.effect(name="count")
        def count() -> list[int]:
            raise TimeoutError

        flow, needs = app.workflow(name="total")(lambda: sum(count())), region(page, "Needs a person")

        def blocks():
            with pytest.raises(surefoot.Blocked):
                flow.run("sum")

        with pytest.raises(surefoot.OutcomeUnknown):
            flow.run("sum")
        with contextlib.closing(surefoot.App(app._place().address)) as without_the_code:
            without_the_code.get("sum").resolve("applied", result=["many"])
        blocks()
        page.goto(url + "#/run?id=sum")
        expect(needs).to_contain_text(re.compile("It is blocked.*count.*Restore or mend the code"))
        button(page, "Retry…").click()
        button(page, "Retry").click()
        expect(needs).to_have_count(0)
        blocks()
        expect(needs).to_contain_text(re.compile("retried 1 time, last by .* blocked again"))
        button(page, "Supply a result…").click()
        page.get_by_role("dialog").get_by_label("Result").fill("[2, 3]")
        button(page, "Resolve").click()
        expect(needs).to_have_count(0)
        assert flow.run("sum") == 5


def test_the_overview_follows_the_store_and_failed_runs_are_retried_together(app, page):
    divide = app.step(name="divide")(lambda: 1 / 0)
    flow = app.workflow(name="flow")(lambda: divide())
    page.goto("")
    expect(page.get_by_text("Nothing needs a person")).to_be_visible()
    expect(region(page, "Workers")).to_contain_text("No worker is running")
    for id in "ab":
        with contextlib.suppress(ZeroDivisionError):
            flow.run(id)
    expect(page.get_by_role("link", name="failed 2")).to_be_visible()
    page.reload()
    expect(region(page, "Ended or parked").get_by_label(re.compile(r"From .* [12] failed")).first).to_be_visible()
    page.get_by_role("link", name="failed 2").click()
    button(page, "Retry all…").click()
    button(page, "Retry 2").click()
    expect(page.get_by_role("status")).to_contain_text("Retried 2 of 2 runs")
    page.get_by_role("link", name="Overview").click()
    expect(region(page, "Workers")).to_contain_text("2 runs of flow are ready to go on: no worker is running")


def test_a_search_looks_everywhere_in_any_case_and_finds_an_effects_key(app, page, bank):
    bank.park(bank.settle, "parked", "ÜNÏ=7")
    key = app.get("ÜNÏ=7").pending()[0].key
    app.get("ÜNÏ=7").resolve("applied", result="r")
    bank.settle.run("ÜNÏ=7", "ÜNÏ=7")
    bank.other.start("holds-the-key-as-a-value", {"key": key})
    page.goto("#/runs?show=")
    for text in (" ünï=7 ", f" {key.upper()}"):
        expect(rows(page)).to_have_text([re.compile("parked")])
        page.get_by_role("searchbox").fill(text)
        expect(rows(page)).to_have_text([re.compile("ÜNÏ=7")])
        for counted in ("All runs 1", "succeeded 1", "unknown 0"):
            expect(page.get_by_role("link", name=counted)).to_be_visible()
        page.get_by_role("searchbox").clear()


def test_paging_going_back_and_choosing_a_tenant_keep_their_place(app, page):
    flow = app.workflow(name="flow")(lambda: None)
    for number in range(103):
        with app.using(tenant="europe" if number == 7 else "default"):
            flow.start(f"{'long-' * 20}job-{number}")
    page.goto("#/runs?show=queued")
    assert rows(page).first.locator(".name b").evaluate("id => id.scrollWidth <= id.clientWidth")  # so it is not cut
    for link, first in (("Next page", 52), ("Next page", 2), ("Previous page", 52)):
        page.get_by_role("link", name=link).click()
        expect(rows(page).first).to_contain_text(re.compile(f"job-{first} ?flow"))
    last = page.get_by_role("list", name="Runs").get_by_role("link", name=re.compile(r"job-3\b"))
    for go_back in (page.locator(".back").click, page.go_back):
        last.click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("job-3")
        go_back()
        expect(last).to_be_in_viewport()

    page.get_by_role("searchbox").fill("job-5")
    expect(rows(page)).to_have_count(11)
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 600)
    page.get_by_role("searchbox").clear()
    choose(page, "Tenant", "europe")
    page.clock.resume()  # only now does the cleared search take effect
    expect(rows(page)).to_have_text([re.compile("job-7")])


def test_labels_lead_to_their_runs_and_limits_are_shown(app, page):
    flow = app.workflow(name="flow", limit=app.limit("<one>", concurrency=1))(lambda: None)
    flow.start("unlabelled")
    with app.using(labels={"team": "<b>ops"}, priority=2):
        flow.start("labelled")
    page.goto("")
    expect(page.get_by_text("The limit '<one>' (1 at once): 0 holding, 1 reserved, 1 waiting.")).to_be_visible()
    page.goto("#/runs?show=all")
    rows(page).filter(has_text="for the limit '<one>'").click()
    expect(page.get_by_text("under the limit <one>")).to_contain_text("priority 2")
    page.get_by_role("link", name="team=<b>ops").click()
    expect(rows(page)).to_contain_text(["team=<b>ops"])
    expect(rows(page)).to_have_count(1)


def test_schedules_and_generations_are_shown(app, page):
    app.schedule("0 2 * * *", zone="Europe/Berlin")(app.workflow(name="nightly")(lambda at: None))
    count = app.workflow(name="count")(lambda left: left and surefoot.continue_as_new(left - 1))
    count.run("thrice", 2)
    with app.worker():
        page.goto("")
        expect(page.get_by_text("nightly runs at '0 2 * * *' (Europe/Berlin). Its next tick")).to_be_visible()
    page.goto("#/runs?show=all")
    rows(page).filter(has_text="count · generation 3").click()
    expect(page.get_by_text("Continued as new", exact=True)).to_be_visible()


def test_handlers_of_alerts_are_shown(app, page):
    app.on("failed")(app.workflow(name="<b>page</b>")(lambda update: None))
    with app.worker():
        pass
    page.goto("")
    expect(region(page, "Alerts")).to_contain_text("<b>page</b> is started on failed.")
