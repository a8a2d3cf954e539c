"""`continue_as_new`: leaving the workflow's code, and the parts of a change of generation that need the store."""

from typing import Any

from msgspec import Raw, structs

from surefoot.core import generations
from surefoot.core.arguments import Arguments
from surefoot.core.errors import Invalid
from surefoot.core.events import Continued, Started
from surefoot.core.run import Run
from surefoot.core.status import ENDED
from surefoot.engine.context import RunContext
from surefoot.engine.history import run_key
from surefoot.store.contract import Reader


class Continue(BaseException):
    """Ends the workflow's code. It is no `Exception`, so that a handler for errors lets it pass."""

    def __init__(self, start: Started) -> None:
        super().__init__()
        self.start = start


def next_start(run: RunContext, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Started:
    """The id stays bound to the first arguments, so that whoever called the run can call it again."""
    definition, binding = run.request.definition, run.request.binding
    instance = (None,) * definition.parameters.is_method
    arguments = definition.arguments((*instance, *args), kwargs, run.max_value_bytes)
    if new := arguments.unstored.keys() - (binding.arguments.unstored if binding else ()):
        raise Invalid(
            f"continue_as_new cannot pass {min(new)!r} to {definition.name}: it is stored nowhere, and the run's "
            "caller did not give it. Leave it out."
        )
    _check_keys(run, arguments)
    return structs.replace(run.start, arguments=Raw(arguments.stored))


def _check_keys(run: RunContext, arguments: Arguments) -> None:
    """The run keeps its seats. Under another key it would work beside the run that has that key's."""
    limits = run.request.definition.limits
    if limits is None or not any(use.concurrency and use.key for use in run.run.uses):
        return
    now = run.request.arguments(run.run)  # not the stored keys, since a deploy may have changed their functions
    for held, wanted in zip(limits.uses(now.named), limits.uses(now.unstored | arguments.named), strict=True):
        if held.concurrency and held.key != wanted.key:
            raise Invalid(
                f"continue_as_new would change the key of the limit {held.name!r} from {held.key!r} to {wanted.key!r}, "
                "but a run keeps the place that it has. Start another run for that key."
            )


def requested_start(error: BaseException | None) -> Started | None:
    """A task group wraps it. Any other error in the group still fails the run."""
    while isinstance(error, BaseExceptionGroup) and error.split(Continue)[1] is None:
        error = error.exceptions[0]
    return error.start if isinstance(error, Continue) else None


def completed(reader: Reader, run: Run, requested: Continued) -> Continued:
    children = generations.children_of(run)
    heads = reader.heads([run_key(child) for child in children])
    live = {key for key, head in heads.items() if head.summary and head.summary.status not in ENDED}
    return generations.complete(run, requested, [child for child in children if run_key(child) in live])


def was_signalled_earlier(reader: Reader, run: Run, id: str) -> bool:
    """Whether an earlier generation had a signal with this id."""
    key = run_key(run.ref)
    if not run.base:
        return False
    if reader.event_by_id(key, id) is not None:
        return True
    return any(generations.holds_id(each, id) for each in reader.checkpoints(key, generations.SIGNAL_IDS, None, 1))
