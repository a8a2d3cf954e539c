import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.proof.crashtest.diff import Difference, Expected, among_effects, among_facts, neutral
from surefoot.proof.crashtest.evidence import is_json, world_lines
from surefoot.proof.crashtest.points import Point, while_recovering

lines = st.lists(st.text("ab1 /.<>*(\n", max_size=8), max_size=5)


@given(lines, st.randoms())
def test_order_does_not_matter(clean, random):
    assert Expected(clean, clean).compare(random.sample(clean, len(clean))) == Difference()


@given(st.lists(st.tuples(*[st.text("ab1 /.<>*(\n", max_size=8)] * 2), min_size=1, max_size=5))
def test_whatever_varies_one_more_or_one_fewer_is_seen(pairs):
    first, second = map(list, zip(*pairs, strict=True))
    expected = Expected(first, second)
    assert expected.compare(first) == expected.compare(second) == Difference()
    assert expected.compare([*first, first[0]]).repeated
    assert expected.compare(first[1:]).missing


def test_only_the_parts_that_vary_are_set_aside():
    def run(cents=1200):
        return [f'/refund {{"id": "{uuid.uuid4()}", "order": "{order}", "cents": {cents}}}' for order in "ab"]

    expected = Expected(run(), run()[::-1])
    assert expected.compare(run()) == Difference()
    assert len(expected.compare(run(cents=1300)).unexpected) == 2
    one_twice = expected.compare([run()[0], run()[0]])
    assert (len(one_twice.repeated), len(one_twice.missing)) == (1, 1)


def test_free_text_may_vary_in_length():
    expected = Expected(["/email to ada: We are sorry."], ["/email to ada: Our apologies, truly."])
    assert expected.compare(["/email to ada: Forgive us, please, do."]) == Difference()
    assert expected.compare(["/email to bob: We are sorry."]).unexpected


@pytest.mark.parametrize("form", ['/pay {{"id": "{}", "cents": {}, "sign": "{}"}}', "/pay id={}&cents={}&sign={}"])
def test_a_field_between_two_that_vary_freely_is_still_compared(form):
    expected = Expected([form.format("a/b", 1200, "c")], [form.format("d", 1200, "e/f=")])
    assert expected.compare([form.format("/g/", 1200, "h==")]) == Difference()
    assert expected.compare([form.format("/g/", 2400, "h==")]).unexpected


@pytest.mark.parametrize("write", [datetime.isoformat, datetime.timestamp, "{:%H:%M:%S}".format, "{:%F %R}".format])
def test_a_time_may_move_as_far_as_the_clock_has_and_no_further(write):
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0)

    def at(minutes):
        return [f"/book {write(midnight + timedelta(minutes=minutes))}"]

    expected = Expected(at(-1), at(-1))
    assert expected.compare(at(-1), 600) == expected.compare(at(9), 600) == Difference()
    assert expected.compare(at(30), 600).unexpected == at(30)
    assert expected.compare(at(-30), 600).unexpected


def test_the_present_is_masked_and_other_times_are_kept():
    now = datetime.now(UTC)
    for written in (now.isoformat(), str(now), f"{time.time()}", f"{time.time_ns()}", f"{time.time() * 1000:.0f}"):
        assert neutral(f"at {written}").startswith("at <time>")
    for kept in ("2001-02-03T04:05:06", "1000000000", "9999-99-99 00:00:00", "order-1200"):
        assert neutral(kept) == kept


@pytest.mark.parametrize(
    ("found", "repeated", "unexpected"),
    [(["/pay 1", "/pay 2"], ["/pay 2"], []), (["/pay 2"], [], ["/pay 2"]), (["/pay 1", "/new"], [], ["/new"])],
)
def test_a_second_effect_on_a_path_is_a_repeat_whatever_its_body(found, repeated, unexpected):
    difference = among_effects(Expected(["/pay 1"], ["/pay 1"]).compare(found), ["/pay 1"])
    assert (difference.repeated, difference.unexpected) == (repeated, unexpected)


@pytest.mark.parametrize(
    ("start", "clean", "found", "kinds"),
    [
        ("", "3", "4", {"repeated"}),
        ("", "3", "2", {"missing"}),
        ("balance 100", "balance 88", "balance 76", {"repeated"}),
        ("balance 100", "balance 88", "balance 100", {"missing"}),
        ("balance 100", "balance 88", "balance 112", {"missing", "unexpected"}),
        ("", "7|100", "7|200", {"repeated"}),
        ("", "7|100", "8|50", {"missing", "unexpected"}),
        ("", "paid order-7", "paid order-8", {"missing", "unexpected"}),
        ("[]", '["a", "b"]', '["a", "a", "b"]', {"repeated"}),
        ("{}", '{"sent": ["a"], "n": 1}', '{"n": 1, "sent": []}', {"missing"}),
        ("", '{"cents": 12}', '{"cents": 12}\n{"cents": 12}', {"repeated"}),
        ("", '{"order-7": 12}', '{"order-7": 12, "order-7": 12}', {"repeated"}),
        ("queued", "paid", "queued", {"missing"}),
        ("queued", "paid", "queued\npaid", {"unexpected"}),
        ("queued", "paid", "queued\nqueued", {"missing", "unexpected"}),
        ("", "a\r\nb\r\n", "\nb\na", set()),
    ],
)
def test_observed_counts_balances_and_json(start, clean, found, kinds):
    start, clean, found = (world_lines(each, as_json=is_json(clean)) for each in (start, clean, found))
    difference = among_facts(Expected(clean, clean).compare(found), start, [start])
    assert {kind for kind, lines in vars(difference).items() if lines} == kinds


def test_a_recovery_ends_where_its_second_effect_begins():
    names = ["before commit #1", "before effect a #1", "before apply #1", "before apply #2", "after effect a #1"]
    points = [Point.parse(name) for name in [*names, "after commit #2", "before effect b #1", "after effect b #1"]]
    assert while_recovering(points) == points[:6]
    assert while_recovering(points[:3]) == points[:3]
    assert while_recovering(points[2:4]) == points[2:3]
