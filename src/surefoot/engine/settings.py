"""The options of an app that its engines need."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from surefoot.core.updates import Update


class Settings(Struct, frozen=True):
    lease: float
    replay_timeout: float
    max_value_bytes: int
    observers: Sequence[Callable[[Update], object]]
