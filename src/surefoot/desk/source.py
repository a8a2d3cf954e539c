"""The store that a desk shows, and the part of it that a request may name."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from surefoot.api.client import Client
from surefoot.core.errors import NotFound
from surefoot.core.limits import check_tenant

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=500)]


class Ask(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The parameters of a request. A misspelt one is refused, since ignoring it could change what is done."""

    tenant: str | None = None


@dataclass(frozen=True)
class Source:
    home: Client

    @property
    def only_tenant(self) -> str | None:
        return self.home.only_tenant

    def tenant_filter(self, ask: Ask) -> str | None:
        """The tenant to list, or None for all."""
        if ask.tenant is None:
            return self.only_tenant
        if self.only_tenant not in (None, ask.tenant):
            raise NotFound(f"This desk shows only the tenant {self.only_tenant!r}, not {ask.tenant!r}.")
        return check_tenant(ask.tenant)

    def client(self, ask: Ask) -> Client:
        return self.home.in_tenant(self.tenant_filter(ask) or self.home.tenant)
