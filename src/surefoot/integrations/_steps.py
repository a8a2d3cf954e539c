"""The steps that an integration records for an agent in a workflow: model requests, reads and its own bookkeeping."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import surefoot
from surefoot.integrations._registry import registered

Body = Callable[[], Awaitable[Any]]

STEP_OPTIONS = ("retries", "retry_if", "backoff", "deadline", "timeout", "grace", "on_stall")

_MODEL_OPTIONS = (*STEP_OPTIONS, "match", "limit")
_LONGEST_EMIT = 4000


class Steps:
    """A step is identified by its name and its place in the agent's run, so the conversation is not stored each time.

    `raises` are the framework's exceptions, which keep their types.
    """

    def __init__(
        self, app: surefoot.App, model_options: Mapping[str, Any] | None, raises: tuple[type[Exception], ...] = ()
    ) -> None:
        self._model_options = dict(model_options or {})
        if unknown := set(self._model_options) - set(_MODEL_OPTIONS):
            raise surefoot.Invalid(f"model_options has no {unknown.pop()!r}. It takes: {', '.join(_MODEL_OPTIONS)}.")
        surefoot.App().step(name="a model request", **self._model_options)(lambda: None)  # checks the values
        self._app = app
        self._raises = raises

    async def run(self, name: str, place: Any, body: Body, asked: str = "", **options: Any) -> Any:
        """`asked` is a tool's arguments, which `max_repeats` compares."""

        async def unit(place: Any, body: Any, asked: str) -> Any:
            return await body()

        def register(name: str) -> Any:
            return self._app.step(name=name, ignore=("body", "asked"), raises=self._raises, **options)(unit)

        return await registered(self._app, "step", name, options, register)(place, body, asked)

    async def model_request(self, name: str, place: Any, body: Body) -> Any:
        return await self.run(name, place, body, **self._model_options)

    async def read_only_tool(self, tool: str, asked: object, place: Any, body: Body, options: Mapping[str, Any]) -> Any:
        for_a_step = {key: value for key, value in options.items() if key in STEP_OPTIONS}
        return await self.run(f"{tool} (read-only)", place, body, repr(asked), **for_a_step)

    async def claim(self, place: Any, body: Body) -> Any:
        """It may wait for as long as an identical call is in flight."""
        return await self.run("surefoot.claim", place, body, deadline=None)


async def run_agent(
    app: surefoot.App, agent: str, id: str, prompt: Any, run: Body, raises: tuple[type[Exception], ...]
) -> Any:
    """`run` as a workflow, whose id is bound to the agent's name and the prompt."""

    async def workflow(prompt: Any, run: Any) -> Any:
        return await run()

    def register(name: str) -> Any:
        return app.workflow(name=name, ignore=("run",), raises=raises)(workflow)

    return await registered(app, "agent", f"{agent}.run", {}, register).run(id, prompt, run)


def report_tokens(input_tokens: int, output_tokens: int) -> None:
    """Every integration calls this inside the step or effect that made a model request, so never on a replay."""
    used = input_tokens or 0, output_tokens or 0
    surefoot.spend(tokens=sum(used), input_tokens=used[0], output_tokens=used[1])


def emit_text(text: str) -> None:
    for start in range(0, len(text), _LONGEST_EMIT):
        surefoot.emit(text[start : start + _LONGEST_EMIT])
