"""Where a call is aimed: an app, one of its stores, and a tenant."""

from typing import TYPE_CHECKING, NamedTuple

from surefoot.core.chain import Key, Space
from surefoot.core.limits import check_id
from surefoot.runtime.engine import Engine

if TYPE_CHECKING:
    from surefoot.runtime.app import App


class Place(NamedTuple):
    app: "App"
    address: str
    tenant: str

    @property
    def engine(self) -> Engine:
        """Looked up each time, so that a handle works after a fork or a `close`."""
        return self.app._engine(self.address)

    def key(self, space: Space, name: str) -> Key:
        return Key(self.tenant, space, check_id(name, "id" if space == "run" else "name"))
