"""The run that a command is about, and commands for it that can be pasted into the same shell."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from surefoot.api import describe
from surefoot.api.client import Client
from surefoot.api.handle import Handle
from surefoot.cli.common import open_client
from surefoot.core import commands
from surefoot.core.events import RunRef
from surefoot.core.run import Run
from surefoot.store import is_url


class Target(NamedTuple):
    client: Client
    id: str
    names_store: bool  # the store came from --store, so the next command will not find it by itself

    @property
    def ref(self) -> RunRef:
        return RunRef(self.client.tenant, self.id)

    @property
    def handle(self) -> Handle[Any]:
        return self.client.handle(self.id)

    def look(self) -> describe.RunView:
        return self.client.read(lambda reader: self.client.look(reader, self.id))

    def run(self) -> Run:
        return self.look().verified()

    def other(self, ref: RunRef) -> "Target":
        return self._replace(client=self.client.in_tenant(ref.tenant), id=ref.id)

    def command(self, verb: str, *options: str, operands: Sequence[str] = ()) -> str:
        store = without_password(self.client.place.address) if self.names_store else None
        return commands.command(verb, self.ref, *options, operands=operands, store=store)


def open_target(id: str, store: str | None, tenant: str) -> Target:
    return Target(open_client(store, tenant), id, store is not None)


def without_password(address: str) -> str:
    """Unlike a store's label, this keeps every other option, such as `sslmode`, so that it still connects."""
    if not is_url(address):
        return address
    scheme, _, rest = address.partition("://")
    credentials, at, place = rest.rpartition("@")
    place, _, query = place.partition("?")
    pairs = [pair for pair in query.split("&") if pair and not _is_secret(unquote(pair.partition("=")[0]))]
    return f"{scheme}://{credentials.partition(':')[0]}{at}{place}{'?' if pairs else ''}{'&'.join(pairs)}"


def _is_secret(option: str) -> bool:
    return option.endswith(("password", "secret", "_key"))
