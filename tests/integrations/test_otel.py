import contextlib
import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import surefoot
from surefoot.integrations.otel import OpenTelemetry
from tests.support import chats
from tests.support.programs import eventually


class Collected:
    def __init__(self):
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        tracing = TracerProvider()
        tracing.add_span_processor(SimpleSpanProcessor(self._spans))
        self.tracer = tracing.get_tracer("program")
        self.observer = OpenTelemetry(tracer_provider=tracing, meter_provider=MeterProvider([self._metrics]))

    def spans(self, roots=False):
        return [span for span in self._spans.get_finished_spans() if span.name.startswith("start ") == roots]

    def names(self):
        return [span.name for span in self.spans()]

    def counts(self):
        data = self._metrics.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {metric.name: sum(point.value for point in metric.data.data_points) for metric in found}


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def seen():
    return Collected()


@pytest.fixture
def app(store, seen, caplog):
    with contextlib.closing(surefoot.App(store, observers=[seen.observer])) as app:
        yield app
    assert not [record for record in caplog.get_records("call") if "opentelemetry" in record.name or record.exc_info]


def test_a_run_is_a_trace_with_a_span_for_each_attempt(app, seen):
    @app.step(name="draft", retries=1, backoff=0)
    def draft(secret: str) -> str:
        if surefoot.current().attempt == 1:
            raise ConnectionError("busy")
        return secret

    send = app.effect(name="send")(lambda text: text)
    support = app.workflow(name="support")(lambda secret: send(draft(secret)))
    assert support.run("ticket", "hush") == support.run("ticket", "hush") == "hush"

    assert seen.names() == ["step draft", "step draft", "execute_tool send", "run support"]
    first, second, effect, run = seen.spans()
    [root] = seen.spans(roots=True)
    assert (root.parent, run.parent.span_id, run.attributes["surefoot.status"]) == (
        None,
        root.context.span_id,
        "succeeded",
    )
    assert first.attributes["error.type"] == "ConnectionError"
    assert "error.type" not in second.attributes and "gen_ai.tool.call.id" not in effect.attributes
    assert [span.parent for span in (first, second, effect)] == [run.context] * 3
    assert run.start_time <= first.start_time <= first.end_time <= effect.start_time <= effect.end_time <= run.end_time
    assert [span.attributes["surefoot.attempt"] for span in (first, second)] == [1, 2]
    assert (first.status.description, second.status.status_code) == ("ConnectionError: busy", StatusCode.UNSET)
    assert (effect.attributes["gen_ai.tool.name"], effect.attributes["surefoot.run.id"]) == ("send", "ticket")
    assert not any("hush" in span.to_json() for span in seen.spans())
    assert seen.counts() == {}


def test_a_failed_run_is_an_error(app, seen):
    with pytest.raises(ZeroDivisionError):
        app.workflow(name="divide")(lambda: 1 / 0).run("run")
    [run] = seen.spans()
    assert run.status.status_code is StatusCode.ERROR and "ZeroDivisionError" in run.status.description
    assert run.attributes["error.type"] == "ZeroDivisionError"


def test_an_unknown_outcome_is_counted_once_however_often_it_is_asked_for(app, seen):
    @app.effect(name="pay")
    def pay() -> str:
        raise TimeoutError("no reply")

    for _ in range(3):
        with pytest.raises(surefoot.OutcomeUnknown):
            pay.once("invoice")
    assert seen.counts() == {"surefoot.unknown": 1}
    assert seen.names() == ["execute_tool pay", "run pay"]
    assert [span.status.status_code for span in seen.spans()] == [StatusCode.ERROR] * 2
    assert seen.spans()[1].attributes["surefoot.status"] == "unknown"
    assert [span.attributes["error.type"] for span in seen.spans()] == ["TimeoutError", "surefoot.OutcomeUnknown"]


def test_a_caller_its_run_and_the_runs_that_it_starts_are_one_trace_in_any_worker(app, seen, store):
    def define(app):
        pay = app.effect(name="pay")(lambda: "paid")
        child = app.workflow(name="child")(lambda: None)

        @app.workflow(name="parent")
        def parent() -> None:
            child.run("child")
            with seen.tracer.start_as_current_span("unrelated"):  # the worker has no current span, so this is a root
                child.start("later")
            surefoot.wait("go on")
            app_step()

        app_step = app.step(name="checkout")(lambda: pay.once("payment"))
        return parent

    with seen.tracer.start_as_current_span("request"):
        handle = define(app).start("parent")
    with contextlib.closing(surefoot.App(store, observers=[seen.observer])) as other:
        define(other)
        with other.worker():
            eventually(lambda: "run parent" in seen.names() and seen.names().count("run child") == 2)
            handle.signal("go on")
            eventually(lambda: seen.names().count("run parent") == 2)
    spans = {span.context.span_id: span for span in seen.spans() if span.name != "unrelated"}
    assert len({span.context.trace_id for span in spans.values()}) == 1
    assert {span.name: span.parent and spans[span.parent.span_id].name for span in spans.values()} == {
        "request": None,
        "run parent": "request",
        **dict.fromkeys(["run child", "step child.start", "step checkout", "run pay"], "run parent"),
        "execute_tool pay": "run pay",
    }


@pytest.mark.parametrize("kind", ["DurablePydanticChat", "LangGraphChat", "AdkChat", "OpenAIChat"])
def test_a_tool_calls_span_has_the_id_that_the_model_gave_it(app, seen, kind):
    chat = getattr(chats, kind)(app, [chats.Jobs().tool])
    chat.call_id = lambda: "call_7"
    chat.turn([chats.JOB])
    [tool] = [span for span in seen.spans() if span.name == "execute_tool create_job"]
    assert tool.attributes["gen_ai.tool.call.id"] == "call_7"


def test_a_stall_is_counted_while_it_lasts(app, seen):
    @app.step(name="search", deadline=0.05)
    def search() -> int:
        return eventually(seen.counts)["surefoot.stalled"]

    assert app.workflow(name="research")(lambda: search()).run("run") == 1
    assert "stalled" in [event.name for event in seen.spans()[-1].events]


def test_a_blocked_run_is_counted(app, seen):
    steps = [app.step(name="old")(lambda: 1), app.step(name="new")(lambda: 2)]

    @app.workflow(name="changes")
    def changes() -> None:
        steps.pop(0)()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        changes.run("run")
    with pytest.raises(surefoot.Blocked):
        changes.run("run")
    assert seen.counts() == {"surefoot.blocked": 1}
    assert seen.names() == ["step old", "run changes", "run changes"]


def test_a_run_that_a_worker_sets_down_and_takes_up_has_a_span_for_each_stretch(app, seen):
    look = app.step(name="look")(lambda: 1)
    handle = app.workflow(name="ask")(lambda: look() and surefoot.wait("approve", bool)).start("run")
    with app.worker():
        eventually(lambda: "run ask" in seen.names())
        handle.signal("approve", True)
        assert handle.result(timeout=60)
    assert seen.names() == ["step look", "run ask", "run ask"]
    assert [span.attributes["surefoot.status"] for span in seen.spans()[1:]] == ["waiting", "succeeded"]


def test_a_run_cancelled_before_it_began_has_one_span(app, seen):
    app.workflow(name="idle")(lambda: None).start("run").cancel()
    assert [span.attributes["surefoot.status"] for span in seen.spans()] == ["cancelled"]


def test_replay_after_a_kill_repeats_no_span(programs):
    program = programs.write("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        from surefoot.integrations.otel import OpenTelemetry

        app = surefoot.App(observers=[OpenTelemetry()])
        trace.set_tracer_provider(TracerProvider())
        lines = ConsoleSpanExporter(formatter=lambda span: span.to_json(None) + "\\n")
        trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(lines))

        @app.step
        def draft(): return "hello"

        @app.effect
        def send(text): return post("/send", text)

        @app.step
        def file(): return die() if sys.argv[1:] else "filed"

        @app.workflow
        def support(): return send(draft()) and file()

        support.run("ticket")
    """)
    outputs = [programs.run(program, *arguments).stdout for arguments in (["die"], [], [])]
    names = [[json.loads(line)["name"] for line in output.splitlines()] for output in outputs]
    assert names == [["start support", "step draft", "execute_tool send"], ["step file", "run support"], []]
    assert len({json.loads(line)["context"]["trace_id"] for line in "".join(outputs).splitlines()}) == 1
