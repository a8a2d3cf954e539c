"""What reading a state or a projection returns."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True, slots=True)
class Snapshot(Generic[T]):
    """A value as it stood at a revision. It is the caller's own copy."""

    value: T
    revision: int
