import os
from pathlib import Path

import pytest
from hypothesis import settings

import surefoot
from surefoot.testing import MockProvider, virtual_clock
from tests.support.programs import Programs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(params=["sqlite"])
def store(request, tmp_path):
    """The address of an empty store, of each kind in turn."""
    return str(tmp_path / "store.db")


@pytest.fixture
def sqlite_store(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
def app(store):
    app = surefoot.App(store)
    yield app
    app.close()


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
def programs(store, provider, tmp_path):
    with Programs(Path(tmp_path), {"SUREFOOT_STORE": store, "SUREFOOT_PROVIDER_URL": provider.url}) as programs:
        yield programs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report
