"""`temporal server start-dev` on a free loopback port."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import eventually
from tests.support.tools import HOST, find_program, free_port, tethered


@contextlib.contextmanager
def temporal_server(*arguments, database=None):
    """Yields the server's `host:port`. Its state is kept in memory, or in the SQLite file `database`."""
    program = find_program("temporal", str(Path(__file__).parents[2] / ".tools" / "temporal" / "bin"))
    port = free_port()
    options = ["--headless", "--ip", HOST, "--port", port, "--log-level", "error", *arguments]
    options += ["--db-filename", database] if database else []
    with tempfile.TemporaryFile() as log:
        command = tethered([program, "server", "start-dev", *map(str, options)], "SIGKILL")
        server = subprocess.Popen(command, stdout=log, stderr=log)

        def is_ready():
            log.seek(0)
            printed = log.read().decode(errors="replace")
            if server.poll() is not None:
                raise ChildProcessError(printed[-2000:])
            with socket.socket() as probe:  # it prints its address once the default namespace exists
                return f":{port}" in printed and probe.connect_ex((HOST, port)) == 0

        try:
            eventually(is_ready)
            yield f"{HOST}:{port}"
        finally:
            server.kill()
            server.wait()
