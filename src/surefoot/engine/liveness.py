"""Names a process so that another on the same host can prove it dead, and need not wait for its lease."""

import contextlib
import functools
import os
import socket
import sys


def new_owner() -> str:
    """host/pid/start time/boot and PID namespace/a part that differs for each open store"""
    pid = os.getpid()
    return "/".join((socket.gethostname(), str(pid), _start_time(pid) or "", _process_table(pid), os.urandom(4).hex()))


def is_dead(owner: str) -> bool:
    """True only with proof. An owner on another host, boot or PID namespace is judged by its lease alone."""
    parts = owner.split("/")
    if len(parts) != 5 or not parts[1].isdecimal() or not parts[3] or parts[3] != _process_table(os.getpid()):
        return False
    try:
        os.kill(int(parts[1]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _start_time(int(parts[1])) not in (None, parts[2])


def _start_time(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        is_zombie = fields[0] in b"ZX" and int(fields[17]) <= 1  # and none of its threads is left
        return "exited" if is_zombie else fields[19].decode()
    except (OSError, IndexError):
        return None


@functools.cache
def _process_table(pid: int) -> str:
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            import subprocess

            answer = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], capture_output=True, text=True)
            return answer.stdout.strip()
        if os.readlink("/proc/self") == str(pid):  # otherwise /proc shows another namespace
            with open("/proc/sys/kernel/random/boot_id") as file:
                boot = file.read().strip().replace("-", "")
            return f"{boot}.{os.stat('/proc/self/ns/pid').st_ino}"
    return ""
