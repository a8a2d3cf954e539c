"""Fixtures that pytest finds through the `pytest11` entry point. What one needs is imported when a test asks for it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from surefoot.testing import CrashReport, MockProvider, VirtualClock


@pytest.fixture
def surefoot_store(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> str:
    """The address of an empty store, for `with app.using(store=...)`. It is also in SUREFOOT_STORE."""
    address = str(tmp_path_factory.mktemp("surefoot") / "store.db")
    monkeypatch.setenv("SUREFOOT_STORE", address)
    return address


@pytest.fixture
def surefoot_clock() -> Iterator["VirtualClock"]:
    """A clock that moves only by `advance`. It drives the stores that are first used during the test."""
    from surefoot.testing import virtual_clock

    with virtual_clock() as clock:
        yield clock


@pytest.fixture
def surefoot_provider(monkeypatch: pytest.MonkeyPatch) -> Iterator["MockProvider"]:
    """A mock provider that ignores keys until its `mode` is set. Its address is also in SUREFOOT_PROVIDER_URL."""
    from surefoot.testing import MockProvider

    with MockProvider() as provider:
        monkeypatch.setenv("SUREFOOT_PROVIDER_URL", provider.url)
        yield provider


@pytest.fixture
def surefoot_crashtest() -> Callable[..., "CrashReport"]:
    """Call it with a command, as a list of words. It fails the test unless the crash test passes."""
    from surefoot.testing import crashtest

    return crashtest
