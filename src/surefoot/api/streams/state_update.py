"""`State.update`: trying the user's function until its change is based on the latest revision."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from surefoot.api.streams import recorded
from surefoot.api.streams.recorded import Job, Stale
from surefoot.api.streams.state_access import Access, Written
from surefoot.core import patch, state
from surefoot.core.errors import Conflict
from surefoot.core.listing import Head
from surefoot.core.state import Change, Position
from surefoot.engine.transaction import new_stamp

_FREE_TRIES = 2
_MOST_HOLDS = 3
_HOLD_SECONDS = 0.25
_LONGEST_PAUSE = 0.25


class Updater:
    """Calls the function outside the write lock, and again when another writer got in first.

    A busy writer could win every time. So after a few tries a quick function is called with the lock held: on a
    thread of its own and only briefly, in case it turns slow or uses the store.
    """

    def __init__(self, access: Access, fn: Callable[[Any], object], retries: int) -> None:
        self._access = access
        self._fn = recorded.detached(fn)
        self._retries = retries
        self._tries = 0
        self._holds_left = _MOST_HOLDS
        self._quickest = math.inf

    async def prepare(self) -> Job[Written]:
        access, engine = self._access, self._access.engine
        if self._tries >= _FREE_TRIES and self._holds_left and self._quickest < _HOLD_SECONDS / 5:
            self._holds_left -= 1
            return lambda writer: access.commit(writer, None, lambda head, position: self._while_held(position))
        self._tries += 1
        if self._tries > _FREE_TRIES:
            await engine.pause(min(0.005 * self._tries, _LONGEST_PAUSE) * new_stamp() / 2**48)
        if access.id and (outcome := await engine.read(access.repeated)):
            return lambda writer: outcome
        seen = await access.look()
        change = await engine.offload(lambda: self._change(seen))

        def decide(head: Head | None, position: Position) -> Change:
            if position.link != seen.link:
                raise self._lost(seen, position)
            return change

        return lambda writer: access.commit(writer, None, decide)

    def _change(self, seen: Position) -> Change:
        started = time.monotonic()
        changes = self._access.changes(self._fn(patch.copy(seen.value)), "What the update function returns")
        self._quickest = min(self._quickest, time.monotonic() - started)
        return state.setting(seen.value, changes)

    def _while_held(self, position: Position) -> Change:
        made: list[Change] = []

        def run() -> None:
            try:
                made.append(self._change(position))
            except Exception:
                self._holds_left = 0  # the next try raises it where the caller can see

        thread = threading.Thread(target=run, name="surefoot-update", daemon=True)
        thread.start()
        thread.join(_HOLD_SECONDS)
        if not made:
            raise Stale
        return made[0]

    def _lost(self, seen: Position, found: Position) -> Exception:
        if self._tries <= self._retries:
            return Stale()
        return Conflict(
            f"The update of {self._access.key.name!r} lost to other writers {self._tries} times: it last read revision "
            f"{seen.link.revision} and found {found.link.revision}. Nothing was written. Raise retries=, or use add "
            "or push, which never conflict.",
            expected=seen.link.revision,
            found=found.link.revision,
        )
