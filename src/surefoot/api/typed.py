"""How type checkers see decorated functions. `R` is the function's return type: a coroutine for an `async def`."""

from collections.abc import Callable, Collection, Coroutine
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from surefoot.api.handle import Handle
from surefoot.core.limits import Duration
from surefoot.engine.definition import ExceptionOption, RetryIf
from surefoot.engine.limit import LimitOption

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Later = Coroutine[Any, Any, T]


class _WorkOptions(TypedDict, total=False):
    name: str | None
    raises: ExceptionOption
    retries: int
    retry_if: RetryIf | None
    backoff: Duration
    deadline: Duration | None
    timeout: Duration | None
    grace: Duration
    isolate: bool
    on_stall: Literal["wait", "retry", "cancel"]
    limit: LimitOption


class StepOptions(_WorkOptions, total=False):
    ignore: Collection[str]
    match: Literal["arguments", "name"]


class UndoOptions(_WorkOptions, total=False):
    dedupe_window: Duration | None
    heal: bool
    not_applied: ExceptionOption
    declined: ExceptionOption


class EffectOptions(UndoOptions, total=False):
    ignore: Collection[str]
    id: Callable[..., str] | None


class StepAio(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Later[R]: ...


class EffectAio(StepAio[P, R], Protocol[P, R]):
    def once(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> Later[R]: ...
    def get(self, id: str, /) -> Later[Handle[R]]: ...


class WorkflowAio(StepAio[P, R], Protocol[P, R]):
    def run(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> Later[R]: ...
    def start(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> Later[Handle[R]]: ...
    def get(self, id: str, /) -> Later[Handle[R]]: ...


class _Function(Protocol[P, R]):
    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @property
    def fn(self) -> Callable[P, R]: ...


class _Runnable(_Function[P, R], Protocol[P, R]):
    @overload
    def get(self: "_Runnable[P, Later[T]]", id: str, /) -> Handle[T]: ...
    @overload
    def get(self, id: str, /) -> Handle[R]: ...


class Step(_Function[P, R], Protocol[P, R]):
    @property
    def aio(self) -> StepAio[P, R]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: "Step[Concatenate[Any, Q], T]", instance: object, owner: type | None = None) -> "Step[Q, T]": ...


class Effect(_Runnable[P, R], Protocol[P, R]):
    def once(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def lookup(self, fn: F, /) -> F: ...
    @overload
    def lookup(self, *, settle: Duration = 60) -> Callable[[F], F]: ...
    @overload
    def undo(self, fn: Callable[Q, T], /) -> "Effect[Q, T]": ...
    @overload
    def undo(self, /, **options: Unpack[UndoOptions]) -> "EffectDecorator": ...
    @property
    def aio(self) -> EffectAio[P, R]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Effect[Concatenate[Any, Q], T]", instance: object, owner: type | None = None
    ) -> "Effect[Q, T]": ...


class Workflow(_Runnable[P, R], Protocol[P, R]):
    def run(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def start(self: "Workflow[P, Later[T]]", id: str, /, *args: P.args, **kwargs: P.kwargs) -> Later[Handle[T]]: ...  # type: ignore[overload-overlap]
    @overload
    def start(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]: ...
    @property
    def aio(self) -> WorkflowAio[P, R]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Workflow[Concatenate[Any, Q], T]", instance: object, owner: type | None = None
    ) -> "Workflow[Q, T]": ...


class StepDecorator(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> Step[P, T]: ...


class EffectDecorator(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> Effect[P, T]: ...


class WorkflowDecorator(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> Workflow[P, T]: ...
