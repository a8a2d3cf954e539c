"""Restate's server on free loopback ports, with its telemetry off and its log synced."""

import contextlib
import json
import os
import socket
import subprocess
import tomllib
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import eventually
from tests.support.tools import HOST, Missing, free_port, tethered

PARTITIONS = 1  # the default of 24 makes smaller batches, and is slower on one small machine
_PACKAGES = Path(__file__).parents[1] / ".tools" / "restate" / "node_modules" / "@restatedev"


class Server(NamedTuple):
    address: str  # the ports of the ingress and of the admin API
    pid: int


def program():
    if not (found := next(_PACKAGES.glob("*/bin/restate-server"), None)):
        raise Missing("Restate's server is not installed. Run `make bench`.")
    return found


def version():
    return json.loads((program().parents[1] / "package.json").read_text())["version"]


def _confirm(environment):
    """By default it reports its use and listens on every interface, so it is asked what it will do before it starts."""
    dumped = subprocess.run([program(), "--dump-config"], env=environment, stdout=subprocess.PIPE, check=True).stdout
    config = tomllib.loads(dumped.decode())
    listeners = config, config["admin"], config["ingress"]
    if not config["disable-telemetry"] or any(each["bind-ip"] != HOST or "bind-address" in each for each in listeners):
        raise RuntimeError("Restate would send telemetry or listen beyond loopback, so it was not started.")
    if config["bifrost"]["default-provider"] != "replicated" or config["log-server"]["rocksdb-disable-wal-fsync"]:
        raise RuntimeError("Restate would not sync its log, so it was not started.")


@contextlib.contextmanager
def restate_server(folder):
    ingress, admin = free_port(), free_port()
    settings = {
        "DISABLE_TELEMETRY": "true",
        "BIND_IP": HOST,
        "ADVERTISED_HOST": HOST,
        "LISTEN_MODE": "tcp",
        "BIND_PORT": free_port(),
        "INGRESS__BIND_PORT": ingress,
        "ADMIN__BIND_PORT": admin,
        "BASE_DIR": folder / "restate",
        "DEFAULT_NUM_PARTITIONS": PARTITIONS,
        "LOG_FILTER": "warn",  # or it logs each invocation
    }
    environment = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    environment |= {f"RESTATE_{name}": str(value) for name, value in settings.items()}
    _confirm(environment)
    with (log := folder / "restate.log").open("wb") as out:
        server = subprocess.Popen(tethered([program()], "SIGKILL"), env=environment, stdout=out, stderr=out)

    def is_listening(port):
        if server.poll() is not None:
            raise ChildProcessError(log.read_text()[-2000:])
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    try:
        eventually(lambda: is_listening(ingress) and is_listening(admin))
        yield Server(f"{ingress} {admin}", server.pid)
    finally:
        server.kill()
        server.wait()
