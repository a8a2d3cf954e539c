"""Turns SQLite's and the system's errors into `StoreError`s that name the cause and the remedy."""

import errno

import apsw

from surefoot.core.errors import StoreDamaged, StoreError

CAUGHT = (apsw.Error, TimeoutError, UnicodeDecodeError)  # around work, whose own OSErrors are not the store's

_READ_ONLY = "is read-only. Make the file and its folder writable"
_FAULTS: list[tuple[tuple[type[BaseException], ...], bool, str]] = [
    ((apsw.BusyError, apsw.LockedError, TimeoutError), True, "is locked. Close or resume the program that holds it"),
    ((apsw.FullError,), True, "cannot grow: the disk is full. Free some space"),
    ((apsw.IOError, apsw.ProtocolError), True, "cannot be read or written. Check that the disk is not full or failing"),
    ((apsw.ReadOnlyError, PermissionError), False, _READ_ONLY),
    ((FileNotFoundError, NotADirectoryError), False, "is in a folder that does not exist. Create the folder"),
    ((IsADirectoryError,), False, "is a folder. Name a file"),
    ((apsw.CantOpenError, OSError), False, "cannot be opened. Check that its folder is writable and has space"),
    ((apsw.TooBigError,), False, "cannot hold a value that it was given. Store a smaller one"),
]


def fault(path: str, error: BaseException) -> StoreError:
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        return read_only(path)
    for kinds, transient, advice in _FAULTS:
        if isinstance(error, kinds):
            return StoreError(f"The store {path} {advice}, then try again. ({error})", transient=transient)
    return StoreDamaged(
        f"The store {path} is damaged. Run `surefoot verify`, and restore a backup or an export, then try again. "
        f"({error})"
    )


def read_only(path: str) -> StoreError:
    return StoreError(f"The store {path} {_READ_ONLY}, then try again.")
