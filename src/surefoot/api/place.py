"""Where a call is aimed: an app, one of its stores, and a tenant."""

import os
from typing import TYPE_CHECKING, NamedTuple

from surefoot.core.chain import Key, Space
from surefoot.core.limits import check_id
from surefoot.engine.engine import Engine
from surefoot.store import is_url

if TYPE_CHECKING:
    from surefoot.api.app import App


class Place(NamedTuple):
    app: "App"
    address: str
    tenant: str

    @property
    def engine(self) -> Engine:
        """Looked up each time, so that a handle works after a fork or a `close`."""
        return self.app._engine(self.address)

    @property
    def store_option(self) -> str | None:
        """What a suggested command needs after --store. A URL is left out, since it may hold a password."""
        found_anyway = os.path.abspath(os.environ.get("SUREFOOT_STORE") or "surefoot.db")
        return None if is_url(self.address) or self.address == found_anyway else self.address

    def key(self, space: Space, name: str) -> Key:
        return Key(self.tenant, space, check_id(name, "id" if space == "run" else "name"))
