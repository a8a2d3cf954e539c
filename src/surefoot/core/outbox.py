"""Collects a machine's commands, and keeps its writes in order."""

import math

from surefoot.core.events import Event
from surefoot.core.messages import Append, Command, SetAlarm

_MOST_RIDERS = 200


class Outbox:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.writes = 0  # on their way to the store
        self.barriers = 0
        self.alarm = math.inf  # when the next tick is sure to come
        self._riders: list[Event] = []

    def take(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands

    def send(self, command: Command) -> None:
        self.commands.append(command)

    def write(self, append: Append) -> None:
        if self._riders:
            self.flush_riders()
        self.writes += 1
        self.barriers += append.is_barrier
        self.commands.append(append)

    def written(self, append: Append) -> None:
        self.writes -= 1
        self.barriers -= append.is_barrier

    def ride(self, placed: Event) -> None:
        """Write a turn with whatever is written next. If a crash loses it, nothing that followed from it is stored."""
        self._riders.append(placed)
        if len(self._riders) == _MOST_RIDERS:
            self.flush_riders()

    def flush_riders(self) -> None:
        riders, self._riders = self._riders, []
        if riders:
            self.write(Append(riders, placed=len(riders)))

    @property
    def has_riders(self) -> bool:
        return bool(self._riders)

    def wake_by(self, at: float) -> None:
        """Have a tick at this monotonic time at the latest. Every part asks again on each tick."""
        if at < self.alarm:
            self.alarm = at
            self.commands.append(SetAlarm(at))

    def ticked(self, monotonic: float) -> None:
        if monotonic >= self.alarm:
            self.alarm = math.inf
