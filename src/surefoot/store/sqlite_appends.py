"""Appends to any number of SQLite streams in one statement.

A statement runs without the interpreter's lock, and a busy event loop is slow to hand that back. With one statement,
a commit and its sync go on beside the loop instead of in turns with it. So records are inserted into a view, whose
trigger moves each head or aborts. Both are temporary: they belong to the connection, not to the file.
"""

import functools
from collections.abc import Sequence
from typing import Any

import apsw

from surefoot.store.contract import Append

_WIDTH = 12
_MOST_ROWS = 512  # a longer statement would not be cached
_MOVED = "the head has moved"
_IS_KEY = "tenant = new.tenant AND space = new.space AND name = new.name"

# The last five columns are set on an append's first record only. Rows without a hash are padding.
SET_UP = f"""
    PRAGMA temp_store = MEMORY;  -- a commit must not depend on a writable temporary folder
    CREATE TEMP VIEW appends (tenant, space, name, revision, id, hash, body, kind, after, after_hash, last, last_hash)
        AS SELECT {", ".join(["NULL"] * _WIDTH)};
    CREATE TEMP TRIGGER append INSTEAD OF INSERT ON appends WHEN new.hash NOTNULL BEGIN
        INSERT INTO streams (tenant, space, name, kind, revision, hash)
            SELECT new.tenant, new.space, new.name, new.kind, 0, new.after_hash WHERE new.after = 0
            ON CONFLICT DO NOTHING;
        UPDATE streams SET revision = new.last, hash = new.last_hash
            WHERE new.after NOTNULL AND {_IS_KEY} AND revision = new.after AND hash = new.after_hash AND deleted = 0;
        SELECT RAISE(ABORT, '{_MOVED}') WHERE new.after NOTNULL AND NOT changes();
        INSERT INTO events (position, id, hash, body)
            VALUES (((SELECT serial FROM streams WHERE {_IS_KEY}) << 32) + new.revision, new.id, new.hash, new.body);
    END
"""


def at_once(connection: apsw.Connection, appends: Sequence[Append]) -> bool:
    """Store all of them or none, in one statement. Outside a transaction, that is also their commit."""
    values = _values(appends)
    return len(values) <= _MOST_ROWS * _WIDTH and _insert(connection, values)


def in_turn(connection: apsw.Connection, appends: Sequence[Append]) -> list[bool]:
    """Inside a transaction, store each whose head has not moved."""
    if len(appends) > 1 and at_once(connection, appends):
        return [True] * len(appends)
    outcomes, size = [], _MOST_ROWS * _WIDTH
    for append in appends:
        values = _values([append])  # only its first row can be refused
        outcomes.append(all(_insert(connection, values[at : at + size]) for at in range(0, len(values), size)))
    return outcomes


def _values(appends: Sequence[Append]) -> list[Any]:
    values: list[Any] = []
    for key, kind, after, records, ids in appends:
        move: tuple[Any, ...] = (kind, *after, records[-1][0], records[-1][2])
        for index, (revision, body, digest) in enumerate(records):
            values += (*key, revision, ids[index] if ids else None, digest, body, *move)
            move = (None,) * 5
    return values


def _insert(connection: apsw.Connection, values: list[Any]) -> bool:
    sql, padding = _statement(len(values) // _WIDTH)
    try:
        connection.execute(sql, values + padding)
    except apsw.ConstraintError as error:
        if _MOVED not in str(error):
            raise
        return False
    return True


@functools.lru_cache(128)
def _statement(rows: int) -> tuple[str, list[None]]:
    """Padded to a power of two, so that a few prepared statements serve every size."""
    padded = 1 << max(rows - 1, 0).bit_length()
    row = f"({','.join('?' * _WIDTH)})"
    return f"INSERT INTO appends VALUES {','.join([row] * padded)}", [None] * ((padded - rows) * _WIDTH)
