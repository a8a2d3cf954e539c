"""OpenTelemetry spans and counters, as an observer: `App(observers=[OpenTelemetry()])`. And `gauges(app)`.

Observers hear only what this process has committed, so a replay, which commits nothing, adds no span. A run is
started with the context of its caller's span, which is stored with it, so that every process adds to the same trace.
"""

import functools
import re
import threading
from typing import Any

import surefoot
from surefoot import Status, Update
from surefoot.api.for_integrations import read_gauges
from surefoot.integrations import _where
from surefoot.integrations._extras import require
from surefoot.integrations._guard import model_call_id

require("opentelemetry-api")

from opentelemetry import metrics, trace  # noqa: E402
from opentelemetry.context import Context  # noqa: E402
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator  # noqa: E402

__all__ = ["OpenTelemetry", "gauges"]

_COUNTED = {
    "stalled": ("{attempt}", "Attempts that passed their deadline without progress"),
    "unknown": ("{run}", "Runs parked because an effect may or may not have happened"),
    "blocked": ("{run}", "Runs stopped because their history does not fit the code"),
}
_GAUGED = {
    "runs": ("{run}", "Runs in the store, by status"),
    "oldest": ("s", "The age of the oldest unknown effect, and of the oldest run that waits for a worker"),
}
_ENDS_ATTEMPT = ("result", "error", "gave_up")
_TROUBLE = {Status.UNKNOWN: "surefoot.OutcomeUnknown", Status.BLOCKED: "surefoot.Blocked"}
_CALL_ID = "gen_ai.tool.call.id"
_W3C = TraceContextTextMapPropagator()  # not the global one, which would store the caller's baggage too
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
        self._roots: dict[str, trace.Span] = {}  # by `traceparent`: those of runs that may be about to be accepted
        self._lock = threading.Lock()

    def _trace_for(self, workflow: str, run_id: str) -> dict[str, str]:
        """The app calls this in the caller's context, and stores the answer if the run turns out to be new."""
        carrier: dict[str, str] = {}
        caller = self._callers_span()
        span = caller or self._tracer.start_span(f"start {workflow}", Context(), attributes={"surefoot.run.id": run_id})
        _W3C.inject(carrier, trace.set_span_in_context(span, Context()))
        if carrier and caller is None:
            with self._lock:  # a span that is never ended is never exported
                self._roots[carrier["traceparent"]] = span
                if len(self._roots) > _MOST_OPEN:
                    del self._roots[next(iter(self._roots))]
        return carrier | _present({_CALL_ID: model_call_id(run_id)})

    def _callers_span(self) -> trace.Span | None:
        """The current span, unless the caller is a run and that span is from outside it: its own caller's, say."""
        span, here = trace.get_current_span(), _where.current()
        run = self._open.get((here.tenant, here.run_id)) if here else None
        context = span.get_span_context()
        if run is None:
            return span if context.is_valid else None
        is_later = (getattr(span, "start_time", None) or 0) > (getattr(run, "start_time", None) or 0)
        return span if is_later and context.trace_id == run.get_span_context().trace_id else run

    def __call__(self, update: Update) -> None:
        run = (update.tenant, update.run_id)
        if counter := self._counters.get(update.kind):
            counter.add(1, {"surefoot.workflow": update.workflow})
        if update.kind == "accepted":
            with self._lock:
                root = self._roots.pop((update.trace or {}).get("traceparent", ""), None)
            if root is not None:
                root.end()
        elif update.kind == "claimed":
            self._begin(run, update)
        elif update.kind == "end":  # a run can be cancelled by a process that does not hold it
            span = self._open.pop(run, None)
            _finish(span or self._run_span(update), update)
        elif update.kind in ("released", "continued"):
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
                _fail(span, "surefoot.owner_lost", "The run passed to another owner.")
                span.end(_nanoseconds(update.time))
        self._open[run] = self._run_span(update)

    def _run_span(self, update: Update) -> trace.Span:
        return self._tracer.start_span(
            f"run {update.workflow}",
            _stored_context(update),
            attributes=_about_run(update),
            start_time=_nanoseconds(update.time),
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
            details[_CALL_ID] = (update.trace or {}).get(_CALL_ID)
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(parent, Context()) if parent else _stored_context(update),
            attributes=_about_run(update) | _present(details),
            start_time=_nanoseconds(min(update.began or update.time, update.time)),
        )
        if update.kind != "result":
            _fail(span, _error_type(update) if update.kind == "error" else "surefoot.gave_up", update.message)
        span.end(_nanoseconds(update.time))


def gauges(app: surefoot.App, *, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Report the whole store's runs at each collection. Call it in one process, since all would say the same."""
    if not isinstance(app, surefoot.App):
        raise surefoot.Invalid(f"gauges takes the app whose store it reads, but was given {app!r}.")
    unreported: dict[str, dict[str, Any]] = {}

    def observe(part: str, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        if part not in unreported:  # one read serves both gauges of a collection
            unreported.update(read_gauges(app))
        return [metrics.Observation(value, {"surefoot.status": each}) for each, value in unreported.pop(part).items()]

    meter = metrics.get_meter("surefoot", meter_provider=meter_provider)
    for part, about in _GAUGED.items():
        meter.create_observable_gauge(f"surefoot.{part}", [functools.partial(observe, part)], *about)


def _finish(span: trace.Span, update: Update) -> None:
    span.set_attribute("surefoot.status", update.status.value)
    if update.status is Status.FAILED:
        _fail(span, _error_type(update), update.message)
    elif update.status in _TROUBLE:
        _fail(span, _TROUBLE[update.status], update.status.value)
    span.end(_nanoseconds(update.time))


def _fail(span: trace.Span, type: str, message: str) -> None:
    span.set_attribute("error.type", type)
    span.set_status(trace.StatusCode.ERROR, message)


def _error_type(update: Update) -> str:
    """A failure's message begins with its class. The conventions have "_OTHER" for a type that is not known."""
    named = re.match(r"[\w.<>]+(?=: |$)", update.message)
    return named[0] if named else "_OTHER"


def _stored_context(update: Update) -> Context:
    return _W3C.extract(update.trace or {}, Context())


def _about_run(update: Update) -> dict[str, Any]:
    return {"surefoot.run.id": update.run_id, "surefoot.tenant": update.tenant, "surefoot.workflow": update.workflow}


def _present(details: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in details.items() if value not in (None, "")}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
