"""Format versions. A store at version N has had the first N migrations of its kind.

The first write migrates a store, in one transaction. Reading never does, so a backup stays as it is, and looking at
a store does not lock out the older release that runs on it.
"""

from collections.abc import Sequence

from surefoot.core.errors import NoStore, StoreError
from surefoot.store import format_2


def pending(migrations: Sequence[str], version: int, label: str) -> list[tuple[int, str]]:
    """The migrations that a store still needs, each with the version it leads to. A newer store is refused."""
    if version > len(migrations):
        raise StoreError(
            f"The store {label} has format version {version}, and this Surefoot reads up to version "
            f"{len(migrations)}. Upgrade Surefoot. Nothing was changed."
        )
    return list(enumerate(migrations, 1))[version:]


def query_prefix(version: int, schema: str = "") -> str:
    """What makes today's queries work on a store of that version."""
    return format_2.READING_FORMAT_1.format(schema=schema) if version == 1 else ""


def no_store(label: str) -> NoStore:
    return NoStore(f"There is no store at {label}. Name yours with --store or SUREFOOT_STORE.")
