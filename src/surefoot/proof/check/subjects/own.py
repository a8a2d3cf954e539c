"""Surefoot's streams, through the public API."""

import contextlib
from pathlib import Path
from typing import Any

import surefoot
from surefoot.engine import system
from surefoot.proof.check.projection import Fold
from surefoot.proof.power_loss import OnDisk


class Surefoot:
    def __init__(self, folder: Path, fold: Fold, vfs: str | None = None) -> None:
        self._app = surefoot.App(folder / "surefoot.db")
        with system.installed(OnDisk(vfs)) if vfs else contextlib.nullcontext():
            self._app.streams()  # an app keeps the system under which it first met its store
        declare = self._app.projection(initial=fold.initial, version=fold.version, name="fixture", checkpoint_every=2)
        self._projection = declare(lambda state, event: fold(state, event))

    def append(self, tenant: str, stream: str, event: surefoot.Event) -> bool:
        with self._app.using(tenant=tenant):
            target = self._app.stream(stream)
            last = target.events(last=1)
            stored = target.append(
                event.type, event.data, id=event.id, expect=event.revision - 1, version=event.version
            )
        return not last or stored > last[0].revision

    def events(self, tenant: str, stream: str) -> list[surefoot.Event]:
        with self._app.using(tenant=tenant):
            return self._app.stream(stream).events()

    def state(self, tenant: str, stream: str, at: int | None) -> Any:
        with self._app.using(tenant=tenant):
            return self._app.stream(stream).project(self._projection, at).value

    def close(self) -> None:
        self._app.close()
