import asyncio
import io
import threading
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest

import surefoot
from tests.support.programs import PATIENCE, eventually, is_suspended


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_resolving_as_applied_gives_the_workflow_the_result(cli, shop):
    shop.park()
    result = '{"id": 100000000000000000000001, "pdf": {"$bytes": "AA=="}}'
    said = cli("resolve", "ticket", "--applied", "--result", result, "--note", "seen", "--by", "ops", "--json")
    assert said.json()["calls"][1]["settlements"] == [{"outcome": "applied", "by": "ops", "note": "seen"}]
    assert shop.support.run("ticket", "order-7") == {"id": 10**23 + 1, "pdf": b"\0"}
    assert len(shop.sent) == 1
    again = cli("resolve", "ticket", "--applied")
    assert again.code == 2 and "succeeded" in again.err


@pytest.mark.parametrize("amount", ["12345678901234567.89", "1.234567890123456789", "1e-400"])
def test_a_typed_number_is_never_rounded(cli, app, amount):
    @app.effect
    def pay() -> tuple[Decimal, list[float]]:
        raise TimeoutError

    with pytest.raises(surefoot.OutcomeUnknown):
        pay.once("r")
    refused = cli("resolve", "r", "--applied", "--result", f"[{amount}, []]")
    assert refused.code == 2 and "put it in quotes" in refused.err
    assert cli("resolve", "r", "--applied", "--result", f'["{amount}", [19.90, 0.10000000000000001]]').code == 0
    assert pay.once("r") == (Decimal(amount), [19.9, 0.1])


@dataclass
class Receipt:
    id: str


@pytest.mark.parametrize("misfit", ['"tx-1"', '{"ID": "tx-1"}', '{"id": 1}'])
def test_a_result_that_the_recorded_type_rules_out_is_warned_of_and_can_be_replaced(cli, app, caplog, misfit):
    @app.effect(name="pay")
    def pay() -> Receipt:
        raise TimeoutError

    flow = app.workflow(name="flow")(lambda: pay().id)
    with pytest.raises(surefoot.OutcomeUnknown):
        flow.run("r")
    assert cli("resolve", "r", "--applied", "--result", misfit).code == 0
    assert "The result of pay is a JSON object with id" in caplog.text
    with pytest.raises(surefoot.Blocked):
        flow.run("r")
    caplog.clear()
    assert cli("resolve", "r", "--applied", "--result", '{"id": "tx-1"}').code == 0
    assert (caplog.text, flow.run("r")) == ("", "tx-1")


def test_approve_and_reject_need_a_name_only_among_several_waits(cli, shop, app):
    @app.workflow
    async def three():
        return await asyncio.gather(*(surefoot.aio.wait(name, bool) for name in ("refund", "delete", "email")))

    handle = asyncio.run(three.start("r"))
    assert "no open wait" in cli("approve", "r").err
    with app.worker():
        eventually(lambda: len(handle.pending()) == 3)
    said = cli("approve", "r")
    assert said.code == 2 and "'refund#1', 'delete#2', 'email#3'" in said.err
    assert cli("reject", "r", "delete").code == cli("approve", "r", "email#3").code == 0
    assert "is over" in cli("approve", "r", "email#3").err
    assert "Approved 'refund#1'" in cli("approve", "r", "--by", "accounts").out
    assert shop.carry(handle, "succeeded").result() == [True, False, True]
    assert "answered by accounts at" in cli("show", "r").out
    for command in (("approve", "r", "refund"), ("signal", "r", "x"), ("cancel", "r")):
        said = cli(*command)
        assert said.code == 2 and "has ended (succeeded)" in said.err


def test_a_signal_of_the_wrong_kind_is_refused_and_an_early_one_is_said_to_be_kept(cli, shop):
    handle = shop.carry(shop.ask.start("r", "address", False))
    assert "Answer with a JSON object" in cli("show", "r").out
    for wrong in (("approve", "r"), ("signal", "r", "address", "[1]")):
        said = cli(*wrong)
        assert said.code == 2 and "must be a JSON object" in said.err
    early = cli("signal", "r", "adress", "{}")
    assert early.code == 0 and "No wait named 'adress' is open" in early.err and "Answered" not in early.out
    assert "'adress' ({}) is kept" in cli("show", "r").out
    assert handle.status() == "waiting"
    assert cli("signal", "r", "address", '{"town": "Åre"}').err == ""
    assert shop.carry(handle, "succeeded").result() == {"town": "Åre"}


def test_a_wait_with_choices_names_them_and_cannot_be_approved(cli, shop, app):
    handle = shop.carry(app.workflow(name="flow")(lambda: surefoot.wait("size", Literal["S", "L"])).start("r"))
    shown = cli("show", "r").out
    assert 'Answer with one of "L", "S"' in shown and "approve" not in shown
    refused = cli("approve", "r")
    assert refused.code == 2 and "surefoot signal r 'size#1' JSON" in refused.err
    assert "will be set aside" in cli("signal", "r", "size", '"XL"').err
    shop.carry(handle)
    assert 'The answer "XL" from' in cli("show", "r").out
    assert cli("signal", "r", "size", '"L"').err == "" and shop.carry(handle, "succeeded").result() == "L"


def test_a_repeated_command_never_approves_the_next_request(cli, paste, shop, app):
    flow = app.workflow(name="flow")(lambda: [surefoot.approval("pay", details=cents) for cents in (100, 9_000_000)])
    handle = flow.start("r")
    assert "not an approval" in cli("approve", "r", "pay").err
    shop.carry(handle)
    first = cli("show", "r").out
    assert "The approval 'pay#1' needs an answer" in first
    assert "only by the id" in cli("signal", "r", "pay", "true").err
    assert "Approved 'pay#1'" in cli("approve", "r", "pay").out
    shop.carry(handle)
    for again in (cli("approve", "r"), cli("approve", "r", "pay"), cli("reject", "r")):
        assert again.code == 2 and "give the id of the request that you mean: 'pay#2'" in again.err
    assert "is over" in paste(first, "approve").err
    assert paste(cli("show", "r").out, "reject").code == 0
    assert shop.carry(handle, "succeeded").result() == [True, False]


@pytest.mark.parametrize("way", ["continue_as_new", "rewind"])
def test_a_repeated_command_approves_nothing_once_the_first_request_has_left_the_history(cli, shop, app, way):
    @app.workflow(name="flow")
    def flow(cents):
        assert surefoot.approval("pay", details=cents) and way == "continue_as_new"
        surefoot.continue_as_new(9_000_000)

    handle = shop.carry(flow.start("r", 100))
    assert cli("approve", "r").code == 0
    if way == "rewind":
        shop.carry(handle, "failed").rewind(1)
    with app.worker():
        [second] = eventually(lambda: [each for each in handle.pending() if each.id != "pay#1"])
    again = cli("approve", "r")
    assert again.code == 2 and f"give the id of the request that you mean: {second.id!r}" in again.err
    assert handle.pending() == [second] and cli("approve", "r", second.id).code == 0


def test_a_cancelled_parent_has_not_stopped_while_its_childs_tool_runs_on(cli, app):
    entered, release = threading.Event(), threading.Event()
    tool = app.step(name="tool")(lambda: entered.set() or release.wait(PATIENCE))
    child = app.workflow(name="child")(lambda: tool())
    top = app.workflow(name="top")(lambda: [child.start("child").id, surefoot.wait("go")]).start("top")
    with app.worker():
        assert entered.wait(PATIENCE)
        eventually(lambda: is_suspended(top))
        said = cli("cancel", "top", "--wait", 0).out, cli("show", "top").out
        release.set()
        eventually(lambda: "Stopped" in cli("show", "top").out)
    assert all("Not seen to stop: the work of a child run" in each for each in said)


def test_cancel_reports_the_request_and_the_stop_apart(cli, app):
    entered, release = threading.Event(), threading.Event()

    @app.effect(name="ship")
    def ship():
        entered.set()
        release.wait(PATIENCE)

    handle = app.workflow(name="flow")(lambda: ship()).start("r")
    with app.worker():
        assert entered.wait(PATIENCE)
        said = cli("cancel", "r", "--wait", 0).out
        as_json = cli("cancel", "r", "--wait", 0, "--json").json()
        release.set()
        eventually(lambda: handle.describe()["cancel"]["stopped"])
    assert "Cancel requested" in said and "ship (call 1) may still be running" in said and "Stopped" not in said
    assert as_json["cancel"]["stopped"] is False
    shown = cli("show", "r").out
    assert "Stopped" in shown and "Applied, and not undone: ship (call 1)" in shown


def test_cancel_waits_to_see_a_coroutine_stop(cli, app):
    entered = threading.Event()

    @app.step
    async def hang():
        entered.set()
        await asyncio.Event().wait()

    @app.workflow
    async def flow():
        await hang()

    asyncio.run(flow.start("r"))
    with app.worker():
        assert entered.wait(PATIENCE)
        said = cli("cancel", "r", "--wait", PATIENCE).out
    assert said.index("Cancel requested") < said.index("Stopped") < said.index("r was cancelled")


@pytest.fixture
def undone(app):
    """A run that charged, failed to ship, and gave the money back."""
    charge, give_back = (app.effect(name=name)(lambda: None) for name in ("charge", "give_back"))
    ship = app.step(name="ship")(lambda: 1 / 0)

    @app.workflow
    def order():
        charge()
        try:
            ship()
        except ZeroDivisionError:
            give_back()
            raise

    with pytest.raises(ZeroDivisionError):
        order.run("r")
    return app.get("r")


def test_retry_warns_of_effects_applied_after_the_failed_call(cli, undone):
    warning = "give_back (call 3) was applied after the failed call"
    assert warning in cli("show", "r").out
    said = cli("retry", "r")
    assert said.code == 0 and warning in said.err and "charge" not in said.err
    assert undone.status() == "queued"


@pytest.mark.parametrize(
    ("typed", "options", "status"),
    [("n\n", (), "failed"), ("", (), "failed"), ("y\n", (), "queued"), ("", ("--yes",), "queued")],
)
def test_on_a_terminal_retry_asks_after_a_warning(cli, undone, monkeypatch, typed, options, status):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal(typed))
    assert cli("retry", "r", *options).code == (0 if status == "queued" else 2)
    assert undone.status() == status


def test_retry_refuses_an_unknown_effect_and_asks_again_about_one_that_was_failed_in_doubt(cli, shop):
    shop.park()
    refused = cli("retry", "ticket")
    assert refused.code == 2 and "could repeat an effect" in refused.err
    assert cli("resolve", "ticket", "--fail").code == 0
    with pytest.raises(surefoot.StepFailed):
        shop.support.run("ticket", "order-7")
    assert "surefoot resolve ticket --call 2 --attempt 1 --not-applied" in cli("retry", "ticket").out
    shop.park()
    assert len(shop.sent) == 1
