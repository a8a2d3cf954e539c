"""Actions on many runs, and `resolve --from`."""

import contextlib
import dataclasses
import io
import json
import re
from decimal import Decimal
from pathlib import Path

import pytest

import surefoot
from tests.support.programs import eventually, is_suspended


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def answer(monkeypatch, meanwhile):
    """The person says yes, but only after `meanwhile` has happened."""

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def readline(self, *_):
            meanwhile()
            return "y\n"

    monkeypatch.setattr("sys.stdin", Terminal())


def test_many_are_listed_first_and_a_yes_covers_only_that_list(cli, shop, app):
    for id in "ab":
        shop.park(id, f"order-{id}")
    call = ("resolve", "--workflow", "support", "--not-applied")
    said = cli(*call)
    assert said.code == 2 and all(text in said.out for text in (*shop.sent, "order-a", "order-b", "attempt 1"))
    consent = re.search("--yes --expect \\w+", said.err)[0].split()
    shop.park("c")
    changed = cli(*call, *consent)
    assert changed.code == 2 and "list has changed" in changed.err and len(app.runs(status="unknown")) == 3
    app.get("c").resolve("fail")
    assert "Resolved 2 of 2 effects" in cli(*call, *consent).out
    assert cli(*call, "--yes")[:2] == (0, "There is nothing to resolve.\n")


def test_an_effect_that_was_settled_or_sent_again_since_the_list_is_skipped(cli, shop, app, monkeypatch):
    for id in "ab":
        shop.park(id)
    with contextlib.suppress(surefoot.OutcomeUnknown):
        shop.refund.once("c", "order-7", 5)

    def meanwhile():
        app.get("a").resolve("not_applied")
        shop.park("a")
        app.get("c").resolve("applied", result={"id": "by hand"})

    answer(monkeypatch, meanwhile)
    said = cli("resolve", "--status", "unknown", "--applied", "--result", "{}")
    assert said.code == 1 and re.findall(r"Skipped (\w): It has changed", said.out) == ["a", "c"]
    assert [app.get(id).status() for id in "ab"] == ["unknown", "queued"] and app.get("c").result() == {"id": "by hand"}


def test_selecting_parents_reaches_each_childs_effect_once(cli, shop, app):
    parent = app.workflow(name="parent")(lambda: shop.refund.once("refund", "order-7", 5))
    for id in "ab":
        with pytest.raises(surefoot.OutcomeUnknown):
            parent.run(id)
    assert "gets None" in cli("resolve", "--workflow", "parent", "--applied").out
    done = cli("resolve", "--workflow", "parent", "--fail", "--yes", "--json").json()
    assert ([each["id"] for each in done["listed"]], done["done"]) == (["refund"], 1)


def test_retrying_many_names_the_resends_and_skips_a_run_that_moved_on(cli, app, monkeypatch):
    @app.effect(name="charge")
    def charge(cents):
        raise surefoot.NotApplied("declined")

    flow = app.workflow(name="flow")(lambda: charge(4900))

    def fail(id):
        with pytest.raises(surefoot.NotApplied):
            flow.run(id)

    fail("a"), fail("b")
    answer(monkeypatch, lambda: (app.get("a").retry(), fail("a")))
    said = cli("retry", "--status", "failed")
    assert said.code == 1 and said.out.count('can send charge (call 1) again: {"cents":4900}') == 2
    assert [app.get(id).status() for id in "ab"] == ["failed", "queued"]


def test_cancelling_many_takes_children_in_its_stride_and_leaves_other_workflows(cli, shop, app):
    top = app.workflow(name="top")(lambda: shop.ask.run("child", "go")).start("top")
    with app.worker():
        eventually(lambda: is_suspended(top) and is_suspended(app.get("child")))
    shop.support.start("queued", "a")
    said = cli("cancel", "--status", "waiting", "--yes")
    assert said.code == 0 and "Cancelled 2 of 2 runs" in said.out
    assert [each.id for each in app.runs(status="queued")] == ["queued"]


@dataclasses.dataclass
class Receipt:
    id: str
    cents: int
    fee: Decimal | None = None


@pytest.fixture
def settle(app, cli):
    """Parks two effects of a type, resolves from a file with their keys for A and B, and gives what each returns."""

    def settle(kind, text, *options, encoding="utf-8"):
        def pay():
            raise TimeoutError

        pay.__annotations__ = {"return": kind} if kind else {}
        effect = app.effect(name="pay")(pay)
        for id in "AB":
            with contextlib.suppress(surefoot.OutcomeUnknown):
                effect.once(id)
            text = text.replace(f"<{id}>", app.get(id).pending()[0].key)
        Path("export").write_text(text, encoding)
        said = cli("resolve", "--from", "export", "--yes", *options)
        statuses = [app.get(id).status() for id in "AB"]
        return said, [effect.once(id) if it == "succeeded" else it for id, it in zip("AB", statuses, strict=True)]

    return settle


LINES = "\n".join(json.dumps({"idempotency_key": f"<{id}>", "receipt": {"id": id, "cents": 1}}) for id in "AB")


@pytest.mark.parametrize(
    ("kind", "text", "options", "results"),
    [
        (str, "key,receipt\n<A>,007\n<B>,1e400\n", (), ["007", "1e400"]),
        (int, 'Payouts\n\nIdempotency Key,Result,Other\r\n<A>,"1,250.00","1,2"\r\n <B> ,7,x\r\n', (), None),
        (float, "key;result\n<A>;1.250,5\n<B>;2\n", (), [1250.5, 2]),
        (None, 'key,result\n<A>,12\n<B>,"{""n"": 1}"\n', (), ["12", {"n": 1}]),
        (None, "key\n<A>\n<A>\n<B>\n", (), [None, None]),
        (Receipt, LINES, (), [Receipt("A", 1), Receipt("B", 1)]),
        (
            Receipt,
            "key,ID,Cents,Fee,Status\n<A>,123,5,0.10,Succeeded\n<B>,x,6,,paid\n",
            (),
            [Receipt("123", 5, Decimal("0.10")), Receipt("x", 6)],
        ),
        (str, "ref\tid\n<A>\tre_1\n<B>\tre_2\n", ("--map", "key=ref", "--map", "result=id"), ["re_1", "re_2"]),
        (str, "key,result,outcome\n<A>,,not applied\n<B>,r,applied\n", (), ["queued", "r"]),
        (str, "key,status\n<A>,failed\n<B>,declined\n", ("--not-applied",), ["queued", "queued"]),
    ],
)
def test_a_providers_file_gives_each_effect_a_result_of_its_type(settle, kind, text, options, results):
    said, found = settle(kind, text, *options, encoding="utf-16" if "\t" in text else "utf-8-sig")
    assert (said.code, found) == (0, results or [1250, 7]), said


@pytest.mark.parametrize(
    ("kind", "rows", "options", "says"),
    [
        (str, "sf_0,r,paid", (), "line 3: No unknown effect has the key 'sf_0'"),
        (str, ",r,paid", (), "line 3: It has no key"),
        (str, "<B>,r,paid\n<B>,other,paid", (), "lines 3, 4: They differ"),
        (str, "<B>,r,pending", ("--applied",), "line 3: Its payment status is 'pending'"),
        (str, "<B>,r,failed", (), "line 3: Its payment status is 'failed'"),
        (str, "<B>,r,", (), "line 3: Other rows have a status"),
        (str, "<B>,,paid", (), "line 3: Its effect returns a JSON string, and it has none"),
        (int, "<B>,many,paid", (), 'line 3: Its effect returns a JSON integer, but it gives "many"'),
    ],
)
def test_a_row_in_doubt_is_reported_and_the_rest_are_used(settle, kind, rows, options, says):
    said, found = settle(kind, f"key,result,Payment Status\n<A>,1,paid\n{rows}\n", *options)
    assert (said.code, found) == (1, [kind(1), "unknown"]) and f"Skipped {says}" in said.out, said


@pytest.mark.parametrize(
    ("text", "options", "says"),
    [
        ("ref,id\n<A>,1\n", (), "--map FIELD=COLUMN"),
        ('{"ref": "<A>"}\n', (), "--map key=COLUMN"),
        ("key,result\n<A>,1\n<B>,1,2\n", (), "line 3"),
        ("key;result\n<A>;1.250\n", (), "--decimal"),
        ("key,status\n<A>,paid\n", ("--not-applied",), "does not say not applied"),
    ],
)
def test_a_file_that_cannot_be_trusted_settles_nothing(settle, text, options, says):
    said, found = settle(float, text, *options)
    assert said.code and says in said.out + said.err and found == ["unknown"] * 2, said
