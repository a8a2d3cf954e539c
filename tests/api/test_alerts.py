import asyncio
import contextlib
import json
import re

import pytest

import surefoot
from surefoot import Invalid, cli
from surefoot.core.alerts import KINDS
from tests.support.programs import eventually

LEASE = 1e6  # so that a jump of the clock loses no owner


@pytest.fixture
def apps(store):
    with contextlib.ExitStack() as stack:
        yield lambda address=store, **options: stack.enter_context(
            contextlib.closing(surefoot.App(address, **{"lease": LEASE} | options))
        )


def pager(app, *kinds, heard=None, is_async=False):
    """Gives the app a handler, and returns what that hears."""
    heard = [] if heard is None else heard
    note = app.step(name="note")(lambda id: None)

    def in_def(update):
        note(update.run_id)
        heard.append(update)

    async def in_async(update: surefoot.Update) -> None:
        await note.aio(update.run_id)
        heard.append(update)

    app.on(*kinds or KINDS)(app.workflow(name="page")(in_async if is_async else in_def))
    return heard


def register(app):
    with app.worker():
        pass


def hear(clock, app):
    with app.worker():
        clock.advance(1.5)


def told(heard):
    return sorted((each.kind, each.run_id, each.name) for each in heard)


def failing(app):
    @app.step(name="parse")
    def parse():
        raise ValueError("no <total>")

    return app.workflow(name="read")(lambda: parse())


def fail(workflow, id):
    with pytest.raises(ValueError, match="no <total>"):
        workflow.run(id)


def lose_the_reply():
    raise ConnectionError("reset")


def command(capsys, store, *words):
    with pytest.raises(SystemExit) as ended:
        cli.main([*words, "--store", store])
    assert not ended.value.code
    return capsys.readouterr()


PAYER = """
    app = surefoot.App()

    @app.effect
    def pay(invoice):
        post("/pay", invoice)
        die()

    @app.workflow
    def settle(invoice):
        pay(invoice)
"""
PAGER = """
    @app.effect
    def tell(text):
        post("/chat", text)

    @app.on("unknown", "blocked", "failed")
    @app.workflow
    def page(update: surefoot.Update):
        tell(json.dumps([update.kind, update.run_id, update.call, update.name, update.message]))
"""


@pytest.mark.parametrize("survivor", ["\n    app = surefoot.App()\n", PAYER], ids=["another program", "the same"])
def test_a_worker_is_killed_inside_an_effect_and_the_one_that_is_left_alerts_once(programs, provider, app, survivor):
    programs.write(PAYER + PAGER, "payer.py")
    programs.write(survivor + PAGER, "left.py")
    register_only = "import payer\nwith payer.app.worker(): pass\npayer.settle.start('invoice-7', 'INV-7')"
    killed = programs.run("-c", f"{register_only}\nwith payer.app.worker(): payer.time.sleep(60)")
    assert (killed.returncode, [each.path for each in provider.effects]) == (-9, ["/pay"]), killed.stderr
    left = programs.start("-m", "surefoot", "worker", "left.py")
    eventually(lambda: app.runs(workflow="page", status="succeeded"))
    left.terminate()
    programs.finish(left)
    reason = "pay (call 1) may or may not have happened: its process died or lost the run during the attempt"
    assert [(each.path, json.loads(each.body)) for each in provider.effects[1:]] == [
        ("/chat", ["unknown", "invoice-7", 1, "pay", reason])
    ]
    assert {each.id: each.status() for each in app.runs()} == {
        "invoice-7": "unknown",
        "page@invoice-7/unknown/1": "succeeded",
    }
    assert [row.alerts for row in app._place().engine.store.read(lambda r: r.alerts().handlers())] == [0, 0, 0]


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])
def test_troubles_that_came_and_went_with_no_worker_reach_one_of_three_workers_once(clock, apps, is_async):
    heard, workers, program = [], [apps() for _ in range(3)], apps(tenant="acme")
    for each in workers:
        pager(each, heard=heard, is_async=is_async)
    read, pay = failing(program), program.effect(name="pay")(lose_the_reply)
    fail(read, "too early")
    register(workers[0])
    fail(read, "bill")
    read.get("bill").retry()
    fail(read, "bill")
    with pytest.raises(surefoot.OutcomeUnknown):
        pay.once("payment")
    pay.get("payment").resolve("applied")
    with workers[0].worker(), workers[1].worker(), workers[2].worker():
        clock.advance(1.5)
    assert sorted((each.kind, each.workflow, each.call, each.name, each.message) for each in heard) == [
        *[("failed", "read", 1, "parse", "ValueError: no <total>")] * 2,
        (
            *("unknown", "pay", 1, "pay"),
            "pay (call 1) may or may not have happened: its attempt ended with ConnectionError: reset",
        ),
    ]
    assert {(each.tenant, each.status is surefoot.Status(each.kind)) for each in heard} == {("acme", True)}
    handlers = program.runs(labels={"surefoot.alert": "failed"}, status="succeeded")
    assert sorted(each.id for each in handlers) == ["page@bill/failed", "page@bill/failed.2"]  # as after any crash


def test_an_unknown_effect_alerts_once_however_it_is_tried_again_and_its_parent_not_at_all(clock, apps):
    app, sent = apps(), []

    @app.effect(name="pay", dedupe_window=3600, heal=True, backoff=0)
    def pay(invoice):
        sent.append(invoice)
        lose_the_reply()

    settle = app.workflow(name="settle")(lambda invoice: pay.once(f"pay:{invoice}", invoice))
    with pytest.raises(surefoot.OutcomeUnknown):
        settle.run("old", "old")
    heard = pager(app)
    with app.worker():
        settle.start("new", "new")
        for _ in range(3):
            clock.advance(1)
            clock.shift(100)
        for invoice in ("old", "new"):
            app.get(f"pay:{invoice}").resolve("not_applied")
        clock.advance(1.5)
    assert min(sent.count("old"), sent.count("new")) > 8
    assert told(heard) == [("unknown", "pay:new", "pay")]


def test_an_effect_that_a_resend_settles_alerts_nobody(clock, apps):
    app, replies = apps(), [lose_the_reply, lambda: "receipt"]
    pay = app.effect(name="pay", dedupe_window=3600)(lambda: replies.pop(0)())
    heard, settle = pager(app), app.workflow(name="settle")(lambda: pay())
    run = settle.start("one")
    hear(clock, app)
    assert (run.result(timeout=0), heard) == ("receipt", [])


def test_a_call_that_stalls_in_each_attempt_alerts_once(clock, apps):
    app = apps()

    @app.step(name="search", deadline=0.3, grace=0, on_stall="retry", retries=3)
    async def search():
        await clock.aio.sleep(0.6)

    async def research():
        await search()

    heard, workflow = pager(app), app.workflow(name="research")(research)
    run = asyncio.run(workflow.start("one"))
    with app.worker():
        clock.advance(2.5)
    assert sum(each.kind == "stalled" for each in run.watch()) == 2
    assert [(each.kind, each.call, each.message) for each in heard if each.kind == "stalled"] == [
        ("stalled", 1, "search (call 1) is making no progress")
    ]


def test_waiting_means_for_a_person(clock, apps):
    app = apps()
    think, one = app.step(name="think")(lambda turn: turn), app.limit("one", concurrency=1)
    child = app.workflow(name="child", limit=one)(lambda: surefoot.sleep(1e5))
    code = {
        "asks": lambda: surefoot.approval("pay", details={"cents": 5, "scan": b"\xff"}),
        "waits": lambda: surefoot.wait("go"),
        "answered early": lambda: surefoot.wait("go", int),
        "answered wrongly": lambda: surefoot.wait("go", int),
        "only looks": lambda: surefoot.wait("go", timeout=0),
        "has a child": lambda: child.run("sleeps"),
        "has a queued child": lambda: child.run("queued"),
    }
    do = app.workflow(name="do")(lambda what: code[what]())
    spend = app.workflow(name="spend", budget={"calls": 1})(lambda: [think(1), think(2)])
    heard = pager(app, "waiting")
    runs = {what: do.start(what, what) for what in code} | {"spends": spend.start("spends")}
    runs["answered early"].signal("go", 1)
    runs["answered wrongly"].signal("go", "one")
    hear(clock, app)
    hear(clock, app)
    by_run = {each.run_id: each for each in heard}
    assert told(heard) == [
        ("waiting", "answered wrongly", "go"),
        ("waiting", "asks", "pay"),
        ("waiting", "spends", "budget"),
        ("waiting", "waits", "go"),
    ]
    assert by_run["asks"].data == {"cents": 5, "scan": b"\xff"}
    for id, update in by_run.items():
        assert repr(runs[id].pending()[0].id) in update.message


def test_changed_code_alerts_each_time_that_it_blocks_a_run(clock, apps):
    def program(argument):
        step = (app := apps()).step(name="think")(lambda prompt: prompt)
        return app, app.workflow(name="chat")(lambda: [step(argument), surefoot.sleep(2)])

    (old, chat), (new, _) = program("old"), program("new")
    heard, run = pager(new), chat.start("one")
    hear(clock, old)
    clock.shift(2)
    hear(clock, new)
    run.retry()
    hear(clock, new)
    assert told(heard) == [("blocked", "one", "think")] * 2
    assert heard[0].message == run.describe()["reason"]


def test_a_rewound_run_alerts_for_its_approval_and_for_failing_again(clock, apps):
    app, amounts = apps(), [5, 6]
    choose, pay = app.step(name="choose")(lambda: amounts.pop(0)), app.effect(name="pay")(lambda cents: None)
    heard, run = pager(app), app.workflow(name="settle")(lambda: [pay(choose()), 1 / 0]).start("one")
    hear(clock, app)
    run.rewind(1)
    hear(clock, app)
    [asked] = run.pending()
    run.signal(asked.id, True)
    hear(clock, app)
    assert [each.kind for each in heard] == ["failed", "waiting", "failed"]
    assert repr(asked.id) in heard[1].message and heard[1].data == asked.details


def test_a_handler_whose_undo_is_unknown_starts_no_handler(clock, apps):
    app = apps()
    send = app.effect(name="send")(lambda: None)
    send.undo(lambda receipt: lose_the_reply())
    app.on(*KINDS)(app.workflow(name="page", undo=True)(lambda update: [send(), 1 / 0]))
    failing(app).start("bill")
    hear(clock, app)
    hear(clock, app)
    assert (len(app.runs(workflow="page")), bool(app.runs(status="unknown"))) == (1, True)


def test_a_damaged_run_alerts_as_blocked(clock, apps, raw):
    app = apps()
    heard = pager(app)
    app.workflow(name="job")(lambda: None).start("one")
    raw.alter_event("one", 1)
    hear(clock, app)
    assert [(each.kind, each.run_id, each.workflow) for each in heard] == [("blocked", "one", "job")]
    assert "revision 1" in heard[0].message


def test_the_trouble_of_a_handler_or_its_descendants_starts_no_handler(clock, apps):
    app = apps()
    read, send = failing(app), app.effect(name="send")(lose_the_reply)
    from_a_body = app.step(name="from a body")(lambda: read.start("grandchild") and None)
    child = app.workflow(name="child")(lambda: [from_a_body(), surefoot.wait("go")])

    @app.on(*KINDS)
    @app.workflow(name="page")
    def page(update):
        child.start("child")
        send.once("message")

    read.start("x" * 512)
    hear(clock, app)
    hear(clock, app)
    assert sorted((each.id[:7], each.status()) for each in app.runs()) == [
        ("child", "waiting"),
        ("grandch", "failed"),
        ("message", "unknown"),
        ("page@xx", "unknown"),
        ("xxxxxxx", "failed"),
    ]


def test_a_handler_whose_limit_has_no_key_is_blocked_and_holds_up_no_other_alert(clock, apps):
    app = apps()
    each = app.limit("each", concurrency=1).by(lambda update: {"good": "key"}[update.run_id])
    app.on("failed")(app.workflow(name="page", limit=each)(lambda update: None))
    read = failing(app)
    read.start("bad"), read.start("good")
    hear(clock, app)
    assert {run.id[:8]: run.status() for run in app.runs(workflow="page")} == {
        "page@bad": "blocked",
        "page@goo": "succeeded",
    }


def test_a_handler_that_cannot_be_started_keeps_its_alerts_and_holds_up_no_run(clock, apps, caplog):
    def page(update) -> "Missing": ...  # noqa: F821

    broken, mended = apps(), apps()
    broken.on("failed")(broken.workflow(name="page")(page))
    heard, job = pager(mended, "failed"), broken.workflow(name="job")(lambda: "done")
    register(broken)
    fail(failing(broken), "bill")
    run = job.start("job")
    hear(clock, broken)
    assert (run.result(timeout=0), caplog.text.count("page cannot be started for run 'bill'")) == ("done", 1)
    hear(clock, mended)
    assert told(heard) == [("failed", "bill", "parse")]


def test_one_early_signal_spares_one_of_two_waits_its_alert(clock, apps):
    async def both():
        await asyncio.gather(surefoot.aio.wait("go"), surefoot.aio.wait("go"))

    heard = pager(app := apps())
    asyncio.run(app.workflow(name="both")(both).start("one")).signal("go")
    hear(clock, app)
    assert [each.call for each in heard] == [each.call for each in app.get("one").pending()] == [2]


def test_an_owner_that_is_silent_is_replaced_only_inside_an_effect_and_old_ones_alert_nobody(clock, apps, raw):
    caller, watcher = apps(), apps(lease=10)
    step = caller.step(name="think")(lambda: clock.sleep(4))
    effect = caller.effect(name="pay")(lambda: clock.sleep(4))
    do = caller.workflow(name="do")(lambda what: step() if what == "step" else effect())
    heard = pager(watcher, "unknown")
    with caller.worker(drain=0):
        runs = {what: do.start(what, what) for what in ("step", "effect", "old effect")}
        clock.advance(0.3)
        clock.shift(1)
        raw.sql("UPDATE streams SET lease_until = ? WHERE name = 'old effect'", clock.now() - 0.5)
        with watcher.worker():
            clock.shift(1)
            raw.sql("UPDATE streams SET lease_until = ? WHERE name <> 'old effect'", clock.now())
            clock.advance(1.2)
            before = list(heard)  # a worker that knows the workflow may yet take it
            clock.shift(10)
            clock.advance(3)
    assert (before, told(heard)) == ([], [("unknown", "effect", "pay")])
    assert runs["step"].status() == "succeeded"
    lost = "SELECT name, body FROM events JOIN streams ON stream = serial WHERE workflow = 'do'"
    assert {name for name, body in raw.sql(lost) if b"run.owner_lost" in body} == {"effect", "old effect"}


def test_status_shows_what_waits_and_neither_an_import_nor_a_prune_fires_again(clock, apps, store, tmp_path, capsys):
    app, copy, file = apps(lease=5), str(tmp_path / "copy.db"), tmp_path / "export.jsonl"
    heard, read, pay = pager(app, "failed", "unknown"), failing(app), app.effect(name="pay")(lose_the_reply)
    register(app)
    fail(read, "bill")
    with pytest.raises(surefoot.OutcomeUnknown):
        pay.once("payment")
    clock.shift(60)
    assert (
        "page is started on failed, unknown. No running worker has this handler. Not started yet: 2 alerts, the oldest"
    ) in " ".join(command(capsys, store, "status").out.split())
    assert "Left out 2 alerts" in command(capsys, store, "export").err
    hear(clock, app)
    assert "Not started" not in command(capsys, store, "status").out
    file.write_text(command(capsys, store, "export", "bill", "payment").out)
    pager(other := apps(copy), heard=heard)
    register(other)
    command(capsys, copy, "import", str(file))
    command(capsys, copy, "verify", "--rebuild")
    assert "Pruned" in command(capsys, store, "prune", "--older-than", "0").out
    other.effect(name="pay")(lose_the_reply)
    for each in (app, other):
        each.get("payment").recheck()
        hear(clock, each)
    assert told(heard) == [("failed", "bill", "parse"), ("unknown", "payment", "pay")]


def test_a_prune_of_the_whole_store_forgets_a_handler_that_no_worker_has(clock, apps, store, capsys):
    old, new = apps(lease=5), apps(lease=5)
    pager(old, "failed", "blocked")
    pager(new, "blocked")
    register(old)
    fail(failing(old), "bill")
    clock.shift(60)
    with new.worker():
        assert "orget" not in command(capsys, store, "prune", "--all-tenants").out
        for words, verb in [(["--dry-run"], "Would forget"), ([], "Forgot")]:
            said = command(capsys, store, "prune", "--all-tenants", "--older-than", "0", *words).out
            assert f"{verb} the handler page for 'failed', and its 1 alert" in said
        lines = json.loads(command(capsys, store, "status", "--json").out)["alerts"]
    assert lines == [{"text": "page is started on blocked.", "is_worrying": False}]


def test_mistakes_are_refused_at_the_decorator_by_name():
    app = surefoot.App()
    for kinds, message in [
        ((), "needs the kinds of alert"),
        ((print,), "needs the kinds of alert"),
        (("failed", "cancelled"), "no kind of alert 'cancelled'"),
        ((["failed"],), "no kind of alert ['failed']"),
    ]:
        with pytest.raises(Invalid, match=re.escape(message)):
            app.on(*kinds)

    def counts(update: int): ...

    for function, message in [
        (lambda update: 1, "@app.on goes directly above @app.workflow"),
        (app.effect(name="effect")(lambda update: 1), "above @app.workflow"),
        (surefoot.App().workflow(name="foreign")(lambda update: 1), "above @app.workflow"),
        (app.workflow(name="none")(lambda: 1), "none must take one argument"),
        (app.workflow(name="two")(lambda update, more: 1), "two must take one argument"),
        (app.workflow(name="ignores", ignore=["update"])(lambda update: 1), "ignores must take one argument"),
        (app.workflow(name="counts")(counts), "counts must take one argument, the alert, as a surefoot.Update"),
    ]:
        with pytest.raises(Invalid, match=message):
            app.on(surefoot.Status.FAILED)(function)
