"""Runs on PostgreSQL while connections break, replies are lost and the server goes down."""

import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import surefoot
from surefoot.api import worker
from surefoot.store.postgres import PostgresStore
from tests.support.postgres import Bouncer, Cluster, Proxy
from tests.support.programs import eventually
from tests.support.raw import Raw


@pytest.fixture(scope="module", params=["direct", "pgbouncer"])
def server(request, cluster):
    with Bouncer(cluster) if request.param == "pgbouncer" else contextlib.nullcontext(cluster) as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def store(postgres_store):
    """Straight to the server, unlike `app`."""
    return postgres_store


@pytest.fixture
def app(proxy, store):
    with contextlib.closing(surefoot.App(proxy.url(store.partition("?schema=")[2]))) as app:
        yield app


def stored(raw, text):
    return sum(text in body for (body,) in raw.sql("SELECT body FROM events"))


class Shop:
    """A step and an effect that count their calls. Each value in the log is a word of its own."""

    def __init__(self, app, during=lambda name: None):
        self.calls = Counter()

        def call(name, result):
            self.calls[name] += 1
            during(name)
            return result

        @app.step
        def quote() -> str:
            return call("quote", "quoted")

        @app.effect
        def charge(card: str) -> str:
            return call("charge", "charged")

        @app.workflow
        def order(item: str) -> str:
            quote()
            charge("visa")
            return "shipped"

        self.order, self.charge = order, charge


@pytest.mark.parametrize("word", [b'"anvil"', b'"quoted"', b'"key"', b'"charged"', b'"shipped"'])
def test_a_commit_whose_reply_is_lost_is_stored_once_and_no_body_runs_again(app, proxy, raw, word):
    shop = Shop(app)
    shop.order.run("undisturbed", "anvil")
    events, matches = len(raw.sql("SELECT 1 FROM events")), stored(raw, word)
    proxy.lose_reply_to(word)
    assert shop.order.run("order", "anvil") == "shipped"
    assert proxy.lost_replies == 1
    assert shop.calls == {"quote": 2, "charge": 2}
    assert (len(raw.sql("SELECT 1 FROM events")), stored(raw, word)) == (2 * events, 2 * matches)


@pytest.mark.parametrize("word", [b'"visa"', b'"charged"'])
def test_a_lone_effect_survives_a_lost_reply(app, proxy, word):
    shop = Shop(app)
    proxy.lose_reply_to(word)
    assert shop.charge.once("charge", "visa") == shop.charge.once("charge", "visa") == "charged"
    assert (proxy.lost_replies, shop.calls) == (1, {"charge": 1})


def test_a_signal_whose_reply_is_lost_is_kept_once(app, proxy, raw):
    handle = Shop(app).order.start("order", "anvil")
    proxy.lose_reply_to(b'"go ahead"')
    handle.signal("approve", "go ahead")
    assert (proxy.lost_replies, stored(raw, b'"go ahead"')) == (1, 1)


def test_emitted_values_whose_reply_is_lost_are_kept_once(app, proxy):
    def has_emitted(count):
        updates = app.get("id").watch()
        return list(itertools.islice((each.data for each in updates if each.kind == "emit"), count))

    @app.step
    def talk():
        surefoot.emit("announces the attempt")
        has_emitted(1)
        proxy.lose_reply_to(b"only a token")
        surefoot.emit("only a token")
        has_emitted(2)

    app.workflow(name="flow")(lambda: talk()).run("id")
    assert (proxy.lost_replies, has_emitted(9)) == (1, ["announces the attempt", "only a token"])


def test_connections_that_break_while_a_body_runs_cost_nothing(app, proxy, raw):
    shop = Shop(app, during=lambda name: proxy.cut())
    assert shop.order.run("order", "anvil") == "shipped"
    assert shop.calls == {"quote": 1, "charge": 1}
    assert (stored(raw, b'"quoted"'), stored(raw, b'"charged"')) == (1, 1)


def test_many_runs_and_a_worker_share_connections(app):
    shop = Shop(app)
    handles = [shop.order.start(f"order-{number}", "anvil") for number in range(30)]
    with app.worker():
        assert [handle.result(timeout=60) for handle in handles] == ["shipped"] * 30
    assert len(app.runs(status="succeeded")) == 30


def test_an_outage_that_outlasts_patience_is_reported_and_still_fails_no_run(app, proxy, raw, monkeypatch, caplog):
    def during(name):
        if name == "charge":
            monkeypatch.setattr(PostgresStore, "patience", 0.3)
            proxy.is_down = True
            proxy.cut()

    shop = Shop(app, during)
    with pytest.raises(surefoot.StoreError, match="cannot be reached") as caught:
        shop.order.run("order", "anvil")
    monkeypatch.undo()
    proxy.is_down = False
    eventually(lambda: stored(raw, b'"charged"'))
    assert shop.order.run("order", "anvil") == "shipped"
    assert shop.calls == {"quote": 1, "charge": 1}
    assert "cannot be reached" in caplog.text and "never-shown" not in f"{caplog.text}{caught.value}"


def test_a_worker_that_starts_in_an_outage_waits_for_the_store(app, proxy, store, caplog, monkeypatch):
    monkeypatch.setattr(worker, "_OUTAGE_POLL_SECONDS", 0.01)
    Shop(app)
    proxy.is_down = True

    def serve():
        with app.worker():
            return app.get("order").result(timeout=60)

    with contextlib.closing(surefoot.App(store)) as direct, ThreadPoolExecutor() as pool:
        Shop(direct).order.start("order", "anvil")
        served = pool.submit(serve)
        try:
            eventually(lambda: served.done() or "waiting for its store" in caplog.text)
        finally:
            proxy.is_down = False
        assert served.result() == "shipped"
    assert caplog.text.count("cannot be reached") == 1 and "never-shown" not in caplog.text


@pytest.mark.parametrize(
    ("login", "option", "cause"),
    [
        ({"password": "wrong"}, "", "refused the login"),
        ({"database": "nowhere"}, "", "Create its database"),
        ({}, "?sslmode=require", "ssl options"),
        ({}, "?sslmode=sideways", "invalid sslmode"),
        ({}, "?connect_timeout=soon", "connect_timeout"),
    ],
)
def test_a_worker_does_not_wait_for_an_address_that_cannot_work(cluster, login, option, cause):
    with pytest.raises(surefoot.StoreError, match=cause), surefoot.App(cluster.url(**login) + option).worker():
        pass


def test_a_server_crash_pauses_runs_and_loses_nothing_acknowledged():
    in_flight, is_down = threading.Barrier(9), threading.Event()
    with Cluster() as server, contextlib.closing(surefoot.App(server.url())) as app, ThreadPoolExecutor(8) as pool:
        shop = Shop(app, lambda name: name == "charge" and (in_flight.wait(60), is_down.wait(60)))
        runs = [pool.submit(shop.order.run, f"order-{number}", "anvil") for number in range(8)]
        in_flight.wait(60)
        server.stop()
        is_down.set()
        server.start()
        assert [run.result() for run in runs] == ["shipped"] * 8
        assert shop.calls == {"quote": 8, "charge": 8}
        assert stored(Raw(server.url()), b'"quoted"') == 8
        assert "automatic recovery in progress" in (server.folder / "log").read_text()
