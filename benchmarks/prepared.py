"""Large stores, built once for a whole run. A topic's `prepare(shared)` builds them, beside the other topics' own."""

import tempfile
from pathlib import Path

from benchmarks.apart import apart


def store_in(folder, build, *arguments):
    """The store in `folder`, which `build(store, *arguments)` makes if it is not there yet."""
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        apart(build, unfinished / "store.db", *arguments)
        unfinished.rename(folder)
    return folder / "store.db"
