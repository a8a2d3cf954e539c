"""In a workflow, a session's reads and writes are recorded, so that a replay sees the same items and adds none."""

from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from surefoot.integrations._intercept import intercept
from surefoot.integrations._registry import registered
from surefoot.integrations._tools import awaited
from surefoot.integrations._where import in_workflow
from surefoot.integrations.openai_agents._runs import current_run

_METHODS = ("get_items", "add_items", "pop_item", "clear_session", "run_compaction")


def record(session: object) -> None:
    for method in _METHODS if in_workflow() else ():
        if hasattr(session, method):
            intercept(session, method, partial(_around, method))


def _around(method: str, session: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    if run is None or not in_workflow():
        return real(*args, **kwargs)

    async def body() -> Any:
        if method == "add_items" and await _ends_with(session, *args, **kwargs):
            return None
        return to_jsonable_python(await awaited(real(*args, **kwargs)))

    if method != "pop_item":
        return run.steps.run(f"session.{method}", run.place(), body)

    async def pop(place: Any, body: Any) -> Any:
        return await body()

    # An effect, since nothing tells whether it was done, and a second would remove another item.
    app = run.tools.app
    effect = registered(
        app, "session", "session.pop_item", {}, lambda name: app.effect(name=name, ignore=("body",))(pop)
    )
    return effect(run.place(), body)


async def _ends_with(session: Any, items: list[Any], **wrapper: Any) -> bool:
    """Whether they are there already, as after a crash between the write and its record."""
    return bool(items) and await session.get_items(limit=len(items), **wrapper) == to_jsonable_python(items)
