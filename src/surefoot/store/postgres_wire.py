"""Sends several statements to PostgreSQL in one round trip, through libpq's pipeline mode.

A psycopg cursor takes a round trip for each statement, and more processor time than a whole step. Here the server
infers each parameter's type from the statement, and psycopg only decodes the rows.
"""

import contextlib
import functools
import itertools
import selectors
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

TEXT, BYTEA, BIGINT = 25, 17, 20  # type OIDs

# How long the server may stay silent, in seconds. It sets no limit of its own on a commit's wait for a standby.
COMMIT_SECONDS = 10.0
QUERY_SECONDS = 60.0
SCAN_SECONDS = 3600.0  # for work that grows with the store

# libpq writes up to 8 KiB at once. The server never times out a client that freezes half-way through a pipeline, so
# more than that goes in several round trips.
_BUNDLE_BYTES = 8000
_FRAMING_BYTES = 80  # at most, for one statement's messages
_MOST_PREPARED = 200
_POLL_SECONDS = 0.1  # not for ever: TLS may hold input that the socket no longer shows
_CANCEL_SECONDS = 2.0
_SLOWEST_BYTES_A_SECOND = 1_000_000
_NULL = (-1).to_bytes(4, signed=True)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # select() cannot take a high descriptor


class Unanswered(psycopg.OperationalError):
    """The server stayed silent for too long."""


class Unreplicated(psycopg.OperationalError):
    """The primary has committed, but its wait for a synchronous standby was cancelled."""


class Statement(NamedTuple):
    sql: bytes
    values: list[bytes | None]
    formats: list[int]
    size: int  # on the wire, at most


def statement(sql: str, parameters: Sequence[Any] = ()) -> Statement:
    """Numbers go as digits, which suit any numeric type. Text goes as binary, so that a NUL is refused and not cut."""
    values: list[bytes | None] = []
    formats: list[int] = [Format.BINARY] * len(parameters)
    for index, value in enumerate(parameters):
        if isinstance(value, str):
            value = value.encode()
        elif isinstance(value, int | float):
            value, formats[index] = b"%r" % +value, Format.TEXT
        values.append(value)
    size = _FRAMING_BYTES + len(sql) + 6 * len(values) + sum(map(len, filter(None, values)))
    return Statement(sql.encode(), values, formats, size)


BEGIN_READING = statement("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
BEGIN_WRITING = statement("BEGIN ISOLATION LEVEL READ COMMITTED")
COMMIT = statement("COMMIT")


def fits_one_trip(*statements: Statement) -> bool:
    return sum(each.size for each in statements) <= _BUNDLE_BYTES


def array(oid: int, values: Sequence[Any]) -> bytes:
    """A parameter for an array of that type, in PostgreSQL's binary form."""
    if oid == BIGINT:
        values = [value.to_bytes(8, signed=True) for value in values]
    elif oid == TEXT:
        values = [None if value is None else value.encode() for value in values]
    parts = [_NULL if value is None else len(value).to_bytes(4) + value for value in values]
    return b"".join([struct.pack("!5i", 1, 0, oid, len(values), 1), *parts])


class Wire:
    """Takes over a connection. Errors are psycopg's, with the server's `sqlstate` if it gave one."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._pgconn = connection.pgconn
        self._decoder = Transformer(connection)
        self._may_prepare = False
        self._is_midway = False  # through an exchange, so that the replies still to come would go to the next
        self._patience = self._silence = 0.0
        self._warned_by: list[bytes | None] = []
        self._pgconn.notice_handler = functools.partial(_note_source, self._warned_by)
        self._prepared: dict[bytes, bytes] = {}  # names, by statement
        self._numbers = itertools.count()
        self._socket = self._pgconn.socket
        self._selector = _Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._pgconn.enter_pipeline_mode()

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    @property
    def is_idle(self) -> bool:
        return not self._is_midway and self._pgconn.transaction_status == TransactionStatus.IDLE

    def close(self) -> None:
        self._connection.close()

    def prepare_if_direct(self) -> None:
        """A pooler makes up the process id that it announces, and may run each transaction in another session."""
        _, answer, _ = self.send(BEGIN_READING, statement("SELECT pg_backend_pid()"), COMMIT)
        self._may_prepare = self.rows(answer) == [(self._pgconn.backend_pid,)]

    def send(self, *statements: Statement, patience: float | None = None) -> list[PGresult]:
        """Run the statements in order, up to the first error."""
        self._patience = patience or QUERY_SECONDS
        if len(self._prepared) > _MOST_PREPARED and self.is_idle:
            self._prepared.clear()
            self._exchange([statement("DEALLOCATE ALL")], may_prepare=False)
        return [result for bundle in _bundles(statements) for result in self._exchange(bundle, self._may_prepare)]

    def commit(self, *statements: Statement) -> list[PGresult]:
        """Send statements that end with a commit, and return only once any synchronous standby has it."""
        self._warned_by.clear()
        size = sum(each.size for each in statements)
        results = self.send(*statements, patience=COMMIT_SECONDS + size / _SLOWEST_BYTES_A_SECOND)
        # The server reports success all the same. Its warning has no code of its own, and its words are translated.
        if b"SyncRepWaitForLSN" in self._warned_by:
            raise Unreplicated("the wait for synchronous replication was cancelled")
        return results

    def roll_back(self) -> None:
        """End any transaction. If that fails, the connection is not idle afterwards, and must be closed."""
        in_transaction = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
        if not self._is_midway and self._pgconn.transaction_status in in_transaction:
            with contextlib.suppress(psycopg.Error):
                self.send(statement("ROLLBACK"), patience=COMMIT_SECONDS)

    def rows(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._decoder.set_pgresult(result)
        try:
            return self._decoder.load_rows(0, result.ntuples, tuple)
        finally:
            self._decoder.set_pgresult(None)

    def _exchange(self, bundle: Sequence[Statement], may_prepare: bool) -> list[PGresult]:
        pgconn = self._pgconn
        self._is_midway, self._silence = True, 0.0
        fresh: dict[bytes, bytes] = {}
        requests: list[bytes | None] = []  # for each result to come, the statement that it prepares, if it does
        for sql, values, formats, _ in bundle:
            name = self._prepared.get(sql) or fresh.get(sql)
            if name is None and may_prepare:
                name = fresh[sql] = b"surefoot_%d" % next(self._numbers)
                pgconn.send_prepare(name, sql)
                requests.append(sql)
            if name is None:
                pgconn.send_query_params(sql, values, None, formats, Format.BINARY)
            else:
                pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            requests.append(None)
        pgconn.pipeline_sync()
        self._flush()
        results = []
        for prepares, result in zip(requests, self._receive(), strict=True):
            if prepares is None:
                results.append(result)
            else:
                self._prepared[prepares] = fresh[prepares]
        return results

    def _flush(self) -> None:
        if self._pgconn.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pgconn.flush():
                self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _wait(self) -> None:
        self._silence = 0.0 if self._selector.select(_POLL_SECONDS) else self._silence + _POLL_SECONDS
        if self._silence > self._patience:
            with contextlib.suppress(psycopg.Error):  # a session that waits for a standby does not notice a hang-up
                self._connection.cancel_safe(timeout=_CANCEL_SECONDS)
            self.close()
            raise Unanswered(f"no answer for {self._patience:.0f} s")
        self._pgconn.consume_input()

    def _receive(self) -> Iterator[PGresult]:
        """The results before the first error, which is raised once the server is ready for more."""
        error = None
        try:
            while (result := self._next_result()).status != ExecStatus.PIPELINE_SYNC:
                if error is None and result.status == ExecStatus.FATAL_ERROR:
                    error = _error_from(result)
                if error is None:
                    yield result
                self._pgconn.get_result()  # the None that ends each statement's results
            self._is_midway = False
        except psycopg.OperationalError:
            self.close()
            if error is None:  # otherwise the server has said why it hung up
                raise
        if error is not None:
            raise error

    def _next_result(self) -> PGresult:
        while self._pgconn.is_busy():
            self._wait()
        result = self._pgconn.get_result()
        if result is None or self._pgconn.status != ConnStatus.OK:
            raise psycopg.OperationalError("the connection was lost")
        return result


def _bundles(statements: Sequence[Statement]) -> Iterator[Sequence[Statement]]:
    start = size = 0
    for index, each in enumerate(statements):
        if size and size + each.size > _BUNDLE_BYTES:
            yield statements[start:index]
            start, size = index, 0
        size += each.size
    yield statements[start:]


def _note_source(sources: list[bytes | None], notice: PGresult) -> None:
    if (source := notice.error_field(DiagnosticField.SOURCE_FUNCTION)) not in sources:
        sources.append(source)


def _error_from(result: PGresult) -> psycopg.Error:
    message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    error = psycopg.OperationalError(message.decode(errors="replace"))
    error.sqlstate = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode() or None
    return error
