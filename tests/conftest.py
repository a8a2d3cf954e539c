import asyncio
import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import uvloop
from hypothesis import settings

import surefoot
from surefoot.store import postgres
from surefoot.testing import MockProvider, virtual_clock
from tests.support.forks import Forks
from tests.support.programs import PATIENCE, Programs
from tests.support.raw import Raw
from tests.support.tools import Missing

TESTS = Path(__file__).parent
# `make test` hands out whole files, in order. The long ones go first, or one worker would be left with them at the end.
LONG = (
    "proof/test_simulator",
    "upgrade/test_killed_runs",
    "integrations/test_framework_examples",
    "proof/",
    "desk/test_browser",
    "examples/",
    "integrations/mcp/",
    "store/test_postgres",
    "typing/",
    "upgrade/",
    "test_docs",
    "integrations/",
    "store/",
    "engine/",
    "cli/",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each program that a test starts compiles every import anew

# A shell starts background jobs with these ignored, and the programs that the tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """The address of an empty store, of each kind in turn."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture(scope="session")
def cluster():
    """One PostgreSQL server for this pytest process. A test that stops its server starts its own."""
    from tests.support.postgres import Cluster

    # Commits are synced all the same. With no standby to serve, a new schema's indexes need no sync each.
    with Cluster(wal_level="minimal", max_wal_senders=0) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def long_silence():
    """Or PostgreSQL would take a test for frozen on a busy machine. Programs that the test starts keep the default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(postgres, "SILENCE_SECONDS", PATIENCE)
        yield


@pytest.fixture
def postgres_store(cluster):
    return cluster.url(cluster.new_name())


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Environment variables under which a program imports the release of format 1."""
    from tests.support.release import install

    return install(tmp_path_factory.mktemp("release"))


@pytest.fixture
def raw(store):
    """Raw SQL on the test's store, and ways to damage it."""
    return Raw(store)


@pytest.fixture
def sqlite_store(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
def app(store):
    app = surefoot.App(store)
    yield app
    app.close()


@pytest.fixture(params=["asyncio", "uvloop"])
def each_loop(request, monkeypatch):
    """Every new event loop is of one kind, and then of the other. uvicorn chooses uvloop where it is installed."""
    if request.param == "uvloop":
        monkeypatch.setattr(asyncio, "new_event_loop", uvloop.new_event_loop)
        monkeypatch.setattr(asyncio.events, "new_event_loop", uvloop.new_event_loop)


@pytest.fixture
def clock():
    with virtual_clock() as clock:
        yield clock


@pytest.fixture
def provider():
    """A provider without keys. Set `provider.mode` for the other kinds."""
    with MockProvider() as provider:
        yield provider


@pytest.fixture
def large_imports(monkeypatch):
    """Speeds up the programs that the test starts, if they import a large framework. Ask for it before `programs`."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support" / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYDANTIC_DISABLE_PLUGINS", "1")  # it would search every installed package for them


@pytest.fixture(scope="session")
def forks():
    with contextlib.closing(Forks()) as forks:
        yield forks


@pytest.fixture
def programs(store, provider, tmp_path, forks):
    with Programs(Path(tmp_path), {"SUREFOOT_STORE": store, "SUREFOOT_PROVIDER_URL": provider.url}, forks) as programs:
        yield programs


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks leave a million objects that stay for good, and that each full collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Likewise for a framework that a test imports. A few of them make each full collection a stall of a second."""
    before = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > before + 100:
            gc.collect()
            gc.freeze()


def pytest_collection_modifyitems(items):
    def turn(item):
        return next((index for index, start in enumerate(LONG) if item.nodeid.startswith(f"tests/{start}")), len(LONG))

    items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], str(call.excinfo.value))
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report
