"""Ctrl-C at every point of a read and of a write leaves no snapshot open, no lock held and no write half made."""

import contextlib
import itertools
import sys

import pytest

from surefoot.store import open_store, sqlite_file
from tests.store.test_contract import A, B, bodies, chained, head
from tests.support.programs import patiently
from tests.support.raw import Raw

# These only compute a value, so an interrupt inside one is the same as one just before it.
PURE = {"statement", "array", "chained", "link_hash", "checksum", "link_of", "<genexpr>", "<listcomp>", "<dictcomp>"}


def interrupted_at(point, work):
    """Raise KeyboardInterrupt at the nth place where Python may: on entering a function, and after a call into C."""
    points, interrupt = itertools.count(1), KeyboardInterrupt()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_name not in PURE and next(points) == point:
            raise interrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return interrupt if interrupt.__traceback__ else None


def read(db, link):
    db.read(lambda reader: (reader.heads([A]), reader.events(B, 0, 10)))


def write(db, link):
    def work(writer):
        writer.events(B, 0, 10)
        writer.append([chained(A, b"one", after=writer.lock(A).link)])
        writer.append([chained(A, b"two", after=writer.lock(A).link)])

    db.write(work)


def append(db, link):
    db.append([chained(A, b"one", b"two", after=link)])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python drops one inside a finalizer
@pytest.mark.parametrize("work", [read, write, append])
def test_an_interrupt_at_any_point(store, work, monkeypatch):
    kept = []  # as a notebook keeps the last traceback, and with it every local variable
    with contextlib.closing(open_store(store)) as db, contextlib.closing(open_store(store)) as other:
        db.append([chained(A, b"start"), chained(B, b"1", b"2", b"3")])
        link = head(db, A).link
        for point in itertools.count(1):
            if not (interrupt := interrupted_at(point, lambda link=link: work(db, link))):
                break
            kept.append(interrupt)

            def mark(writer, point=point):
                found = writer.lock(A).link
                writer.append([chained(A, b"%d" % point, after=found)])
                return found.revision

            before = patiently(lambda: other.write(mark))
            assert before - link.revision in (0, 2), point
            link = db.write(lambda writer: writer.lock(A)).link
            assert (link.revision, head(db, A).link) == (before + 1, link), point
        assert point > 20 and bodies(db, B) == [b"1", b"2", b"3"]
        if isinstance(file := getattr(db, "_file", None), sqlite_file.SqliteFile):
            monkeypatch.setattr(sqlite_file, "DRAIN_SECONDS", 0)
            assert file.shut()  # nothing is still counted as in use


@pytest.mark.parametrize("write", [False, True])
def test_a_sqlite_connection_with_an_unfinished_cursor_is_not_used_again(sqlite_store, write):
    with contextlib.closing(open_store(sqlite_store)) as db:
        db.append([chained(B, b"1", b"2", b"3")])
        cursor = db._file.transact(lambda connection: connection.execute("SELECT * FROM events"), write=write)
        Raw(sqlite_store).sql("INSERT INTO workers VALUES ('elsewhere', 0, x'')")
        assert len(db.read(lambda reader: reader.workers())) == len(db.write(lambda writer: writer.workers())) == 1
        del cursor
