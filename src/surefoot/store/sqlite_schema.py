"""The SQLite schema, and bringing a file up to date. A released migration is never edited: a change is a new entry."""

import os

import apsw

from surefoot.core.errors import StoreDamaged, StoreError
from surefoot.store import format_2, formats

APPLICATION_ID = 0x53524654  # "SRFT"

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
    INSERT INTO meta VALUES ('store_id', lower(hex(randomblob(16))));

    CREATE TABLE streams (
        serial INTEGER PRIMARY KEY,
        tenant TEXT NOT NULL,
        space TEXT NOT NULL,
        name TEXT NOT NULL,
        kind TEXT NOT NULL,
        revision INTEGER NOT NULL,
        hash BLOB NOT NULL,
        floor INTEGER NOT NULL DEFAULT 0,
        floor_hash BLOB,
        deleted INTEGER NOT NULL DEFAULT 0,
        workflow TEXT NOT NULL DEFAULT '',
        status TEXT NOT NULL DEFAULT '',
        reason TEXT NOT NULL DEFAULT '',
        attention INTEGER NOT NULL DEFAULT 0,
        due REAL,
        owner TEXT,
        fence INTEGER NOT NULL DEFAULT 0,
        created REAL NOT NULL DEFAULT 0,
        changed REAL NOT NULL DEFAULT 0,
        lease_until REAL NOT NULL DEFAULT 0,
        heartbeat REAL NOT NULL DEFAULT 0,
        pulse BLOB NOT NULL DEFAULT x''
    ) STRICT;
    CREATE UNIQUE INDEX streams_by_name ON streams (name, tenant, space);
    CREATE INDEX streams_by_status ON streams (status, tenant) WHERE deleted = 0;
    CREATE INDEX streams_by_attention ON streams (attention) WHERE attention = 1;
    CREATE INDEX streams_by_due ON streams (workflow, due) WHERE due IS NOT NULL;
    CREATE INDEX streams_by_owner ON streams (owner) WHERE owner IS NOT NULL;

    -- The rowid packs stream and revision, so that an append touches one tree.
    CREATE TABLE events (
        position INTEGER PRIMARY KEY,
        stream INTEGER AS (position >> 32),
        revision INTEGER AS (position & 4294967295),
        id TEXT,
        hash BLOB NOT NULL,
        body BLOB NOT NULL
    );
    CREATE UNIQUE INDEX events_by_id ON events (stream, id) WHERE id IS NOT NULL;

    CREATE TABLE checkpoints (
        stream INTEGER NOT NULL,
        projection TEXT NOT NULL,
        version INTEGER NOT NULL,
        revision INTEGER NOT NULL,
        hash BLOB NOT NULL,
        checksum BLOB NOT NULL,
        value BLOB NOT NULL,
        UNIQUE (stream, projection, revision)
    ) STRICT;

    CREATE TABLE feed (
        stream INTEGER NOT NULL,
        position INTEGER NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (stream, position)
    ) STRICT;

    CREATE TABLE workers (id TEXT PRIMARY KEY, seen REAL NOT NULL, report BLOB NOT NULL) STRICT;
    """,
    format_2.SQLITE,
]


def check_header(path: str, header: bytes, *, create: bool) -> None:
    """Refuse a file that is not ours by its raw header, because merely opening a database can change its files."""
    if not header.strip(b"\0") and os.path.exists(path + "-journal"):
        header = b""  # the power failed while it was being created, and SQLite will roll that back
    if not header and not create:
        raise formats.no_store(path)
    if header and not (header.startswith(b"SQLite format 3\0") and header[68:72] == APPLICATION_ID.to_bytes(4)):
        raise StoreError(
            f"{path} is not a Surefoot store, or its header is damaged. It was left untouched. "
            "Give Surefoot a file of its own, or restore a backup."
        )


def migrate(connection: apsw.Connection, path: str) -> None:
    connection.execute("BEGIN IMMEDIATE")
    for version, script in formats.pending(MIGRATIONS, connection.pragma("user_version"), path):
        stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version};"
        connection.execute(script + stamp).fetchall()
    connection.execute("COMMIT")


def store_id(connection: apsw.Connection) -> str:
    found: str | None = connection.execute("SELECT value FROM meta WHERE name = 'store_id'").get
    if not found:
        raise StoreDamaged(f"The store {connection.filename} is damaged: it has lost its id. Restore a backup.")
    return found
