"""Simulated power loss: a SQLite VFS that records what reaches the disk, and the files as a cut would leave them.

SIGKILL leaves the operating system's cache intact, so it cannot show a missing sync. Here a write is safe only once
its file has been synced. Not modelled: torn sectors, directory entries that are lost, and drives that lie.
"""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import apsw

from surefoot.engine.system import System
from surefoot.store.contract import Store
from surefoot.store.sqlite import SqliteStore

Survives = Callable[[], bool]


class Operation(NamedTuple):
    kind: Literal["write", "truncate", "sync", "delete"]
    file: str
    offset: int = 0
    data: bytes = b""


def none_survive() -> bool:
    return False


class Disk(apsw.VFS):
    """Open new files in one folder with `vfs=disk.name`. A position is a count of `operations`."""

    def __init__(self) -> None:
        self.name = f"surefoot-disk-{uuid.uuid4().hex}"
        self.operations: list[Operation] = []
        self._lock = threading.Lock()
        super().__init__(self.name, "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()

    @property
    def position(self) -> int:
        return len(self.operations)

    def cut(self, position: int, folder: Path, survives: Survives = none_survive) -> None:
        """Write the files into `folder` as they would be if the power had failed at that position."""
        synced: dict[str, bytearray] = {}
        cached: dict[str, list[Operation]] = {}
        for operation in self.operations[:position]:
            if operation.kind == "delete":
                synced.pop(operation.file, None)
                cached.pop(operation.file, None)
            elif operation.kind == "sync":
                for change in cached.pop(operation.file, ()):
                    _apply(change, synced[operation.file])
            else:
                synced.setdefault(operation.file, bytearray())
                cached.setdefault(operation.file, []).append(operation)
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in synced.items():
            for change in cached.get(file, ()):
                if survives():
                    _apply(change, content)
            (folder / file).write_bytes(content)

    @contextlib.contextmanager
    def recording(self, operation: Operation) -> Iterator[None]:
        with self._lock:
            yield
            if operation.file:  # temporary files have no name, and do not outlive the process
                self.operations.append(operation)

    def xOpen(self, name: Any, flags: list[int]) -> apsw.VFSFile:
        return _File(self, name, flags)

    def xDelete(self, filename: str, syncdir: bool) -> None:
        with self.recording(Operation("delete", os.path.basename(filename))):
            super().xDelete(filename, syncdir)


class _File(apsw.VFSFile):
    def __init__(self, disk: Disk, name: Any, flags: list[int]) -> None:
        super().__init__("", name, flags)
        self._disk = disk
        self._name = os.path.basename(name.filename() if isinstance(name, apsw.URIFilename) else name or "")

    def xWrite(self, data: Any, offset: int) -> None:
        with self._disk.recording(Operation("write", self._name, offset, bytes(data))):
            super().xWrite(data, offset)

    def xTruncate(self, newsize: int) -> None:
        with self._disk.recording(Operation("truncate", self._name, newsize)):
            super().xTruncate(newsize)

    def xSync(self, flags: int) -> None:
        with self._disk.recording(Operation("sync", self._name)):
            super().xSync(flags)


def _apply(change: Operation, content: bytearray) -> None:
    content.extend(bytes(max(change.offset - len(content), 0)))
    end = len(content) if change.kind == "truncate" else change.offset + len(change.data)
    content[change.offset : end] = change.data


class OnDisk(System):
    """While it is installed, apps open their SQLite stores through the disk of this name."""

    def __init__(self, vfs: str) -> None:
        super().__init__()
        self._vfs = vfs

    def open_store(self, address: str, *, create: bool) -> Store:
        return SqliteStore(address, create=create, vfs=self._vfs)
