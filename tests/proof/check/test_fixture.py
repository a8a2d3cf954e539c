import functools

import pytest

from surefoot import Event, Invalid
from surefoot.proof.check import fixture
from surefoot.proof.check.projection import Fold, Projection
from surefoot.proof.check.values import differences


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('tenant = "acme"', "", "lacks the required field `tenant`"),
        ('tenant = "acme"', "tenant = acme", "line 2"),
        ('tenant = "acme"', 'tenant = "globex"', "`other_tenant` must differ"),
        ("schema_version", "schema_vresion", "Did you mean `schema_version`?"),
        ('ordering = "revision"', 'ordering = "id"', 'Use "revision", "time" or "file"'),
        ('ordering = "revision"', 'ordering = "time"', "event 1 of `events`: It has no time"),
        ('gaps = "rejected"', "gaps = true", 'Use "rejected" or "accepted"'),
        ("count = 3", 'count = "3"', "`expect.count`"),
        ("count = 3", 'stream = "x"', "another [heading]"),
        ("2 = { units", "two = { units", "`expect.at`"),
        ("rejected = []", 'rejected = ["e9"]', "`expect.rejected` names 'e9'"),
        ('removed = "subtract"', 'removed = "minus"', "`projection.rules.removed`"),
        ("rules = {", 'function = "absent:fold"\n# {', "`projection.function`"),
        ('type = "removed"', 'type = "sold"', "event 2 of `events`: Its type 'sold'"),
        ("units = 3", 'units = "3"', "event 2 of `events`: To subtract, 'units' must be a number"),
        ("units = 3", "unit = 3", "event 2 of `events`: It has none of the fields"),
        ("units = 3", 'units = 3, tenant = "x"', "event 2 of `events`: Its tenant is 'x'"),
    ],
)
def test_a_mistake_names_its_key_or_line(tmp_path, old, new, words):
    with pytest.raises(Invalid) as refused:
        fixture.parse(fixture.inventory().replace(old, new).encode(), tmp_path / "mine.toml")
    assert "mine.toml" in str(refused.value) and words in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_fixture_saved_on_windows_reads_the_same(tmp_path, encoding):
    saved = fixture.inventory().replace("\n", "\r\n").encode(encoding)
    assert fixture.parse(saved, tmp_path / "f") == fixture.parse(fixture.inventory().encode(), tmp_path / "f")


def test_events_in_a_file_are_ordered_by_the_stated_rule_and_faults_name_their_line(tmp_path):
    head, _, rest = fixture.inventory().partition("\nevents = [")
    text = f'{head}\nevents = "events.jsonl"{rest[rest.index("]") + 1 :]}'.replace('= "revision"', '= "time"')
    lines = [f'{{"id": "{day}", "type": "added", "units": 1, "time": "2030-01-0{day}T00:00Z"}}\n' for day in (2, 3, 1)]
    (tmp_path / "events.jsonl").write_text("".join(lines))
    assert [each.id for each in fixture.parse(text.encode(), tmp_path / "f").deliveries] == ["1", "2", "3"]
    (tmp_path / "events.jsonl").write_text("".join(lines) + '{"type": "sold"}')
    with pytest.raises(Invalid, match=r"events\.jsonl, line 4"):
        fixture.parse(text.encode(), tmp_path / "f")


def test_the_fixture_says_how_to_read_a_file_that_is_unclear(tmp_path):
    head, _, rest = fixture.inventory().partition("\nevents = [")
    text = f'{head}\nevents = "events.csv"{rest[rest.index("]") + 1 :]}\n[read]\n'.replace('= "revision"', '= "time"')
    rows = "id;kind;time;units\né;added;01/02/2030;1.250\nb;added;02/01/2030;2\n"
    (tmp_path / "events.csv").write_text(rows, "cp1252")
    for _ in range(4):  # each message's own example is the remedy
        with pytest.raises(Invalid, match=r"is a key under \[read\]") as refused:
            fixture.parse(text.encode(), tmp_path / "f")
        text += str(refused.value).rpartition("as in: ")[2] + "\n"
    deliveries = fixture.parse(text.encode(), tmp_path / "f").deliveries
    assert [(each.id, each.data) for each in deliveries] == [("b", {"units": 2}), ("é", {"units": 1250})]


def test_rules_add_in_decimal_and_set_only_the_states_fields():
    fold = Fold(Projection(1, {"kg": 0, "name": ""}, {"in": "add", "named": "set", "seen": "ignore"}), ".")
    told = [("in", {"kg": 0.1}), ("in", {"kg": 0.2}), ("named", {"name": "oats", "by": "x"}), ("seen", None)]
    events = [Event(type, data, revision) for revision, (type, data) in enumerate(told, 1)]
    assert functools.reduce(fold, events, fold.initial) == {"kg": 0.3, "name": "oats"}


def test_values_are_compared_field_by_field():
    found = differences({"a": [1, {"b": 2}], "c": 1, "d": 8, "e": 0}, {"a": [1, {"b": 3}], "c": True, "d": 8.0, "f": 0})
    assert list(found) == [
        "a[1].b: expected 2, found 3",
        "c: expected 1, found true",
        "e is missing",
        "f was not expected",
    ]
