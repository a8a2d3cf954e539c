import asyncio
import re
from urllib.parse import unquote, urlsplit

import pytest

import surefoot
from surefoot.cli.target import without_password
from tests.support.programs import eventually, is_suspended


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def in_order(text, *pieces):
    return re.search(".*".join(map(re.escape, pieces)), text, re.DOTALL)


def test_a_killed_run_reads_in_order_and_its_printed_command_settles_it(cli, paste, programs, provider):
    agent = programs.write("""
        app = surefoot.App()
        @app.step
        def draft(order): return "Sorry"
        @app.effect
        def refund(order, cents):
            post("/refunds", order, surefoot.current().key)
            die()
        @app.workflow
        def support(order):
            return [draft(order), refund(order, 1200)]
        print(support.run("ticket", "order-7"))
    """)
    assert programs.run(agent).returncode == -9
    said = cli("show", "ticket")
    assert said.code == 0
    assert in_order(
        said.out,
        "ticket is unknown",
        "its owner is gone",
        'draft(order="order-7") -> "Sorry"',
        'refund(order="order-7", cents=1200) -> outcome unknown',
        '{"order":"order-7","cents":1200}',
        provider.effects[0].key,
    )
    assert paste(said.out, "--attempt 1 --applied").code == 0
    assert programs.run(agent).stdout == "['Sorry', None]\n"
    assert len(provider.effects) == 1
    shown = cli("show", "ticket").out
    assert in_order(
        shown, "has succeeded", "owner died", "resolved as applied by", "Resumed", 'returned ["Sorry",null]'
    )


@pytest.mark.parametrize("id", ["two words", "--fail", "it's $(touch x); `y`", "line\nbreak\x1b[2J", "注文"])
def test_printed_commands_carry_any_id_with_its_store_and_tenant(cli, paste, shop, app, store, monkeypatch, id):
    monkeypatch.delenv("SUREFOOT_STORE")
    with app.using(tenant="a shop"):
        shop.park(id)
        asking = shop.carry(shop.ask.start(id + "?", id))
    scope = ("--store", store, "--tenant", "a shop", "--")
    assert paste(cli("show", *scope, id).out, "--not-applied").code == 0
    assert cli("show", "--json", *scope, id).json()["calls"][1]["settlements"][0]["outcome"] == "not_applied"
    assert paste(cli("show", *scope, id + "?").out, "surefoot reject").code == 0
    assert shop.carry(asking, "succeeded").result() is False


def test_a_command_printed_before_a_second_send_is_refused(cli, paste, shop):
    shop.park()
    before = cli("show", "ticket").out
    assert paste(before, "--not-applied").code == 0
    shop.park()
    again = paste(before, "--not-applied")
    assert again.code == 2 and "expected attempt 1, found 2" in again.err
    assert len(shop.sent) == 2
    assert in_order(cli("show", "ticket").out, "resolved as not applied", "sent again, as attempt 2", "--attempt 2")


@pytest.mark.parametrize(
    ("address", "printed"),
    [
        ("postgresql://u:hunter2@db:5/x?sslmode=require&schema=s", "postgresql://u@db:5/x?sslmode=require&schema=s"),
        ("postgres://u@db/x?password=hunter2&sslpassword=hunter2&pass%77ord=hunter2", "postgres://u@db/x"),
        ("postgresql://u:hun?ter:2@db/x", "postgresql://u@db/x"),
        ("postgresql:///x?host=/run/db", "postgresql:///x?host=/run/db"),
        ("/data/a:b@c.db", "/data/a:b@c.db"),
    ],
)
def test_an_address_loses_its_password_and_nothing_else(address, printed):
    assert without_password(address) == printed


def test_no_output_holds_the_password_of_a_real_store(cli, paste, shop, app, postgres_store, monkeypatch):
    password = urlsplit(postgres_store).password
    with app.using(store=postgres_store):
        shop.park()
    shown = cli("show", "ticket", "--store", postgres_store)
    outputs = repr((shown, cli("runs", "--store", postgres_store)))
    assert password not in outputs and unquote(password) not in outputs
    monkeypatch.setenv("PGPASSWORD", unquote(password))
    assert paste(shown.out, "--applied").code == 0


def test_a_parent_shows_the_unknown_effect_of_its_child(cli, paste, shop, app):
    parent = app.workflow(name="parent")(lambda: shop.refund.once("refund:7", "order-7", 5))
    with pytest.raises(surefoot.OutcomeUnknown):
        parent.run("top")
    said = cli("show", "top").out
    assert in_order(said, "as run 'refund:7'", "refund:7 is unknown", '{"order":"order-7","cents":5}', shop.sent[0])
    assert paste(said, "--applied").code == 0
    assert parent.run("top") is None and len(shop.sent) == 1


@pytest.mark.parametrize("damage", ["delete_event", "alter_event"])
def test_a_damaged_run_names_the_revision_and_exits_1(cli, shop, raw, damage):
    shop.park()
    getattr(raw, damage)("ticket", 3)
    for command in ("show", "watch", "resolve --applied", "cancel", "retry", "approve", "signal x"):
        verb, *rest = command.split()
        said = cli(verb, "ticket", *rest)
        assert (said.code, said.out) == (1, "") and "revision 3" in said.err, command
    said = cli("show", "ticket", "--json")
    assert said.code == 1 and said.json()["damaged"] and "revision 3" in said.json()["reason"]


def test_a_long_run_is_shortened_unless_all_is_asked_for(cli, shop, app):
    @app.workflow
    def long():
        for number in range(80):
            shop.draft(str(number))
        shop.refund("x" * 5000, 1)

    with pytest.raises(surefoot.OutcomeUnknown):
        long.run("long")
    short, whole = cli("show", "long").out, cli("show", "long", "--all").out
    assert short.count(" draft(") + int(re.search(r"(\d+) more; --all", short)[1]) == 80 == whole.count(" draft(")
    assert "x" * 5000 in whole and "x" * 5000 not in short and "show --all" in short
    assert cli("show", "long", "--json").json() == app.get("long").describe()


def test_a_family_is_a_tree_and_a_wide_one_keeps_those_that_need_a_person(cli, shop, app):
    @app.workflow(name="middle")
    def middle():
        for number in range(40):
            shop.ask.start(f"ask-{number}", "go")
        shop.refund.once("refund", "order-7", 10**22)

    with pytest.raises(surefoot.OutcomeUnknown):
        app.workflow(name="top")(lambda: middle.run("middle")).run("top")
    said = cli("show", "top").out
    assert in_order(
        said, "\ntop  top  unknown\n└─ middle  middle  unknown\n   └─ ask-0  ask  queued\n", "└─ …  12 more"
    )
    assert "   └─ refund  refund  unknown" in said and str(10**22) in said and "$int" not in said
    assert cli("show", "top", "--all").out.count("└─ ask-") == 40
    assert in_order(cli("show", "ask-3").out, "\ntop  top", "\n└─ middle", "\n   └─ ask-3")


def test_the_tree_outlasts_a_new_generation_and_the_pruning_of_the_old_one(cli, shop, app):
    @app.workflow(name="middle")
    def middle(is_first):
        if is_first:
            shop.ask.start("bottom", "go")
            surefoot.continue_as_new(False)
        shop.refund("order-7", 1)

    with pytest.raises(surefoot.OutcomeUnknown):
        app.workflow(name="top")(lambda: middle.run("middle", True)).run("top")
    assert "of 1 stream" in cli("prune", "--history", "middle").out
    for id in ("top", "bottom"):
        assert in_order(cli("show", id).out, "\ntop  top", "\n└─ middle", "\n   └─ bottom")


def test_a_blocked_run_says_how_to_go_on(cli, paste, shop, app, store):
    shop.park()
    app.get("ticket").resolve("applied")
    changed = surefoot.App(store)
    with pytest.raises(surefoot.Blocked):
        changed.workflow(name="support")(lambda order: "no calls at all").run("ticket", "order-7")
    changed.close()
    said = cli("show", "ticket")
    assert said.code == 0 and in_order(said.out, "ticket is blocked", "draft", "mend the code")
    assert paste(said.out, "retry").code == 0
    assert shop.support.run("ticket", "order-7") is None


def test_a_timeout_beyond_the_calendar_is_shown(cli, shop, app):
    shop.carry(app.workflow(name="patient")(lambda: surefoot.wait("x", timeout=1e18)).start("patient"))
    assert "times out  9998" in cli("show", "patient").out


def test_markup_and_escapes_stay_text(cli, shop, app):
    nasty = "[bold]a[/nope]:smile:{0}%s\x1b]0;title\x07\x9b2J\u202e\r\nforged"

    @app.step(name=nasty)
    def speak(text):
        surefoot.progress(text)
        surefoot.emit(text)
        return text

    @app.workflow(name=nasty + "!")
    def flow(text):
        speak(text)
        surefoot.wait(text, bool, details=text)
        shop.refund(text, 1)

    shop.complaint, scope = nasty, ("--tenant", nasty)
    with app.using(tenant=nasty):
        handle = flow.start(nasty, nasty)
        outputs = [cli("runs", "--all-tenants")]
        shop.carry(handle)
        outputs += [cli("runs", *scope), cli("show", nasty, *scope), cli("approve", nasty, "--by", nasty, *scope)]
        shop.carry(handle, "unknown")
        outputs += [cli("show", nasty, *scope), cli("resolve", nasty, "--fail", "--note", nasty, *scope)]
        shop.carry(handle, "failed")
        outputs += [cli(verb, nasty, *scope) for verb in ("show", "watch", "cancel", "retry", "cancel")]
    outputs.append(cli("show", nasty))
    for said in outputs:
        text = said.out + said.err
        assert "[bold]a[/nope]:smile:{0}%s" in text
        assert text.replace("\n", "").isprintable()
        assert not re.search(r"^\s*forged", text, re.MULTILINE)


def test_runs_that_wait_on_each_other_are_each_told_once(cli, app):
    @app.workflow
    async def meet(others: list[str]):
        await asyncio.gather(*(app.get(id).aio.result() for id in others))

    for id in "abc":
        asyncio.run(meet.start(id, sorted(set("abc") - {id})))
    with app.worker():
        eventually(lambda: all(map(is_suspended, app.runs())))
    said = cli("show", "a").out
    assert [said.count(f"It waits on another run. {id} is") for id in "abc"] == [0, 1, 1]


def test_awaited_runs_that_are_left_out_are_counted(cli, shop, app):
    others = [shop.ask.start(f"ask-{number}", "go").id for number in range(22)]

    @app.workflow
    async def gather_all():
        await asyncio.gather(*(app.get(id).aio.result() for id in others))

    top = asyncio.run(gather_all.start("top"))
    with app.worker():
        eventually(lambda: all(map(is_suspended, app.runs())))
    assert "It waits on 2 more runs" in cli("show", top.id).out
    assert cli("show", top.id, "--all").out.count("surefoot approve") == 22


def test_a_failure_shows_the_programs_own_frames_down_to_the_step(app, cli):
    @app.step
    def price() -> int:
        return {}["missing price"]

    with pytest.raises(KeyError):
        app.workflow(name="quote")(lambda: price() + 1).run("id")
    shown = cli("show", "id").out
    assert '{}["missing price"]' in shown and "price() + 1" in shown and "surefoot/engine" not in shown
    assert "surefoot/engine" in cli("show", "id", "--all").out
