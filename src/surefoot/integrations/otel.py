"""OpenTelemetry spans and counters, as an observer: `App(observers=[OpenTelemetry()])`.

Observers hear only what this process has committed, so a replay, which commits nothing, adds no span.
"""

from typing import Any

from surefoot import Status, Update
from surefoot.integrations._extras import require

require("otel", "opentelemetry-api")

from opentelemetry import metrics, trace  # noqa: E402
from opentelemetry.context import Context  # noqa: E402

__all__ = ["OpenTelemetry"]

_COUNTED = {
    "stalled": ("{attempt}", "Attempts that passed their deadline without progress"),
    "unknown": ("{run}", "Runs parked because an effect may or may not have happened"),
    "blocked": ("{run}", "Runs stopped because their history does not fit the code"),
}
_ENDS_ATTEMPT = ("result", "error", "gave_up")
_TROUBLE = (Status.FAILED, Status.UNKNOWN, Status.BLOCKED)
_MOST_OPEN = 10_000  # a process is not told when it loses a run, so such spans are closed by age


class OpenTelemetry:
    """Gives a span for each stretch of a run in this process, and under it one for each attempt of a step or effect.

    Without providers it uses the global ones. Arguments and results are never exported.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("surefoot", tracer_provider=tracer_provider)
        meter = metrics.get_meter("surefoot", meter_provider=meter_provider)
        self._counters = {kind: meter.create_counter(f"surefoot.{kind}", *about) for kind, about in _COUNTED.items()}
        self._open: dict[tuple[str, str], trace.Span] = {}

    def __call__(self, update: Update) -> None:
        run = (update.tenant, update.run_id)
        if counter := self._counters.get(update.kind):
            counter.add(1, {"surefoot.workflow": update.workflow})
        if update.kind == "claimed":
            self._begin(run, update)
        elif update.kind == "end":  # a run can be cancelled by a process that does not hold it
            span = self._open.pop(run, None)
            _finish(span or self._run_span(update), update)
        elif update.kind == "released":
            if span := self._open.pop(run, None):
                _finish(span, update)
        elif update.kind in _ENDS_ATTEMPT and update.call_kind in ("step", "effect"):
            self._attempt(self._open.get(run), update)
        elif update.kind != "started" and (span := self._open.get(run)):
            details = {"surefoot.call.name": update.name, "surefoot.call": update.call, "message": update.message}
            span.add_event(update.kind, _present(details), _nanoseconds(update.time))

    def _begin(self, run: tuple[str, str], update: Update) -> None:
        oldest = list(self._open)[:1] if len(self._open) >= _MOST_OPEN else []
        for lost in (run, *oldest):
            if span := self._open.pop(lost, None):
                span.set_status(trace.StatusCode.ERROR, "The run passed to another owner.")
                span.end(_nanoseconds(update.time))
        self._open[run] = self._run_span(update)

    def _run_span(self, update: Update) -> trace.Span:
        return self._tracer.start_span(
            f"run {update.workflow}", Context(), attributes=_about_run(update), start_time=_nanoseconds(update.time)
        )

    def _attempt(self, parent: trace.Span | None, update: Update) -> None:
        name = f"step {update.name}"
        details = {
            "surefoot.call": update.call,
            "surefoot.call.kind": update.call_kind,
            "surefoot.call.name": update.name,
            "surefoot.attempt": update.attempt,
            "surefoot.outcome": update.kind,
        }
        if update.call_kind == "effect":
            name = f"execute_tool {update.name}"
            details["gen_ai.operation.name"] = "execute_tool"
            details["gen_ai.tool.name"] = update.name
            details["gen_ai.tool.call.id"] = f"{update.run_id}#{update.call}"
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(parent or trace.INVALID_SPAN, Context()),
            attributes=_about_run(update) | _present(details),
            start_time=_nanoseconds(min(update.began or update.time, update.time)),
        )
        if update.kind != "result":
            span.set_status(trace.StatusCode.ERROR, update.message)
        span.end(_nanoseconds(update.time))


def _finish(span: trace.Span, update: Update) -> None:
    span.set_attribute("surefoot.status", update.status.value)
    if update.status in _TROUBLE:
        span.set_status(trace.StatusCode.ERROR, update.message if update.kind == "end" else update.status.value)
    span.end(_nanoseconds(update.time))


def _about_run(update: Update) -> dict[str, Any]:
    return {"surefoot.run.id": update.run_id, "surefoot.tenant": update.tenant, "surefoot.workflow": update.workflow}


def _present(details: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in details.items() if value not in (None, "")}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
