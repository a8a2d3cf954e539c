import pytest

from surefoot import Invalid


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def handle(app):
    return app.workflow(name="flow")(lambda: None).start("id")


@pytest.mark.parametrize("status", [[], set(), "", "done", 5, [["queued"]], ["queued", None]])
def test_a_filter_that_names_no_status_is_refused_rather_than_matching_every_run(app, handle, status):
    with pytest.raises(Invalid, match="Use one of: queued"):
        app.runs(status=status)


def test_statuses_may_come_in_any_iterable(app, handle):
    assert app.runs(status=iter(["failed", handle.status()])) == app.runs(status="queued") == [handle]


@pytest.mark.parametrize("option", ["call", "attempt"])
@pytest.mark.parametrize("number", ["1", [1], 1.5])
def test_resolve_takes_only_whole_numbers(handle, option, number):
    with pytest.raises(Invalid, match=f"{option} must be a whole number"):
        handle.resolve("applied", **{option: number})
