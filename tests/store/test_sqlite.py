"""The SQLite file: what it refuses, how it fails, and what other programs can do to it."""

import contextlib
import os
import shutil
import signal

import apsw
import pytest

import surefoot
from surefoot import StoreError
from surefoot.core.chain import Key, origin
from surefoot.store import open_store, sqlite_file
from surefoot.store.contract import Append, Query
from surefoot.store.sqlite import SqliteStore


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def run_one(address):
    app = surefoot.App(address)
    try:
        return app.workflow(name="flow")(lambda: "done").run("id")
    finally:
        app.close()


def execute(path, sql):
    connection = apsw.Connection(str(path))
    rows = connection.execute(sql).fetchall()
    connection.close()
    return rows


def snapshot(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.stat().st_size and "-shm" not in path.name
    }


def test_every_commit_is_synced(store):
    opened = open_store(store)
    settings = opened.write(lambda writer: writer.rows("PRAGMA synchronous; PRAGMA journal_mode; PRAGMA fullfsync"))
    assert settings == [(2,), ("wal",), (1,)]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: execute(path, "PRAGMA journal_mode=wal; CREATE TABLE users (name)"), "not a Surefoot store"),
        (lambda path: open(path, "w").close() or os.truncate(path, 5000), "not a Surefoot store"),
        (lambda path: (run_one(path), execute(path, "PRAGMA user_version = 99")), "format version 99.*Upgrade"),
    ],
    ids=["somebody else's", "not a database", "newer"],
)
def test_a_file_that_is_not_ours_to_write_is_refused_untouched(store, tmp_path, prepare, message):
    prepare(store)
    before = snapshot(tmp_path)
    with pytest.raises(StoreError, match=message):
        run_one(store)
    assert snapshot(tmp_path) == before


def test_unusable_addresses_give_one_clear_error(store, tmp_path):
    run_one(store)
    os.truncate(store, 6000)
    for address, message in [
        (tmp_path / "missing" / "a.db", "folder that does not exist"),
        (tmp_path, "is a folder"),
        (store, "is damaged"),
        (":memory:", "must outlive the process"),
        ("mysql://host/db", "no mysql:// store"),
    ]:
        with pytest.raises(surefoot.Error, match=message):
            run_one(address)


def test_reading_creates_no_store(app, tmp_path):
    assert app.runs() == []
    with pytest.raises(surefoot.NotFound):
        app.get("id")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mode", "use"), [(0o555, 'workflow(name="flow")(lambda: None).run("id")'), (0, "runs()")])
def test_a_read_only_or_closed_folder(programs, tmp_path, mode, use):
    folder = tmp_path / "closed"
    folder.mkdir()
    agent = programs.write(f"""
        import surefoot.store.sqlite
        if os.geteuid() == 0:
            os.seteuid(65534)
        surefoot.App({str(folder / "a.db")!r}).{use}
    """)
    folder.chmod(mode)
    try:
        assert "is read-only. Make the file and its folder writable" in programs.run(agent).stderr
    finally:
        folder.chmod(0o755)


def test_a_locked_store_is_reported_and_works_once_it_is_free(store, programs, monkeypatch):
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.05)
    monkeypatch.setattr(SqliteStore, "patience", 0.2)
    open_store(store).close()
    hold = (
        "import apsw, sys; c = apsw.Connection(sys.argv[1]); c.execute('BEGIN IMMEDIATE'); print(flush=True); input()"
    )
    holder = programs.start("-c", hold, store)
    holder.stdout.readline()
    with pytest.raises(StoreError, match="is locked"):
        run_one(store)
    holder.kill()
    holder.wait()
    assert run_one(store) == "done"


def test_a_disk_that_fills_up_loses_nothing_that_was_acknowledged(programs):
    """The kernel refuses the writes, through the limit on a file's size."""
    agent = programs.write("""
        import resource, surefoot.store.sqlite
        surefoot.store.sqlite.SqliteStore.patience = 0.2
        if sys.argv[1:]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        app = surefoot.App()
        step = app.step(name="step")(lambda n: print(n) or "x" * 20_000)
        try:
            app.workflow(name="flow")(lambda: len([step(n) for n in range(40)])).run("id")
        except surefoot.StoreError as error:
            sys.exit(str(error))
    """)
    full, rest = programs.run(agent, "limited"), programs.run(agent)
    assert "disk is not full" in full.stderr and "Traceback" not in full.stderr
    before, after = full.stdout.split(), rest.stdout.split()
    assert 1 < len(before) < 40 and before[:-1] + after == [str(n) for n in range(40)]


MEDDLER = """
    import sqlite3
    from surefoot.store import sqlite_guard
    if sys.argv[1] != "guarded":
        sqlite_guard._try = lambda descriptor, request: True  # as on a system without such locks
    if sys.argv[1] == "undetected":
        sqlite_guard.Guard.intact = lambda self: True
    app = surefoot.App()
    send = app.effect(name="send")(lambda n: n)
    for n in range(3):
        send.once(str(n), n)
        other = sqlite3.connect(os.environ["SUREFOOT_STORE"])
        other.execute("SELECT count(*) FROM events").fetchall()
        other.close()
    send.once("last", 3)
    die()
"""


@pytest.mark.parametrize("mode", ["guarded", "detected", "undetected"])
def test_the_standard_sqlite3_module_costs_no_acknowledged_write(programs, app, mode):
    assert programs.run(programs.write(MEDDLER), mode).returncode == -signal.SIGKILL
    survivors = {run.id for run in app.runs(status="succeeded")}
    assert (survivors == {"0", "1", "2", "last"}) == (mode != "undetected")  # the control shows that the hazard is real


def test_a_store_deleted_in_use_acknowledges_nothing_more(tmp_path):
    (tmp_path / "folder").mkdir()
    app, sent = surefoot.App(tmp_path / "folder" / "a.db"), []
    send = app.effect(name="send")(sent.append)
    send.once("before", 1)
    shutil.rmtree(tmp_path / "folder")
    with pytest.raises(StoreError, match="no store at"):
        send.once("after", 2)
    assert sent == [1]


def test_after_a_clean_exit_the_store_is_one_file(programs, store, tmp_path):
    programs.run(programs.write('surefoot.App().workflow(name="flow")(lambda: 1).run("id")'))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["agent.py", "store.db"]
    assert len(open_store(store).read(lambda reader: reader.search(Query()))) == 1


@pytest.mark.parametrize("appends", [1, 100, 1000])
def test_an_append_costs_the_same_among_many_streams(store, appends):
    def instructions(prefix):
        keys, counted = [Key("default", "run", f"{prefix}{number}") for number in range(appends)], []
        opened._file._writer.set_progress_handler(lambda: bool(counted.append(1)), 10)
        assert all(opened.append([Append(key, "run", origin(key), [(1, b"body", b"hash")]) for key in keys]))
        return len(counted)

    opened = open_store(store)
    few = instructions("few")
    others = [Key("default", "run", f"other{number}") for number in range(2000)]
    opened.append([Append(key, "run", origin(key), [(1, b"body", b"hash")]) for key in others])
    assert 0 < instructions("many") <= few + 2


def test_an_append_never_joins_a_transaction_that_was_left_open(store):
    opened, key = open_store(store), Key("default", "run", "id")
    opened._file._writer.execute("BEGIN IMMEDIATE; INSERT INTO workers VALUES ('half', 0, x'')")
    assert opened.append([Append(key, "run", origin(key), [(1, b"body", b"hash")])]) == [True]
    assert opened.read(lambda reader: (reader.events(key, 0, 5), reader.workers())) == ([(1, b"body", b"hash")], [])


def test_a_large_commit_needs_no_temporary_folder(programs):
    agent = programs.write("""
        app = surefoot.App()

        @app.effect
        async def send(number):
            return "x" * 100_000

        @app.workflow
        async def flow():
            return len(await asyncio.gather(*map(send, range(30))))

        print(asyncio.run(flow.run("id")))
    """)
    done = programs.run(agent, SQLITE_TMPDIR="/proc/self/fd")  # it passes for writable, but takes no file
    assert done.stdout == "30\n", done.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_neither_closing_nor_forking_waits_for_ever_for_a_transaction(store, monkeypatch):
    monkeypatch.setattr(sqlite_file, "DRAIN_SECONDS", 0.1)
    opened = open_store(store)

    def stuck(reader):
        reader.workers()
        if (pid := os.fork()) == 0:
            try:
                open_store(store).read(lambda reader: reader.workers())
            except StoreError as error:
                os._exit(0 if "forked during a long transaction" in str(error) else 1)
            finally:
                os._exit(2)
        opened.close()
        return os.waitpid(pid, 0)[1], reader.workers()

    assert opened.read(stuck) == (0, [])
    assert run_one(store) == "done"


def test_a_query_with_a_limit_is_compiled_once(store):
    compiled = []

    def read_thrice(reader):
        reader._connection.authorizer = lambda *asked: compiled.append(asked) or apsw.SQLITE_OK
        for limit in (1, 2, 3):
            compiled.clear()
            reader.events(Key("default", "run", "id"), 0, limit)
            yield bool(compiled)

    with contextlib.closing(open_store(str(store))) as opened:
        assert opened.read(lambda reader: list(read_thrice(reader))) == [True, False, False]
