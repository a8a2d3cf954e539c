import pytest

import surefoot
from tests.support.metered import metered_clock


@pytest.fixture
def meter():
    with metered_clock() as clock:
        yield clock


@pytest.fixture
def sqlite_app(sqlite_store):
    """For tests in which the kind of store plays no part."""
    app = surefoot.App(sqlite_store)
    yield app
    app.close()
