import os

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import surefoot
from surefoot.integrations.otel import gauges


def collector(app):
    reader = InMemoryMetricReader()
    gauges(app, meter_provider=MeterProvider([reader], shutdown_on_exit=False))

    def collect():
        found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        points = [(metric.name, point) for metric in found for point in metric.data.data_points]
        return {(name, point.attributes["surefoot.status"]): round(point.value) for name, point in points}

    return collect


def test_gauges_read_every_tenant_and_a_recheck_does_not_make_an_effect_younger(clock, app):
    @app.effect(name="pay")
    def pay():
        raise ConnectionError

    @app.workflow(name="settle")
    def settle(pause):
        surefoot.sleep(pause)
        pay()

    collect = collector(app)
    with app.using(tenant="acme"):
        settle.start("created first, unknown last", 50)
    with app.worker():
        clock.advance(0.2)
        clock.shift(20)
        with pytest.raises(surefoot.OutcomeUnknown):
            pay.once("payment")
        clock.shift(80)
        app.get("payment").recheck()
        clock.advance(0.2)
    settle.start("nobody takes it", 0)
    clock.shift(30)
    assert {key: value for key, value in collect().items() if value} == {
        ("surefoot.runs", "unknown"): 2,
        ("surefoot.runs", "queued"): 1,
        ("surefoot.oldest", "unknown"): 110,
        ("surefoot.oldest", "queued"): 30,
    }


def test_a_store_that_does_not_exist_reads_as_zeros_and_is_not_created(sqlite_store):
    seen = collector(surefoot.App(sqlite_store))()
    assert (len(seen), set(seen.values()), os.path.exists(sqlite_store)) == (len(surefoot.Status) + 2, {0}, False)
    with pytest.raises(surefoot.Invalid, match="gauges takes the app"):
        gauges(sqlite_store)
