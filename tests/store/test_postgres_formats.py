"""A PostgreSQL store that a release made opens, whole, in this one. Its rows are those of the SQLite file."""

import pytest

from tests.formats import test_formats as formats
from tests.support.release import fill


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture(params=formats.VERSIONS)
def released(request, store, tmp_path):
    fill(store, request.param, tmp_path)
    return request.param


def test_a_released_store_opens_and_its_runs_finish(released, store, programs, monkeypatch):
    formats.finish_everything(released, store, programs, monkeypatch)
