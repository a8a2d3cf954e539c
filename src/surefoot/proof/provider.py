"""A mock provider on loopback. It counts effects outside the process that is killed."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import parse_qs, urlsplit

from surefoot.core.errors import Invalid
from surefoot.proof.loopback import WRITING_METHODS, Reply, Request, Server, json_reply

Mode = Literal["plain", "dedupe", "expiring"]
Moment = Literal["before apply", "after apply"]

MODES = ("plain", "dedupe", "expiring")
KEY_HEADER = "Idempotency-Key"
KEY_CONFLICT = json_reply(422, {"error": "This key was used for another request."})


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise Invalid(f"The provider's mode must be one of {', '.join(MODES)}, but it is {mode!r}.")


@dataclass(frozen=True)
class ProviderCall:
    path: str
    body: str
    key: str | None
    method: str = "POST"


def key_in(request: Request, header: str = KEY_HEADER) -> str | None:
    """The IETF's draft puts a key in quotes, and Stripe does not."""
    key = request.headers.get(header)
    return key and key.strip('"')


def receipt(effects: Sequence[ProviderCall], index: int) -> dict[str, str]:
    return {"id": f"effect-{index + 1}", "path": effects[index].path, "body": effects[index].body}


def look_up(effects: Sequence[ProviderCall], request: Request) -> Reply:
    key = next(iter(parse_qs(urlsplit(request.target).query).get("key", [])), None)
    receipts = [
        receipt(effects, index)
        for index, each in enumerate(effects)
        if request.path in ("/", each.path.partition("?")[0]) and key in (None, each.key)
    ]
    if key is None:
        return json_reply(200, receipts)
    return json_reply(200, receipts[0]) if receipts else json_reply(404, {"error": "No effect has this key."})


class MockProvider:
    """A POST, PUT, PATCH or DELETE is an effect, answered with `{"id": "effect-N", "path": ..., "body": ...}`.

    - "plain" ignores keys. "dedupe" answers a repeated `Idempotency-Key` with the first receipt, or with 422 if the
      request differs. "expiring" does so for `window` seconds, or until `expire_keys`.
    - `GET PATH?key=KEY` returns the receipt of the effect sent with that key, or 404. `GET PATH` lists the receipts.
    - `intercept(moment, call)`, if set, runs before an effect is applied and again before the reply.
      If it returns True the connection is dropped there. This is the place to kill the caller.
    """

    def __init__(self, mode: Mode = "plain", *, window: float = 60.0) -> None:
        self.mode = mode
        self.intercept: Callable[[Moment, ProviderCall], object] | None = None
        self.calls: list[ProviderCall] = []
        self.effects: list[ProviderCall] = []
        self._window = window
        self._keys: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._server = Server(self._answer)
        self.url = self._server.url

    @property
    def mode(self) -> Mode:
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        check_mode(mode)
        self._mode = mode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def expire_keys(self) -> None:
        """Forget every key, as if its window had passed."""
        with self._lock:
            self._keys.clear()

    def _answer(self, request: Request) -> Reply | None:
        if request.method not in WRITING_METHODS:
            return look_up(self.effects, request)
        call = ProviderCall(request.target, request.text, key_in(request), request.method)
        self.calls.append(call)
        if self.intercept and self.intercept("before apply", call):
            return None
        with self._lock:
            index, since = self._keys.get(call.key or "", (None, 0.0))
            if index is None or (self.mode == "expiring" and time.monotonic() - since > self._window):
                index = len(self.effects)
                self.effects.append(call)
                if call.key and self.mode != "plain":
                    self._keys[call.key] = (index, time.monotonic())
        if self.intercept and self.intercept("after apply", call):
            return None
        return json_reply(200, receipt(self.effects, index)) if self.effects[index] == call else KEY_CONFLICT
