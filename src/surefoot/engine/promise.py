"""A value to come, which any thread may settle or wait for."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Promise(Generic[T]):
    """Once it is settled, it stays so. Never settle one while holding a lock: flows run at once.

    `start`, if set, is called by whoever first waits. Its argument says that the waiter's thread may do the work.
    """

    __slots__ = ("_callbacks", "_outcome", "done", "start")

    def __init__(self, start: Callable[[bool], object] | None = None) -> None:
        self.start = start
        self.done = False
        self._callbacks: list[Callable[[], object]] = []

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.done:
            self._outcome: tuple[Any, BaseException | None] = (value, error)
            self.done = True
            if self._callbacks:
                self._notify()

    def then(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.done:
            self._notify()

    def forget(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    def _notify(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)  # atomic, so two racing threads never both call it
            except IndexError:
                return
            callback()

    def result(self) -> T:
        value, error = self._outcome
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def begin(self, inline: bool = False) -> "Promise[T]":
        start, self.start = self.start, None
        if start is not None:
            start(inline)
        return self

    def __await__(self) -> Generator[Any, Any, T]:
        if not self.done:
            yield self
        return self.result()
