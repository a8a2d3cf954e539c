"""Where a call is aimed: an app, one of its stores, and a tenant."""

import os
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from surefoot.core.chain import Key, Space
from surefoot.core.labels import Labels
from surefoot.core.limits import check_id
from surefoot.core.schemas import Schemas
from surefoot.core.values import Values
from surefoot.engine.definition import Definition
from surefoot.engine.settings import Settings
from surefoot.store import is_url

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine


def default_store() -> str:
    return os.environ.get("SUREFOOT_STORE") or "surefoot.db"


class Home(Protocol):
    """An app, as the objects that it hands out use it."""

    _registry: dict[str, Definition]
    _undo_workflows: dict[str, Definition]
    _settings: Settings
    _values: Values
    _schemas: Schemas
    _using: ContextVar["Place | None"]

    @property
    def effect(self) -> Any: ...
    def _place(self) -> "Place": ...
    def _engine(self, address: str) -> "Engine": ...


class Place(NamedTuple):
    app: Home
    address: str
    tenant: str
    labels: Labels = ()  # for the runs that are started here
    priority: int | None = None

    @property
    def engine(self) -> "Engine":
        """Looked up each time, so that a handle works after a fork or a `close`."""
        return self.app._engine(self.address)

    @property
    def store_option(self) -> str | None:
        """What a suggested command needs after --store. A URL is left out, since it may hold a password."""
        return None if is_url(self.address) or self.address == os.path.abspath(default_store()) else self.address

    def key(self, space: Space, name: str) -> Key:
        return Key(self.tenant, space, check_id(name, "id" if space == "run" else "name"))
