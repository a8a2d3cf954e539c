"""A PostgreSQL store that a release made opens, whole, in this one. Its rows are those of the SQLite file."""

import shutil
from pathlib import Path

import psycopg
import pytest

from surefoot.store import open_store
from tests.formats import test_formats as formats
from tests.store.test_contract import layout
from tests.support.raw import Raw

TABLES = ("streams", "events", "checkpoints", "feed", "workers")


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture(params=formats.VERSIONS)
def released(request, store, cluster, sqlite_store):
    """Fills the store without running any of today's code."""
    shutil.copy(formats.HERE / f"v{request.param}.db", sqlite_store)
    source, schema = Raw(sqlite_store), store.partition("?schema=")[2]
    with psycopg.connect(cluster.url()) as connection:
        connection.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
        connection.execute(Path(__file__).with_name(f"postgres_v{request.param}.sql").read_text())
        connection.execute("UPDATE surefoot_store SET id = %s", *source.sql("SELECT value FROM meta"))
        for table in TABLES:
            columns = ", ".join(column.name for column in connection.execute(f"TABLE {table}").description)
            with connection.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in source.sql(f"SELECT {columns} FROM {table}"):
                    copy.write_row(row)
        connection.execute("SELECT setval(pg_get_serial_sequence('streams', 'serial'), max(serial)) FROM streams")


def test_a_released_store_opens_and_its_runs_finish(released, store, programs, monkeypatch):
    formats.finish_everything(store, programs, monkeypatch)


def test_a_released_store_once_opened_is_laid_out_as_a_fresh_one(released, store):
    for address in (store, store + "_fresh"):
        open_store(address).close()
    assert layout(store) == layout(store + "_fresh")
