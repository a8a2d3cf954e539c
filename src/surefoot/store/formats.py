"""Format versions. A store at version N has had the first N migrations of its kind, each in one transaction."""

from collections.abc import Sequence

from surefoot.core.errors import NoStore, StoreError


def pending(migrations: Sequence[str], version: int, label: str) -> list[tuple[int, str]]:
    """The migrations that a store still needs, each with the version it leads to. A newer store is refused."""
    if version > len(migrations):
        raise StoreError(
            f"The store {label} has format version {version}, and this Surefoot reads up to version "
            f"{len(migrations)}. Upgrade Surefoot. Nothing was changed."
        )
    return list(enumerate(migrations, 1))[version:]


def no_store(label: str) -> NoStore:
    return NoStore(f"There is no store at {label}. Name yours with --store or SUREFOOT_STORE.")
