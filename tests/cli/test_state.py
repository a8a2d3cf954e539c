import pytest


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture(autouse=True)
def filled(app):
    cart = app.state("cart")
    cart.set({"owner": {"name": "a", "city": "b"}, "items": ["tea"], "coupon": "X"}, expect=0)
    cart.push("items", "\x1b[2J[bold]cake")
    cart.set({"owner": {"name": "a", "city": "c"}}, remove=["coupon"], expect=2)
    with app.using(tenant="shop"):
        for units in (10, -3, 1):
            app.stream("inventory").append("moved", {"units": units})


def test_streams_lists_only_the_tenants_own(cli):
    assert [(each["name"], each["kind"], each["events"]) for each in cli("streams", "--json").json()] == [
        ("cart", "state", 3)
    ]
    assert cli("streams", "--tenant", "shop").out.splitlines()[1].split()[:3] == ["inventory", "stream", "3"]
    assert "Another tenant has some" in cli("streams", "--tenant", "typo").out


def test_state_shows_now_then_and_the_difference(cli):
    assert cli("state", "cart", "--json").json()["value"]["owner"] == {"name": "a", "city": "c"}
    assert cli("state", "cart", "--at", 1, "--json").json()["value"]["items"] == ["tea"]
    assert cli("state", "cart", "--diff", 1, 3).out.splitlines()[1:] == [
        '- coupon: "X"',
        '+ items[1]: "\\u001b[2J[bold]cake"',
        '- owner.city: "b"',
        '+ owner.city: "c"',
    ]


def test_a_stream_shows_its_events(cli):
    shown = cli("state", "inventory", "--tenant", "shop", "--at", 2, "--json").json()
    assert [event["data"]["units"] for event in shown["events"]] == [10, -3]


@pytest.mark.parametrize("command", ["state", "export", "verify", "prune"])
def test_a_stream_of_another_tenant_is_never_shown_as_empty(cli, command):
    said = cli(command, "inventory")
    assert (said.code, said.out) == (2, "")
    assert "not in this tenant" in said.err


def test_a_revision_that_does_not_exist_is_an_error_and_damage_a_finding(cli, raw):
    assert cli("state", "cart", "--at", 9)[::2] == (2, "'cart' has no revision 9: its latest is revision 3.\n")
    raw.alter_event("cart", 2)
    said = cli("state", "cart")
    assert (said.code, said.out) == (1, "")
    assert "revision 2 was altered" in said.err
