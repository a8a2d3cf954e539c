"""The release of store format 1, taken from this repository's history, for tests of upgrading from it."""

import shutil
import subprocess
from pathlib import Path

import psycopg

from surefoot.store import is_url
from tests.support.raw import Raw
from tests.support.tools import Missing, find_program

COMMIT = "d189f57249ba7c37c6791248b1dd005e00dae787"
ROOT = Path(__file__).parents[2]


def install(folder):
    """Unpack the release, and return the environment in which Python imports it in place of today's code."""
    archive = subprocess.run([find_program("git"), "archive", f"{COMMIT}:src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Missing(f"The release {COMMIT[:7]} is not in this checkout's history. Run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder)}


def fill(address, version, folder):
    """Make a store with the rows of tests/formats/vN.db, without running any of today's code."""
    file = str(folder / "rows.db") if is_url(address) else address
    shutil.copy(ROOT / "tests" / "formats" / f"v{version}.db", file)
    if not is_url(address):
        return
    source, (url, _, schema) = Raw(file), address.partition("?schema=")
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
        for each in range(1, version + 1):
            connection.execute((ROOT / "tests" / "store" / f"postgres_v{each}.sql").read_text())
        connection.execute("UPDATE surefoot_store SET id = %s", *source.sql("SELECT value FROM meta"))
        for table in set(tables(source)) - {"labelled"}:  # that is an index on PostgreSQL
            columns = ", ".join(column.name for column in connection.execute(f"TABLE {table}").description)
            with connection.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in source.sql(f"SELECT {columns} FROM {table}"):
                    copy.write_row(row)
        connection.execute("SELECT setval(pg_get_serial_sequence('streams', 'serial'), max(serial)) FROM streams")


def tables(raw):
    """All but the one that holds the store's id."""
    listing = "SELECT name FROM sqlite_schema WHERE type = 'table'"
    if raw.is_postgres:
        listing = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
    return sorted({name for (name,) in raw.sql(listing)} - {"meta", "surefoot_store"})
