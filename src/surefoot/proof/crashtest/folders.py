"""A trial's own copy of the current folder."""

import os
import shutil
from pathlib import Path

from surefoot.core.errors import Invalid

_LINKED = (".git", "node_modules")  # with virtual environments: large, and no program's state
_MOST_BYTES = 256 * 1024 * 1024
_MOST_FILES = 20_000


def copy_folder(source: Path, copy: Path, leave_out: Path) -> None:
    """Lists everything first, so that a folder which is too large is refused at once."""
    entries, size, folders = list[Path](), 0, [source]
    try:
        while folders:
            for path in (each for each in folders.pop().iterdir() if each != leave_out):
                entries.append(path)
                size += path.lstat().st_size
                folders += [path] * _is_copied_folder(path)
                if size > _MOST_BYTES or len(entries) > _MOST_FILES:
                    raise Invalid(
                        f"--copy-cwd copies at most 256 MiB and {_MOST_FILES:,} files, and {source} holds more. "
                        "Run the test from a smaller folder, or use --reset."
                    )
        copy.mkdir()
        for path in entries:
            _copy(path, source, copy)
    except OSError as error:
        raise Invalid(f"--copy-cwd cannot copy {error.filename}: {error.strerror}.") from None


def _is_copied_folder(path: Path) -> bool:
    return path.is_dir() and not (path.is_symlink() or path.name in _LINKED or (path / "pyvenv.cfg").exists())


def _copy(path: Path, source: Path, copy: Path) -> None:
    new = copy / path.relative_to(source)
    if path.is_symlink():  # one that leads into the folder must lead into the copy, or trials would share its file
        target = Path(os.path.realpath(path))
        new.symlink_to(copy / target.relative_to(source) if target.is_relative_to(source) else target)
    elif _is_copied_folder(path):
        new.mkdir()
    elif path.is_dir():
        new.symlink_to(path)
    elif path.is_file():
        shutil.copy2(path, new)
