"""A throwaway PostgreSQL cluster on a free loopback port, PgBouncer in front of it, and a proxy that loses replies."""

import base64
import contextlib
import glob
import hashlib
import hmac
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import psycopg

from tests.support.programs import eventually
from tests.support.tools import HOST, find_program, free_port, tethered

USER = "surefoot"
PASSWORD = "pw-never-shown"


def postgres_program(name):
    """From the folder in POSTGRES_BIN, or else Debian's newest, or else the PATH."""
    if chosen := os.environ.get("POSTGRES_BIN"):
        return str(Path(chosen, name))
    folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), key=lambda path: -float(Path(path).parent.name))
    return find_program(name, *folders)


def url_at(port, schema=None, *, user=USER, password=PASSWORD, database="postgres"):
    return f"postgresql://{user}:{password}@{HOST}:{port}/{database}" + (f"?schema={schema}" if schema else "")


def _scram_secret():
    """The password as the server stores it, hashed once. The usual 4,096 times are a third of a connection's cost."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", PASSWORD.encode(), salt, 1)
    client, server = (hmac.digest(salted, key, "sha256") for key in (b"Client Key", b"Server Key"))
    parts = (base64.b64encode(each).decode() for each in (salt, hashlib.sha256(client).digest(), server))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)


class _Server:
    """A child process with a folder of its own. Neither server will run as root."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = free_port()
        self._process = None
        self._account = {}
        if os.geteuid() == 0:
            account = pwd.getpwnam("postgres")
            self._account = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="surefoot-postgres-"))
        try:
            if self._account:
                os.chown(self.folder, self._account["user"], self._account["group"])
            self._set_up()
            for tries_left in (2, 1, 0):
                try:
                    self.start()
                    break
                except ChildProcessError:  # another process may have taken the port
                    if not tries_left:
                        raise
                    self.port = free_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def pid(self):
        return self._process.pid

    def url(self, schema=None, **login):
        return url_at(self.port, schema, **login)

    def sql(self, statement, parameters=None, **login):
        with psycopg.connect(self.url(**login), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        log = self.folder / "log"
        command = tethered(self._command(), self.stop_signal.name)
        with log.open("ab") as out:
            self._process = subprocess.Popen(
                command, cwd=self.folder, stdout=out, stderr=out, start_new_session=True, **self._account
            )

        def answers():
            if self._process.poll() is not None:
                raise ChildProcessError(log.read_text()[-2000:])
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
                return True

        eventually(answers)

    def stop(self):
        if self._process is not None:
            self._process.send_signal(self.stop_signal)
            self._process.wait()
            self._process = None


class Cluster(_Server):
    """Syncs for real. `stop` is an immediate shutdown, so the next `start` goes through crash recovery."""

    stop_signal = signal.SIGQUIT

    def __init__(self, **settings):
        self._initdb, self._postgres = postgres_program("initdb"), postgres_program("postgres")
        super().__init__()
        self._settings = {"listen_addresses": HOST, "unix_socket_directories": "", "max_connections": 200} | settings
        self._names = itertools.count(1)

    def _set_up(self):
        (self.folder / "password").write_text(_scram_secret())
        (self.folder / "password").chmod(0o644)
        options = ["-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        command = [self._initdb, "-D", "data", *options]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._account)

    def _command(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self._postgres, "-D", "data", "-p", str(self.port), *settings]

    def new_name(self):
        """For a schema, a role or a database."""
        return f"test_{next(self._names)}"


class Standby(Cluster):
    """A copy of a cluster, made by pg_basebackup, that follows it until it is promoted."""

    def __init__(self, primary, **settings):
        super().__init__(**settings)
        self._primary = primary

    def _set_up(self):
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        command = [postgres_program("pg_basebackup"), "-D", "data", "-d", self._primary.url(), *options]
        subprocess.run(command, cwd=self.folder, check=True, **self._account)

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]


class Bouncer(_Server):
    """PgBouncer in transaction mode. It takes its sessions in turn, so nothing can rely on keeping one."""

    stop_signal = signal.SIGQUIT

    def __init__(self, cluster, *more_users):
        self._program = find_program("pgbouncer", "/usr/sbin")
        super().__init__()
        self._cluster = cluster
        self._users = (USER, *more_users)

    def _set_up(self):
        (self.folder / "users").write_text("".join(f'"{user}" "{PASSWORD}"\n' for user in self._users))

    def _command(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_reset_query_always = 1\n"
        )
        return [self._program, "pgbouncer.ini"]


class Proxy:
    """Relays TCP to one of the servers above, and breaks connections when told to."""

    def __init__(self, server):
        self.lost_replies = 0
        self.is_down = False
        self._target = (HOST, server.port)
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._sockets = set()
        self._marker = None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def url(self, schema):
        return url_at(self.port, schema) + "&sslmode=disable"

    def cut(self):
        """Break every open connection."""
        with self._lock:
            _hang_up(*self._sockets)

    def lose_reply_to(self, marker: bytes):
        """Let the next transaction that sends these bytes commit, then break its connection before it hears so."""
        self._marker = marker

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            with self._lock:
                if self.is_down:
                    return
                self._sockets |= {client, server}
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = threading.Event()
            requests = threading.Thread(target=self._pass_requests, args=(client, server, doomed), daemon=True)
            requests.start()
            try:
                self._pass_replies(server, client, doomed)
            finally:
                with self._lock:
                    _hang_up(client, server)
                    self._sockets -= {client, server}
                requests.join()

    def _pass_requests(self, client, server, doomed):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                with self._lock:
                    if self._marker and self._marker in data:
                        self._marker = None
                        doomed.set()
                server.sendall(data)
        _hang_up(server)

    def _pass_replies(self, server, client, doomed):
        while data := server.recv(1 << 16):
            if doomed.is_set() and data.endswith(b"Z\0\0\0\5I"):  # "ready, outside a transaction": it has committed
                self.lost_replies += 1
                return
            client.sendall(data)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
