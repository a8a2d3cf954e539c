"""Finds the outside programs that tests drive."""

import contextlib
import os
import random
import shutil
import socket

HOST = "127.0.0.1"


class Missing(Exception):
    """A program that the test needs is not installed. The test is skipped, which in CI is a failure."""


def find_program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if found is None:
        raise Missing(f"{name} is not installed. Run `bash .ci/tools`.")
    return found


def free_port():
    """As `surefoot.proof.loopback.free_port`, which is missing when a benchmark runs this under version 0.1.0."""
    while True:
        port = random.SystemRandom().randrange(11_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            return port


def tethered(command, signal_name):
    """Where it can be arranged, the command gets this signal when the thread that started it ends, even by a kill."""
    return ["setpriv", "--pdeathsig", signal_name, *command] if shutil.which("setpriv") else command
