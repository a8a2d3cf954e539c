import contextlib
import re
import threading

import pytest

import surefoot
from surefoot.api.selection import cause_of
from tests.support.programs import eventually


def test_what_needs_a_person_is_grouped_by_cause_with_the_workers_and_the_day(cli, shop, app):
    release = threading.Event()
    hang = app.step(name="hang", deadline=0.05)(lambda: release.wait())
    for id in "abc":
        shop.park(id, f"order-{id}")
    shop.carry(shop.ask.start("asking", "ok?"))
    with app.using(tenant="europe"):
        shop.park()
    slow = app.workflow(name="slow")(lambda: hang()).start("slow")
    with app.worker(), contextlib.ExitStack() as stack:
        stack.callback(release.set)
        eventually(lambda: slow.status() == "stalled")
        said, everywhere = cli("status").out, cli("status", "--all-tenants", "--json").json()
    for line in (
        r"5 runs: 3 unknown, 1 stalled, 1 waiting$",
        r"  3 runs of support are unknown: refund may or may not have happened, since .*\n.*slow is stalled: hang is",
        r"  1 run of ask is waiting for 'ok\?', since .*\. The first wakes at ",
        r"  The worker in process \d+ on .* of 16 places",
        r"  unknown   ·{22}..  3$",
        r"Other tenants have 1 run",
    ):
        assert re.search("^" + line, said, re.MULTILINE), (line, said)
    assert everywhere["causes"][0]["runs"] == sum(everywhere["chart"]["series"]["unknown"]) == 4


def test_a_run_is_found_by_its_workflow_and_by_the_key_of_an_effect(cli, shop, app):
    shop.drops_reply = False
    for id in "ab":
        shop.support.run(id, "order-7")
    with pytest.raises(ZeroDivisionError):
        app.workflow(name="quotes")(lambda value: 1 / 0).run("c", {"key": shop.sent[0]})

    def found(*options):
        return [each["id"] for each in cli("runs", "--json", *options).json()]

    assert (found("--workflow", "support"), found("--workflow", "supp")) == (["b", "a"], [])
    assert (found("--key", shop.sent[0]), found("--key", shop.sent[0][:-1])) == (["a"], [])
    assert found("--key", shop.sent[0], "--tenant", "other") == []

    @app.workflow(name="chat")
    def chat(is_first):
        if is_first:
            shop.refund("order-8", 1)
            surefoot.continue_as_new(False)

    chat.run("d", True)
    assert found("--key", shop.sent[-1]) == ["d"]


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("pay (call 12) may or may not have happened", "pay may or may not have happened"),
        (
            'an effect in run "it\'s" may or may not have happened',
            "an effect in another run may or may not have happened",
        ),
        ("its child run 'a' is blocked", "a child run is blocked"),
        ('recorded step a({"x":"(1)"}), found step b({})', "recorded step a, found step b"),
    ],
)
def test_a_cause_leaves_out_what_is_particular_to_one_run(reason, cause):
    assert cause_of(reason) == cause


def test_flagged_runs_that_have_ended_need_a_person_too(cli, shop, app):
    slip = app.step(name="slip")(lambda: shop.refund("order-7", 1))

    @app.workflow(name="flow")
    def flow():
        with pytest.raises(surefoot.NoRun):
            slip()

    flow.run("first"), flow.run("second")
    assert "2 runs of flow have succeeded: refused: The effect refund" in cli("status").out
