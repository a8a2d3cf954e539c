"""Reversing a run's effects: each once, latest first, and never by guessing."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import surefoot
from surefoot import Blocked, Cancelled, Conflict, Invalid, NotApplied, OutcomeUnknown, StepFailed
from surefoot.api import previews
from surefoot.api.client import Client
from tests.support.programs import PATIENCE, eventually, is_suspended


class Travel:
    """`trouble` holds what a booking or a cancellation raises, once, by the line that it would have logged."""

    def __init__(self, app, is_async=False, **undo_options):
        self.log, self.trouble, self.keys = [], {}, []

        def act(line):
            self.keys.append(surefoot.current().key)
            if error := self.trouble.pop(line, None):
                raise error
            self.log.append(line)

        def book(what: str) -> dict[str, str]:
            act(f"book {what}")
            return {"id": what.upper()}

        def cancel(receipt: dict[str, str], what: str) -> None:
            act(f"cancel {receipt['id']}")

        async def cancel_later(receipt: dict[str, str], what: str) -> None:
            cancel(receipt, what)

        self.book = app.effect(name="book")(book)
        self.cancel = self.book.undo(name="cancel", **undo_options)(cancel_later if is_async else cancel)
        self.mail = app.effect(name="mail")(lambda to: act(f"mail {to}"))


BOOKED = ["book flight", "book hotel"]
REVERSED = [*BOOKED, "cancel HOTEL", "cancel FLIGHT"]


def trip(app, travel, **options):
    return app.workflow(name="trip", **options)(lambda: [travel.book(what) for what in ("flight", "hotel", "car")])


@pytest.mark.parametrize("undo_is_async", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_run_is_undone_before_its_caller_hears(app, is_async, undo_is_async):
    travel = Travel(app, undo_is_async)
    travel.trouble["book car"] = NotApplied("no cars")

    async def awaited():
        return [await travel.book.aio(what) for what in ("flight", "hotel", "car")]

    flow = app.workflow(name="trip", undo=True)(awaited) if is_async else trip(app, travel, undo=True)
    run = (lambda: asyncio.run(flow.run("id"))) if is_async else lambda: flow.run("id")
    with pytest.raises(NotApplied, match="no cars"):
        run()
    assert (travel.log, len(set(travel.keys))) == (REVERSED, 5)
    handle = app.get("id")
    for again in (run, handle.retry, lambda: handle.rewind(1)):
        with pytest.raises(Conflict, match="was undone"):
            again()
    assert [each["name"] for each in handle.undo().result(0)["undone"]] == ["book", "book"]
    assert travel.log == REVERSED


def test_a_cancelled_run_is_undone_by_a_worker_once_its_effect_in_flight_has_ended(app):
    travel, entered, go = Travel(app), threading.Event(), threading.Event()

    @app.effect
    def slow():
        entered.set()
        assert go.wait(60)
        return "car"

    slow.undo(name="return car")(lambda receipt: travel.log.append(f"return {receipt}"))
    flow = app.workflow(name="trip", undo=True)(lambda: [travel.book("flight"), slow(), travel.book("never")])
    with app.worker():
        handle = flow.start("id")
        assert entered.wait(60)
        handle.cancel()
        go.set()
        eventually(lambda: handle.describe()["undo"])
        assert handle.undo().result(30)["left"] == []
    assert travel.log == ["book flight", "return car", "cancel FLIGHT"]
    with pytest.raises(Cancelled, match="undone by run"):
        handle.result()


def test_a_reversed_receipt_is_never_handed_out_and_what_is_left_is_named(app):
    travel = Travel(app)
    inner = app.step(name="inner")(lambda: travel.book.once("nested", "taxi"))
    flow = app.workflow(name="trip")(lambda: [travel.book.once("lone", "flight"), travel.mail("ann"), inner()])
    user = app.workflow(name="user")(lambda: travel.book.once("lone", "flight"))
    flow.run("id")
    with app.worker():
        undoing = app.get("id").undo(by="ann")
        report = undoing.result(30)
    assert travel.log[3:] == ["cancel TAXI", "cancel FLIGHT"]
    assert [(each["name"], each["why"]) for each in report["left"]] == [("mail", "it has no undo")]
    assert undoing.describe()["reason"] == 'still applied: mail({"to":"ann"})'
    uses = (app.get("id").result, lambda: flow.start("id"), lambda: travel.book.once("nested", "taxi"))
    for use in (*uses, lambda: user.run("user")):
        with pytest.raises(Conflict, match="was undone"):
            use()
    with pytest.raises(Conflict, match="part of an undo"):
        undoing.undo()


@pytest.mark.parametrize("how", ["call", "result", "step", "created"])
def test_a_child_that_another_run_has_is_left_alone(sqlite_app, how):
    app, travel = sqlite_app, Travel(sqlite_app)
    flow = app.workflow(name="trip")(lambda: [travel.book.once("shared", "flight"), travel.book("hotel")])
    step = app.step(name="step")(lambda: travel.book.once("shared", "flight"))
    ways = {"result": lambda: app.get("shared").result(), "step": step}
    other = app.workflow(name="other")(ways.get(how, lambda: travel.book.once("shared", "flight")))
    for each in [other, flow] if how == "created" else [flow, other]:
        each.run("id" if each is flow else "other")
    with app.worker():
        [left] = app.get("id").undo().result(30)["left"]
    assert (left["run"], left["why"]) == ("shared", "another run created or used its run")
    assert (travel.log[2:], travel.book.once("shared", "flight")) == (["cancel HOTEL"], {"id": "FLIGHT"})


def test_a_child_and_its_parent_both_undo(app):
    travel = Travel(app)
    travel.trouble["book car"] = NotApplied()
    child = app.workflow(name="child", undo=True)(lambda: [travel.book("hotel"), travel.book("car")])

    @app.workflow(undo=True)
    def parent():
        travel.book("flight")
        try:
            child.run("child")
        finally:
            travel.mail("ann")

    with pytest.raises(NotApplied):
        parent.run("id")
    assert travel.log == [*BOOKED, "cancel HOTEL", "mail ann", "cancel FLIGHT"]


def test_an_unfinished_child_is_cancelled_first_and_earlier_generations_count(app):
    travel = Travel(app)
    child = app.workflow(name="child")(lambda: [travel.book("hotel"), surefoot.wait("never")])

    @app.workflow
    def parent(is_first):
        if is_first:
            travel.book("flight")
            surefoot.continue_as_new(False)
        child.start("child")

    with app.worker():
        parent.start("id", True).result(30)
        eventually(lambda: is_suspended(app.get("child")))
        with pytest.raises(Conflict, match="Cancel it first"):
            app.get("child").undo()
        app.get("id").undo().result(30)
    assert (travel.log, app.get("child").status()) == (REVERSED, "cancelled")


@pytest.mark.parametrize("remedy", ["retry", "applied", "fail"])
def test_a_refused_undo_stops_the_rest_and_names_what_is_still_applied(app, remedy):
    travel = Travel(app)
    travel.trouble |= {"book car": NotApplied(), "cancel HOTEL": NotApplied("too late")}
    flow = trip(app, travel, undo=True)
    with pytest.raises(Blocked, match=r'Still applied: book\({"what":"hotel"}\), book\({"what":"flight"}\)'):
        flow.run("id")
    undoing = app.get("id").undo()
    assert (travel.log, undoing.status(), len(undoing.describe()["still_applied"])) == (BOOKED, "blocked", 2)
    undoing.retry() if remedy == "retry" else undoing.resolve(remedy)
    with app.worker():
        eventually(lambda: undoing.status() == "succeeded")
    assert travel.log == (REVERSED if remedy == "retry" else [*BOOKED, "cancel FLIGHT"])
    assert len(undoing.result()["left"]) == (remedy == "fail")


@pytest.mark.parametrize("by", ["lookup", "recheck"])
@pytest.mark.parametrize("is_child", [False, True])
def test_the_next_caller_settles_an_unknown_undo_without_a_worker(sqlite_app, by, is_child):
    app, is_down = sqlite_app, [True]
    book = app.effect(name="book")(lambda: "booked")

    @book.undo(dedupe_window=3600 if by == "recheck" else None, backoff=0)
    def cancel(booking) -> bool:
        if is_down:
            raise TimeoutError
        return True

    if by == "lookup":
        cancel.lookup(lambda booking: None if is_down else True)
    inner = app.workflow(name="inner", undo=True)(lambda: (book(), 1 / 0))
    outer = app.workflow(name="outer")(lambda: inner.run("trip"))
    flow, id = (outer, "id") if is_child else (inner, "trip")
    with pytest.raises(OutcomeUnknown):
        flow.run(id)
    is_down.clear()
    if by == "recheck":
        app.get("surefoot.undo/trip").recheck()
    with pytest.raises(ZeroDivisionError if is_child else Conflict):
        flow.run(id)
    assert app.get("surefoot.undo/trip").status() == "succeeded"


def preview_of_undo(app, id):
    client = Client(app._place())
    sections = client.read(lambda reader: previews.of_undo(reader, client.look(reader, id).verified()))
    return {each.title: each.lines for each in sections}


def test_the_command_says_what_was_reversed_already_and_who_keeps_a_result(sqlite_app):
    app, travel = sqlite_app, Travel(sqlite_app)
    with pytest.raises(ZeroDivisionError):
        app.workflow(name="flow")(lambda: (travel.book.once("child", "hotel"), 1 / 0)).run("id")

    assert preview_of_undo(app, "child")["Can then not be retried with its result"] == ["run 'id'"]
    with app.worker():
        app.get("child").undo().result(PATIENCE)
    assert preview_of_undo(app, "id") == {"Reversed already": ["""book({"what":"hotel"}) in run 'child'"""]}
    assert preview_of_undo(app, "child") == {
        "Nothing new is sent": ["Its undo was asked for before: run 'surefoot.undo/child'."]
    }


def test_an_unknown_undo_parks_and_is_not_sent_again(app):
    travel = Travel(app)
    travel.trouble |= {"book car": NotApplied(), "cancel HOTEL": TimeoutError()}
    flow = trip(app, travel, undo=True)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="Still applied"):
            flow.run("id")
    assert (travel.log, len(travel.keys)) == (BOOKED, 4)
    app.get("id").undo().resolve("not_applied")
    with pytest.raises(Conflict, match="was undone"):
        flow.run("id")
    assert travel.log == REVERSED


@pytest.mark.parametrize("word", ["applied", "not_applied", "lookup"])
def test_an_effect_that_was_resolved_as_failed_is_settled_first_and_never_sent(app, word):
    travel, answers = Travel(app), []
    travel.book.lookup(lambda what: (answers and answers[0]) or None)
    travel.trouble["book car"] = TimeoutError()
    flow = trip(app, travel, undo=True)
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    app.get("id").resolve("fail")
    if word == "lookup":
        answers.append({"id": "CAR"})
        with pytest.raises(StepFailed):
            flow.run("id")
    else:
        with pytest.raises(OutcomeUnknown):
            flow.run("id")
        assert travel.log == BOOKED
        app.get("id").undo().resolve(word, **{"result": {"id": "CAR"}} if word == "applied" else {})
        with pytest.raises(Conflict, match="was undone"):
            flow.run("id")
    assert travel.log == [*BOOKED, *["cancel CAR"] * (word != "not_applied"), *REVERSED[2:]]


def test_a_lookups_not_applied_ends_a_cancelled_run_with_nothing_to_undo(clock, app):
    travel = Travel(app)

    @travel.book.lookup(settle=30)
    def find(what):
        raise NotApplied

    travel.trouble["book car"] = TimeoutError()
    handle = trip(app, travel, undo=True).start("id")
    with app.worker():
        clock.advance(1)
        handle.cancel()
        clock.advance(120)
    assert (handle.status(), travel.log) == ("cancelled", REVERSED)


@pytest.mark.parametrize("is_limited", [False, True])
def test_a_cancelled_run_is_undone_when_the_child_that_it_was_stuck_on_is_settled(app, is_limited):
    travel, limit = Travel(app), app.limit("one", concurrency=1) if is_limited else None
    travel.trouble["book car"] = TimeoutError()
    tool = app.step(name="tool")(lambda: travel.book.once("car", "car"))
    flow = app.workflow(name="trip", undo=True, limit=limit)(lambda: [*map(travel.book, ("flight", "hotel")), tool()])
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    app.get("id").cancel()
    app.get("car").resolve("applied", result={"id": "CAR"})
    with app.worker():
        app.get("surefoot.undo/id").result(30)
    assert travel.log == [*BOOKED, "cancel CAR", "cancel HOTEL", "cancel FLIGHT"]


def test_a_workflow_that_ships_with_surefoot_can_be_undone_by_a_worker(sqlite_app):
    travel = Travel(sqlite_app)

    def shipped():
        return travel.book("flight")

    shipped.__module__ = "surefoot.proof.demo"
    sqlite_app.workflow(name="trip")(shipped).run("id")
    with sqlite_app.worker():
        sqlite_app.get("id").undo().result(PATIENCE)
    assert travel.log == ["book flight", "cancel FLIGHT"]


def test_an_undo_queues_at_the_runs_limit_and_is_exempt_from_budgets_and_unknown_effects(app):
    bank, one = app.limit("bank", max_unknown=1), app.limit("one", concurrency=1)
    travel = Travel(app, limit=bank)
    travel.trouble["mail lost"] = TimeoutError()
    lost = app.effect(name="lost", limit=bank)(travel.mail.fn)
    flow = app.workflow(name="trip", limit=one, budget={"calls": 1})(
        lambda waits: surefoot.wait("go") if waits else travel.book("flight")
    )
    flow.run("id", False)
    with pytest.raises(OutcomeUnknown):
        lost.once("lost", "lost")
    with app.worker():
        holder = flow.start("holder", True)
        eventually(holder.pending)
        undoing = app.get("id").undo()
        assert undoing.describe()["reason"] == "for the limit 'one'"
        holder.signal("go")
        undoing.result(30)
    assert travel.log == ["book flight", "cancel FLIGHT"]


def test_a_rewound_run_undoes_its_unclaimed_receipts_and_gets_no_reversed_one(sqlite_app):
    app, travel, plans = sqlite_app, Travel(sqlite_app), [["flight"], ["flight"], []]
    think = app.step(name="think")(lambda: plans.pop(0))
    flow = app.workflow(name="trip")(lambda: [[travel.book.once(w, w), travel.book("hotel")] for w in think()][1])
    with app.worker():
        handle = flow.start("id")
        with pytest.raises(IndexError):
            handle.result(30)
        app.get("flight").undo().result(30)
        for go_on in (handle.retry, lambda: handle.rewind(3)):
            with pytest.raises(Conflict, match="result of run 'flight', which was undone"):
                go_on()
        handle.rewind(1)
        with pytest.raises(Conflict, match="was undone"):
            handle.result(30)
        handle.undo().result(30)
    assert travel.log == [*BOOKED, "cancel FLIGHT", "cancel HOTEL"]


def test_an_undo_that_could_not_work_is_refused_at_the_decorator(sqlite_app):
    app = sqlite_app

    @app.effect
    def pay(cents: int, token: pydantic.SecretStr | None = None): ...

    ignoring = app.effect(name="ignoring", ignore="client")(lambda client: None)
    plain = app.effect(name="plain")(lambda cents: None)
    for declare, message in [
        (lambda: pay.undo(lambda receipt, cents, token: None), "'token' is stored nowhere"),
        (lambda: ignoring.undo(lambda receipt, client: None), "'client' is stored nowhere"),
        (lambda: plain.undo(lambda receipt: None), r"its receipt, and then its arguments \(cents\)"),
        (lambda: plain.undo(id=str), "takes no id="),
        (lambda: app.workflow(undo="yes")(lambda: None), "True or False"),
        (lambda: [plain.undo(name=name)(lambda receipt, cents: None) for name in "ab"], "has an undo already"),
        (lambda: app.effect(name="send")(lambda: 1).undo(name="send.undo")(lambda receipt: 1), "kept for the runs"),
    ]:
        with pytest.raises(Invalid, match=message):
            declare()


TRIP = """
    app = surefoot.App()
    book = app.effect(name="book")(lambda what: post("/book", what)["id"])
    book.undo(name="cancel")(lambda receipt, what: post("/cancel", what)["id"])
    mail = app.effect(name="mail")(lambda: None)
    trip = app.workflow(name="trip")(lambda: [book("flight"), book.once("hotel", "hotel"), mail()])
    try:
        trip.run("id")
    except surefoot.Conflict as error:
        print(error)
"""


def test_the_command_says_what_it_sends_and_a_moved_or_pruned_undo_sends_nothing_more(programs, provider, tmp_path):
    agent, moved = programs.write(TRIP), str(tmp_path / "moved.db")
    programs.run(agent)
    for flags in ([], ["--json"]):
        unasked = programs.surefoot("undo", "id", *flags)
        assert (unasked.returncode, "Reversed once" in unasked.stderr, "--yes" in unasked.stderr) == (2, True, True)
    assert programs.run(agent).stdout == ""
    told = programs.surefoot("undo", "id", "--yes")
    assert told.stderr.splitlines() == [
        "Reversed once, in this order:",
        """  book({"what":"hotel"}) in run 'hotel'""",
        '  book({"what":"flight"})',
        "Left applied if it still has no undo, but reversed if the code has been given one:",
        "  mail({}): it has no undo",
    ]
    assert "may still need" in programs.surefoot("prune", "id").stdout
    assert "was undone" in programs.run(agent).stdout
    assert "Still applied: mail" in programs.surefoot("show", "surefoot.undo/id").stdout
    (tmp_path / "id.jsonl").write_text(programs.surefoot("export", "id").stdout)
    assert programs.surefoot("import", "id.jsonl", "--store", moved).returncode == 0
    programs.surefoot("prune", "surefoot.undo/id")
    for store in ({}, {"SUREFOOT_STORE": moved}):
        programs.surefoot("undo", "id", "--yes", **store)
        assert "was undone" in programs.run(agent, **store).stdout
    assert ([each.path for each in provider.calls[2:]], programs.surefoot("verify").returncode) == (["/cancel"] * 2, 0)


@pytest.mark.parametrize("how", ["once", "child"])
def test_a_dropped_child_that_is_undone_after_the_rewind_gives_no_receipt(sqlite_app, how):
    app, travel = sqlite_app, Travel(sqlite_app)
    child = app.workflow(name="child")(lambda: travel.book("flight"))
    ways = {"once": lambda: travel.book.once("flight", "flight"), "child": lambda: child.run("flight")}
    verdicts = ["bad", "good"]
    judge = app.step(name="judge")(lambda: verdicts.pop(0))
    flow = app.workflow(name="trip")(lambda: [ways[how](), {"good": 1}[judge()]])
    with pytest.raises(KeyError):
        flow.run("id")
    app.get("id").rewind(1)
    undoing = app.get("flight").undo()
    with pytest.raises(Conflict, match="was undone"):
        flow.run("id")
    with app.worker():
        undoing.result(30)
    assert travel.log == ["book flight", "cancel FLIGHT"]


def test_a_dropped_child_is_not_undone_while_its_rewound_caller_may_be_taking_its_result(sqlite_app):
    app, travel, verdicts, refusals = sqlite_app, Travel(sqlite_app), ["bad", "good"], []

    @app.step(name="think")
    def think():
        if len(verdicts) == 1:
            with ThreadPoolExecutor() as operator:
                refusals.append(operator.submit(lambda: app.get("flight").undo()).exception())
        return verdicts.pop(0)

    @app.workflow(name="trip")
    def flow():
        verdict = think()
        return {"good": travel.book.once("flight", "flight")}[verdict]

    with pytest.raises(KeyError):
        flow.run("id")
    app.get("id").rewind(1)
    assert (flow.run("id"), travel.log) == ({"id": "FLIGHT"}, ["book flight"])
    assert isinstance(refusals[0], Conflict) and "a rewound run that called it is running" in str(refusals[0])


def test_a_failed_lone_effect_of_an_undone_run_is_sent_again_only_by_a_new_caller(app):
    travel = Travel(app)
    travel.trouble["book car"] = NotApplied("no cars")
    flow = app.workflow(name="trip", undo=True)(lambda: travel.book.once("car", "car"))
    with pytest.raises(NotApplied):
        flow.run("id")
    with pytest.raises(Conflict, match="an effect of run 'id', which was undone"):
        app.get("car").retry()
    assert (flow.run("another"), travel.log) == ({"id": "CAR"}, ["book car"])


@pytest.mark.parametrize("is_lone", [False, True])
def test_a_worker_whose_app_declares_no_undo_reports_what_is_left_and_one_can_be_added_later(store, is_lone):
    app, operator, log = surefoot.App(store), surefoot.App(store), []
    mail = app.effect(name="mail")(lambda: "sent")
    mail.once("id") if is_lone else app.workflow(name="flow")(lambda: mail()).run("id")
    undoing = operator.get("id").undo()
    with app.worker():
        assert [each["why"] for each in undoing.result(PATIENCE)["left"]] == ["it has no undo"]
        mail.undo(name="recall")(lambda receipt: log.append(receipt))
        undoing.retry()
        assert (undoing.result(PATIENCE)["left"], log) == ([], ["sent"])
    with pytest.raises(Conflict, match="has succeeded"):
        undoing.retry()
    for each in (app, operator):
        each.close()


def test_a_function_of_the_app_may_have_the_name_of_an_undo(sqlite_app):
    app, travel = sqlite_app, Travel(sqlite_app)
    own = app.workflow(name="trip.undo")(lambda run: f"the app's own, for {run}")
    trip(app, travel).run("id")
    with app.worker():
        assert own.start("own", "id").result(PATIENCE) == "the app's own, for id"
        assert len(app.get("id").undo().result(PATIENCE)["undone"]) == 3


def test_a_parked_run_names_the_effect_that_parked_it_and_not_one_that_is_being_sent_again(sqlite_app):
    app, resent, go = sqlite_app, threading.Event(), threading.Event()

    @app.effect(name="keyed", dedupe_window=3600, retries=1, backoff=0.01)
    def keyed():
        if surefoot.current().attempt == 1:
            raise TimeoutError
        resent.set()
        go.wait(30)

    @app.effect(name="plain")
    def plain():
        resent.wait(30)
        raise TimeoutError

    @app.workflow
    async def flow():
        await asyncio.gather(keyed.aio(), plain.aio())

    handle = asyncio.run(flow.start("id"))
    with app.worker():
        eventually(lambda: handle.status() == "unknown")
        reason = handle.describe()["reason"]
        go.set()
    assert reason.startswith("plain (call 2)")


def test_a_body_that_holds_the_seat_of_a_queued_undo_does_not_wait_for_it(sqlite_app):
    app, seat = sqlite_app, sqlite_app.limit("seat", concurrency=1)
    travel = Travel(app, limit=seat)
    travel.book.once("flight", "flight")
    app.get("flight").undo()
    step = app.step(name="step", limit=seat)(lambda: travel.book.once("flight", "flight"))
    with pytest.raises(Conflict, match="was undone"):
        app.workflow(name="flow")(lambda: step()).run("id")


def test_a_call_with_other_arguments_is_refused_without_carrying_out_the_undo(sqlite_app):
    travel = Travel(sqlite_app)
    travel.book.once("id", "flight")
    sqlite_app.get("id").undo()
    with pytest.raises(Conflict, match="is bound to"):
        travel.book.once("id", "hotel")
    assert travel.log == ["book flight"]
    with pytest.raises(Conflict, match="was undone"):
        travel.book.once("id", "flight")
    assert travel.log == ["book flight", "cancel FLIGHT"]


# Runs that hold an undone run's result


def ways_to_book(app, travel):
    """Each gets the result of the run 'flight'."""

    def once():
        return travel.book.once("flight", "flight")

    middle = app.workflow(name="middle")(lambda: once())
    return {"child": once, "step": app.step(name="tool")(lambda: once()), "grandchild": lambda: middle.run("middle")}


@pytest.mark.parametrize("how", ["child", "step", "grandchild", "user"])
def test_a_run_is_not_undone_under_an_unfinished_run_that_has_its_result(app, how):
    travel = Travel(app)
    book = ways_to_book(app, travel)["child" if how == "user" else how]
    if how == "user":
        app.workflow(name="creator")(lambda: book()).run("creator")
    flow = app.workflow(name="trip")(lambda: [book(), surefoot.wait("go"), travel.mail("ticket")])
    with app.worker():
        handle = flow.start("id")
        eventually(handle.pending)
        with pytest.raises(Conflict, match="while run 'id' has its result and is waiting"):
            app.get("flight").undo()
        assert app.get("flight").result() == {"id": "FLIGHT"}
        handle.cancel()
        app.get("flight").undo().result(PATIENCE)
    assert travel.log == ["book flight", "cancel FLIGHT"]


def test_a_result_that_a_rewind_dropped_is_held_again_once_it_is_taken_in_another_way(sqlite_app):
    app, travel, plans = sqlite_app, Travel(sqlite_app), ["call", "result"]
    think = app.step(name="think")(lambda: plans.pop(0))
    ways = {"call": lambda: travel.book.once("flight", "flight"), "result": lambda: app.get("flight").result()}
    flow = app.workflow(name="trip")(lambda: [ways[think()](), surefoot.wait("go")])
    with app.worker():
        handle = flow.start("id")
        eventually(lambda: handle.pending() and is_suspended(handle))
        handle.rewind(1)
        eventually(handle.pending)
        with pytest.raises(Conflict, match="while run 'id' has its result"):
            app.get("flight").undo()


def test_a_run_that_was_only_started_can_be_undone_and_its_starter_retried(sqlite_app):
    app, travel = sqlite_app, Travel(sqlite_app)
    travel.trouble["mail ann"] = NotApplied()
    child = app.workflow(name="child")(lambda: travel.book("flight"))
    flow = app.workflow(name="trip")(lambda: [child.start("child").id, surefoot.wait("go"), travel.mail("ann")])
    with app.worker():
        handle = flow.start("id")
        eventually(handle.pending)
        app.get("child").result(PATIENCE)
        app.get("child").undo().result(PATIENCE)
        handle.signal("go")
        eventually(lambda: handle.status() == "failed")
        handle.retry()
        handle.result(PATIENCE)
    assert travel.log == ["book flight", "cancel FLIGHT", "mail ann"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_workflow_may_undo_its_own_child_and_is_retried_with_that_knowledge(sqlite_app, is_nested):
    app, travel = sqlite_app, Travel(sqlite_app)
    travel.trouble["mail ann"] = NotApplied()

    def change_of_mind():
        travel.book.once("flight", "flight")
        return app.get("flight").undo().result()["left"]

    middle = app.workflow(name="middle")(change_of_mind)
    flow = app.workflow(name="trip")(
        lambda: [middle.run("middle") if is_nested else change_of_mind(), travel.mail("ann")]
    )
    with app.worker():
        handle = flow.start("id")
        eventually(lambda: handle.status() == "failed")
        if not is_nested:
            with pytest.raises(Conflict, match="result of run 'flight', which was undone"):
                handle.rewind(2)  # to between the booking and its undo
        handle.retry()
        assert handle.result(PATIENCE) == [[], None]
    assert travel.log == ["book flight", "cancel FLIGHT", "mail ann"]


@pytest.mark.parametrize("how", ["step", "grandchild"])
def test_no_ancestor_goes_on_with_the_result_of_an_undone_descendant(app, how):
    travel = Travel(app)
    travel.trouble["mail ticket"] = NotApplied()
    book = ways_to_book(app, travel)[how]
    with pytest.raises(NotApplied):
        (flow := app.workflow(name="trip")(lambda: [book(), travel.mail("ticket")])).run("id")
    handle = app.get("id")
    app.get("flight").undo()
    with pytest.raises(Conflict, match="was undone"):
        travel.book.once("flight", "flight")
    for go_on in (handle.retry, lambda: handle.rewind(2), *[lambda: handle.rewind(1)] * (how == "grandchild")):
        with pytest.raises(Conflict, match=r"result of run 'flight'.*, which was undone"):
            go_on()
    if how == "grandchild":
        with app.worker():
            app.get("middle").undo().result(PATIENCE)
    handle.rewind(1)
    with pytest.raises(Conflict, match="was undone"):
        flow.run("id")
    assert travel.log == ["book flight", "cancel FLIGHT"]


def test_a_failed_child_is_not_retried_by_its_parent_with_the_result_of_an_undone_run(sqlite_app):
    app, travel = sqlite_app, Travel(sqlite_app)
    travel.trouble["mail ticket"] = NotApplied()
    middle = app.workflow(name="middle")(lambda: [travel.book.once("flight", "flight"), travel.mail("ticket")])
    flow = app.workflow(name="trip")(lambda: middle.run("middle"))
    with pytest.raises(NotApplied):
        flow.run("id")
    with app.worker():
        app.get("flight").undo().result(PATIENCE)
    app.get("id").retry()
    with pytest.raises(Conflict, match="Run 'middle' has the result of run 'flight', which was undone"):
        flow.run("id")
    assert travel.log == ["book flight", "cancel FLIGHT"]


# Going on with an undo


@pytest.mark.parametrize("when", ["queued", "refused", "unknown and applied", "unknown and not applied"])
def test_a_cancelled_undo_is_finished_by_a_retry_and_each_reversal_happens_once(app, when):
    travel = Travel(app)
    trip(app, travel, limit=app.limit("one", concurrency=1)).run("id")
    undoing = app.get("id").undo()
    if when != "queued":
        travel.trouble["cancel HOTEL"] = NotApplied() if when == "refused" else TimeoutError()
        with app.worker():
            eventually(lambda: undoing.status() in ("blocked", "unknown") and undoing.describe()["owner"] is None)
    undoing.cancel()
    if when.startswith("unknown"):
        with pytest.raises(Conflict, match="Settle it instead"):
            undoing.retry()
        undoing.resolve("applied" if when == "unknown and applied" else "not_applied")
    with pytest.raises(Cancelled, match=r"To go on with it: surefoot retry surefoot.undo/id"):
        app.get("id").undo().result(0)
    undoing.retry()
    with app.worker():
        report = undoing.result(PATIENCE)
    assert (len(report["undone"]), report["left"], undoing.describe()["still_applied"]) == (3, [], [])
    assert travel.log[3:] == ["cancel CAR", *["cancel HOTEL"] * (when != "unknown and applied"), "cancel FLIGHT"]
    assert len(set(travel.keys)) == 6


def test_a_reversal_in_flight_at_the_cancel_is_not_sent_again(app):
    entered, go, log = threading.Event(), threading.Event(), []
    book = app.effect(name="book")(lambda what: what)

    @book.undo
    def cancel(receipt, what):
        entered.set()
        assert go.wait(PATIENCE)
        log.append(what)

    app.workflow(name="trip")(lambda: [book("flight"), book("hotel")]).run("id")
    with app.worker():
        undoing = app.get("id").undo()
        assert entered.wait(PATIENCE)
        undoing.cancel()
        go.set()
        eventually(lambda: log and undoing.describe()["owner"] is None)
        assert log == ["hotel"]
        undoing.retry()
        assert (undoing.result(PATIENCE)["left"], log) == ([], ["hotel", "flight"])


def test_the_command_leads_from_a_cancelled_undo_to_its_end_also_in_another_store(programs, provider, tmp_path):
    agent, moved = programs.write(TRIP), str(tmp_path / "moved.db")
    programs.run(agent)
    programs.surefoot("undo", "id", "--yes")
    programs.surefoot("cancel", "surefoot.undo/id")
    assert "surefoot retry surefoot.undo/id" in programs.surefoot("show", "surefoot.undo/id").stdout
    assert "surefoot retry surefoot.undo/id" in programs.surefoot("undo", "id").stderr
    for _ in range(2):  # the second retry finds both reversals made
        assert "The undo goes on" in programs.surefoot("retry", "surefoot.undo/id").stderr
        (tmp_path / "id.jsonl").write_text(programs.surefoot("export", "id").stdout)
        assert "was undone" in programs.run(agent).stdout
    assert programs.surefoot("import", "id.jsonl", "--store", moved).returncode == 0
    assert "was undone" in programs.run(agent, SUREFOOT_STORE=moved).stdout
    assert ([each.path for each in provider.calls[2:]], programs.surefoot("verify").returncode) == (["/cancel"] * 2, 0)


# An effect that was resolved as applied, without a result


@pytest.mark.parametrize("remedy", ["result", "fail", "result after a cancel"])
@pytest.mark.parametrize("was_failed_first", [False, True])
def test_an_undo_stops_until_a_person_supplies_a_missing_receipt(app, was_failed_first, remedy):
    travel = Travel(app)
    travel.trouble["book car"] = TimeoutError()
    flow = trip(app, travel)
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    with app.worker():
        app.get("id").resolve("fail" if was_failed_first else "applied")
        eventually(lambda: app.get("id").status() in ("failed", "succeeded"))
        undoing = app.get("id").undo()
        if was_failed_first:
            eventually(lambda: undoing.status() == "unknown")
            undoing.resolve("applied")
        eventually(lambda: undoing.status() == "blocked" and undoing.describe()["owner"] is None)
        [asked] = undoing.pending()
        with pytest.raises(Blocked, match=r"its undo takes that as the receipt. Supply it with: surefoot resolve"):
            app.get(asked.run_id).result(0)
        with pytest.raises(Conflict, match="could repeat an effect"):
            undoing.retry()
        assert travel.log == BOOKED
        if remedy == "result after a cancel":
            undoing.cancel()
            undoing.retry()
            eventually(lambda: undoing.status() == "blocked")
        undoing.resolve("fail") if remedy == "fail" else undoing.resolve("applied", result={"id": "CAR"})
        eventually(lambda: undoing.status() == "succeeded")
    assert travel.log == [*BOOKED, *["cancel CAR"] * (remedy != "fail"), *REVERSED[2:]]
    left = [each["why"] for each in undoing.result()["left"]]
    assert left == ["its undo needs its result, and nobody supplied that"] * (remedy == "fail")


@pytest.mark.parametrize("why", ["the effect returns None", "the undo takes None", "a person gave None"])
def test_none_is_a_receipt_where_the_code_or_a_person_says_so(sqlite_app, why):
    app, receipts = sqlite_app, []

    def book():
        raise TimeoutError

    def cancel(receipt):
        receipts.append(receipt)

    book.__annotations__ = {"return": None if why == "the effect returns None" else str}
    cancel.__annotations__ = {"receipt": str | None} if why == "the undo takes None" else {}
    effect = app.effect(book)
    effect.undo(cancel)
    with pytest.raises(OutcomeUnknown):
        effect.once("id")
    app.get("id").resolve("applied", **{"result": None} if why == "a person gave None" else {})
    with app.worker():
        assert (app.get("id").undo().result(PATIENCE)["left"], receipts) == ([], [None])


def test_no_run_of_the_programs_can_take_the_id_of_an_undo(app):
    travel, taken = Travel(app), "surefoot.undo/a"
    flow = trip(app, travel)
    parent = app.workflow(name="parent")(lambda: flow.run(taken))
    starter = app.workflow(name="starter")(lambda: flow.start(taken).id)
    for call in (
        flow.run,
        flow.start,
        lambda id: travel.book.once(id, "car"),
        lambda _: parent.run("p"),
        lambda _: starter.run("s"),
    ):
        with pytest.raises(Invalid, match="kept for undos"):
            call(taken)
    assert travel.log == []


def test_an_undo_whose_id_an_earlier_release_gave_away_is_refused(app, monkeypatch):
    flow = trip(app, Travel(app))
    with monkeypatch.context() as earlier:
        earlier.setattr("surefoot.core.undo.refuse_if_ours", lambda ref: None)
        result = flow.run("surefoot.undo/a")
    assert flow.run("surefoot.undo/a") == flow.run("a") == result
    with pytest.raises(Conflict, match="has its undo's id"):
        app.get("a").undo()


def test_a_step_that_is_not_yet_on_record_holds_what_its_body_was_given(app, monkeypatch):
    monkeypatch.setattr("surefoot.core.supervision.ANNOUNCE_AFTER", PATIENCE)
    travel, booked, release = Travel(app), threading.Event(), threading.Event()
    tool = app.step(name="tool")(lambda: (travel.book.once("flight", "flight"), booked.set(), release.wait())[0])
    flow = app.workflow(name="flow")(lambda: tool())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(flow.run, "id")
        try:
            assert booked.wait(PATIENCE)
            with pytest.raises(Conflict, match="while run 'id' has its result"):
                app.get("flight").undo()
        finally:
            release.set()
    assert running.result() == {"id": "FLIGHT"}


class LateCharge:
    """Its first attempt is given up on and declared not applied, and is then applied on `let_through`."""

    def __init__(self, app, **options):
        self.refunds, self.release, self._app = [], threading.Event(), app

        def charge() -> str:
            return self.release.wait() and "late"

        self._with_refund(app, charge, timeout=0.2, **options)
        with pytest.raises(OutcomeUnknown):
            self.flow.run("id")
        app.get("id").resolve("not_applied")

    def _with_refund(self, app, charge, **options):
        effect = app.effect(name="charge", **options)(charge)
        effect.undo(name="refund")(lambda receipt: self.refunds.append(receipt))
        self.flow = app.workflow(name="flow")(lambda: effect())

    def send_again(self, other_app, receipt, **options):
        """With no timeout, which a busy machine could exceed."""
        self._with_refund(other_app, lambda: receipt, **options)
        self.flow.run("id")

    def let_through(self):
        self.release.set()
        return eventually(lambda: self._app.get("id").describe()["findings"])


def test_an_undo_that_found_nothing_can_be_retried_for_a_receipt_that_came_after_it(app):
    late = LateCharge(app)
    app.get("id").cancel()
    with app.worker():
        linked = app.get("id").undo()
        assert linked.result(PATIENCE) == {"undone": [], "left": []}
        assert "retry" not in str(preview_of_undo(app, "id"))
        [finding] = late.let_through()
        assert finding.endswith("see what `surefoot undo` now says")
        assert "surefoot retry surefoot.undo/id" in str(preview_of_undo(app, "id"))
        for _ in range(2):
            linked.retry()
            assert ([each["name"] for each in linked.result(PATIENCE)["undone"]], late.refunds) == (
                ["charge"],
                ["late"],
            )


@pytest.mark.parametrize(
    ("receipt", "window", "is_duplicate"),
    [("second", None, True), ("late", None, True), ("second", 3600, True), ("late", 3600, False)],
)
def test_an_undo_names_a_duplicate_that_it_leaves(app, store, receipt, window, is_duplicate):
    late = LateCharge(app, dedupe_window=window)
    with contextlib.closing(surefoot.App(store)) as other:
        late.send_again(other, receipt, dedupe_window=window)
        late.let_through()
        why = ['it is a duplicate, with the receipt "late"'] * is_duplicate
        sections = preview_of_undo(app, "id")
        assert sections.get("Left applied", []) == [f"charge({{}}): {each}" for each in why]
        with other.worker():
            result = (linked := other.get("id").undo()).result(PATIENCE)
        assert (late.refunds, len(result["undone"]), [each["why"] for each in result["left"]]) == ([receipt], 1, why)
        assert linked.describe()["still_applied"] == [f"charge({{}}) ({each})" for each in why]


@pytest.mark.parametrize("is_parent_over", [False, True])
def test_a_prune_never_makes_a_reversed_effect_look_applied(app, programs, is_parent_over):
    travel = Travel(app)
    travel.trouble["book hotel"] = NotApplied("no rooms")
    child = trip(app, travel, undo=True)

    @app.workflow
    def parent() -> None:
        with contextlib.suppress(NotApplied):
            child.run("child")
        surefoot.approval("go on")

    handle = parent.start("id")
    with app.worker():
        eventually(lambda: is_suspended(handle) and "go on" in handle.describe()["reason"])
        if is_parent_over:
            handle.cancel()
        pruned = programs.surefoot("prune", "--older-than", "0s", "--status", "succeeded").stdout
        assert ("Pruned run 'surefoot.undo/child'" in pruned) == is_parent_over
        if not is_parent_over:
            handle.cancel()
        eventually(lambda: handle.status() == "cancelled")
        result = (linked := handle.undo()).result(PATIENCE)
    assert travel.log == ["book flight", "cancel FLIGHT"]
    assert (len(result["undone"]), len(result["left"])) == (not is_parent_over, is_parent_over)
    assert ("it may have been reversed" in linked.describe()["reason"]) == is_parent_over


def test_a_retry_warns_of_a_childs_undo_by_its_name(app, programs):
    travel = Travel(app)
    travel.trouble["book hotel"] = NotApplied("no rooms")
    child = trip(app, travel, undo=True)
    with pytest.raises(NotApplied):
        app.workflow(name="parent")(lambda: child.run("child")).run("id")
    told = programs.surefoot("retry", "id")
    assert "the undo 'surefoot.undo/child' was applied after the failed call" in told.stdout + told.stderr


def test_an_undo_keeps_its_report_once_the_undone_run_is_pruned(app, programs):
    travel = Travel(app)
    app.workflow(name="flow")(lambda: [travel.book("flight"), travel.mail("ann")]).run("id")
    with app.worker():
        report = (linked := app.get("id").undo()).result(PATIENCE)
    assert programs.surefoot("prune", "id").returncode == 0
    with pytest.raises(Conflict, match="no longer in the store"):
        linked.retry()
    assert linked.result(0) == report


def test_a_receipt_that_comes_after_its_run_was_pruned_is_logged(app, programs, caplog):
    late = LateCharge(app)
    app.get("id").cancel()
    assert programs.surefoot("prune", "id").returncode == 0
    late.release.set()
    eventually(lambda: "charge (call 1) of run 'id' was applied" in caplog.text and "pruned" in caplog.text)
