import contextlib

import httpx
import pytest

import surefoot
from surefoot.desk import Desk
from tests.support.browser import chromium
from tests.support.desk import in_background
from tests.support.programs import PATIENCE


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def serve(store):
    """Start a desk on the store, and get a client for it. Like the command, it knows none of the program's code."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            app = stack.enter_context(contextlib.closing(surefoot.App(store)))
            with app.worker():  # creates the store
                pass
            url = stack.enter_context(in_background(Desk(app, **options)))
            return stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False))

        yield start


@pytest.fixture
def desk(serve):
    return serve()


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright is open, its event loop would get in the way of other tests."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, desk):
    """A tab on the desk. A script error or a breach of the content security policy fails the test."""
    faults = []
    with browser.new_context(base_url=str(desk.base_url)) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
