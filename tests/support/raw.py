"""Goes behind a store's back, to look at its rows or damage them. Works on both kinds."""

import contextlib

import apsw

from surefoot.store import is_url

_EVENT = "stream IN (SELECT serial FROM streams WHERE name = ?) AND revision = ?"


class Raw:
    def __init__(self, address):
        self.address = address
        self.is_postgres = is_url(address)

    def sql(self, statement, *parameters):
        """Run one statement with `?` placeholders, and return its rows.

        Both kinds have `streams`, `checkpoints`, `feed`, `workers` and `events (stream, revision, id, hash, body)`.
        """
        if not self.is_postgres:
            with contextlib.closing(apsw.Connection(self.address)) as connection:
                connection.set_busy_timeout(10_000)
                return connection.execute(statement, parameters).fetchall()
        import psycopg

        url, _, schema = self.address.partition("?schema=")
        with psycopg.connect(url, autocommit=True, options=f"-csearch_path={schema or 'surefoot'}") as connection:
            cursor = connection.execute(statement.replace("%", "%%").replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []

    def delete_event(self, name, revision):
        assert self.sql(f"DELETE FROM events WHERE {_EVENT} RETURNING 1", name, revision), "no such event"

    def alter_event(self, name, revision, old=None, new=None):
        """Replace bytes in an event's body, leaving its hash. Without `old` and `new`, flip one bit."""
        [(body,)] = self.sql(f"SELECT body FROM events WHERE {_EVENT}", name, revision)
        altered = body[:-2] + bytes([body[-2] ^ 1]) + body[-1:] if old is None else body.replace(old, new)
        assert altered != body, f"{old!r} is not in {body!r}"
        self.sql(f"UPDATE events SET body = ? WHERE {_EVENT}", altered, name, revision)
