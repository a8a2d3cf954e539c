"""What the end of a body says: its result as stored, or what its error proves. It runs where the body did."""

from types import CoroutineType
from typing import Any

from msgspec import Raw

from surefoot.core import events
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.limits import seconds, storable_text
from surefoot.engine.context import Scope
from surefoot.engine.definition import Definition
from surefoot.engine.executors import unstarted_coroutine
from surefoot.engine.system import log

Ending = events.Returned | events.Raised


def returned(definition: Definition, scope: Scope, value: Any, max_value_bytes: int) -> Ending:
    ref, is_effect = scope.attempt, definition.kind == "effect"
    assert ref is not None
    if type(value) is CoroutineType and unstarted_coroutine(value):
        message = (
            f"{definition.name} returned a coroutine without running it. It must be `async def`, with any wrapper."
        )
        return raised(definition, scope, NotApplied(message) if is_effect else Invalid(message), is_final=True)
    if scope.is_void and not is_effect:
        message = "Its result was set aside, because a call that it made to Surefoot did not complete."
        return raised(definition, scope, Invalid(message), is_final=True)
    try:
        stored, problem = definition.encode_result(value, max_value_bytes), ""
    except Exception as error:
        if not is_effect:  # the work was done, and doing it again would not help
            return raised(definition, scope, Invalid(f"Step {definition.name} returned, but: {error}"), is_final=True)
        stored, problem = definition.preview_result(value), storable_text(str(error), 1000)
    return events.Returned(ref.call, attempt=ref.number, value=Raw(stored), problem=problem)


def raised(definition: Definition, scope: Scope, error: BaseException, is_final: bool = False) -> Ending:
    """An error says that an effect was not applied only if it is the effect's own, and of a type declared so."""
    ref, is_effect = scope.attempt, definition.kind == "effect"
    assert ref is not None
    failure = definition.capture(error)
    if scope.is_void and not is_effect:
        return events.Raised(ref.call, attempt=ref.number, verdict="void", failure=failure)
    is_own = all(error is not each for each in scope.inner_errors)
    is_declined = is_own and isinstance(error, definition.declined)
    is_refusal = is_own and isinstance(error, definition.not_applied)
    advice = False if is_final or is_declined else _advice(definition, error)
    return events.Raised(
        ref.call,
        attempt=ref.number,
        verdict="failed" if not is_effect else "not_applied" if is_refusal else "unknown",
        failure=failure,
        final=advice is False,
        pause=None if isinstance(advice, bool) else advice,
        declined=is_declined,
    )


def _advice(definition: Definition, error: BaseException) -> bool | float:
    """What `retry_if` says: stop, go on as usual, or wait this many seconds first."""
    if definition.retry_if is None or not isinstance(error, Exception):
        return True
    try:
        answer = definition.retry_if(error)
        return bool(answer) if answer is None or isinstance(answer, bool) else seconds(answer, "Its pause", zero=True)
    except Exception:
        log.exception("The retry_if of %s failed, so the call is not tried again", definition.name)
        return False
