"""All that `surefoot.integrations` uses beyond the public API. None of it is public."""

from collections.abc import Sequence
from typing import Any

from surefoot.api.inside import current
from surefoot.api.place import Home
from surefoot.core.chain import Key
from surefoot.core.events import RunRef
from surefoot.engine.context import SCOPE, workflow_calls
from surefoot.engine.flow import block, drive


def new_agent_run_id() -> str:
    """It outlasts a rewind, as the ids of the agent's tool calls must. In a body it is the key."""
    workflow = workflow_calls()
    return workflow.note("surefoot.uuid", "", None) if workflow else current().key


def unclaimed_runs() -> dict[str, str]:
    """The runs whose receipts a rewind of the calling run has left unclaimed, each with a name for that rewind."""
    scope = SCOPE.get()
    if scope is None or scope.run is None or scope.run.is_remote:
        return {}
    run = scope.run.run
    return {via.id: f"{run.start.seed}/{run.rewinds}" for via in run.unclaimed if isinstance(via, RunRef)}


def calling_code() -> object:
    """One object for as long as this workflow or attempt runs, and another for its replay or its next attempt."""
    return workflow_calls() or current()


async def existing_streams(app: Home, names: Sequence[str]) -> set[str]:
    """In one read, which no run records."""
    place = app._place()
    keys = [Key(place.tenant, "stream", name) for name in names]
    if not await drive(place.engine.has_store()):
        return set()
    return {key.name for key in await drive(place.engine.read(lambda reader: reader.heads(keys)))}


def read_gauges(app: Home) -> dict[str, dict[str, Any]]:
    from surefoot.api import gauges  # only OpenTelemetry's integration needs it

    return block(gauges.read(app._place()))


class DeclaredEffect:
    """How the app treats an effect's results and errors. It is looked up at each use, so may be declared later."""

    def __init__(self, app: Home, name: str) -> None:
        self._app = app
        self._name = name

    def encode_result(self, result: object) -> bytes:
        return self._app._registry[self._name].encode_result(result, self._app._settings.max_value_bytes)

    def decode_result(self, stored: bytes) -> Any:
        return self._app._registry[self._name].decode_result(stored)

    @property
    def not_applied(self) -> tuple[type[BaseException], ...]:
        return self._app._registry[self._name].not_applied

    @property
    def found_none(self) -> object:
        """What its lookup returns for a receipt of None, since None itself means "cannot tell"."""
        return self._app._registry[self._name].found_none
