"""The Temporal and DBOS examples, killed after the provider's commit and before its reply."""

import asyncio
import signal
from pathlib import Path

import pytest
from temporalio.client import Client

from tests.support.programs import eventually
from tests.support.temporal import temporal_server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture(scope="module")
def temporal():
    with temporal_server() as address:
        yield address


@pytest.fixture
def programs(programs):
    for name in ("plain.py", "guarded.py"):
        programs.import_ahead(EXAMPLES / "dbos" / name, "dbos")
        programs.import_ahead(EXAMPLES / "temporal" / name, "temporalio.client", "temporalio.worker")
    return programs


def crash(programs, provider, *arguments, **environment):
    def kill(moment, call):
        if moment == "after apply":
            provider.intercept = None
            process.kill()
            process.wait()

    provider.intercept = kill
    process = programs.start(*arguments, **environment)
    done = programs.finish(process)
    assert (done.returncode, len(provider.effects)) == (-signal.SIGKILL, 1), done.stderr


def test_temporal_alone_refunds_twice(programs, provider, temporal):
    command = (EXAMPLES / "temporal" / "plain.py", "order-1")
    crash(programs, provider, *command, TEMPORAL_ADDRESS=temporal)
    assert programs.run(*command, TEMPORAL_ADDRESS=temporal).stdout == "effect-2\n"
    assert len(provider.effects) == 2


def test_temporal_with_surefoot_shows_the_unknown_outcome_and_refunds_once(programs, provider, temporal, app):
    async def unknown_outcomes():
        client = await Client.connect(temporal)
        activities = (await client.get_workflow_handle("order-2").describe()).raw_description.pending_activities
        failures = [activity.last_failure for activity in activities]
        return [each.message for each in failures if each.application_failure_info.type == "OutcomeUnknown"]

    command = (EXAMPLES / "temporal" / "guarded.py", "order-2")
    crash(programs, provider, *command, TEMPORAL_ADDRESS=temporal)
    second = programs.start(*command, TEMPORAL_ADDRESS=temporal)
    [message] = eventually(lambda: asyncio.run(unknown_outcomes()))
    assert "surefoot resolve refund:order-2 --applied" in message
    app.get("refund:order-2").resolve("applied", result="effect-1")
    assert programs.finish(second).stdout == "effect-1\n"
    assert len(provider.calls) == 1


def test_dbos_alone_refunds_twice(programs, provider):
    command = (EXAMPLES / "dbos" / "plain.py", "order-1")
    crash(programs, provider, *command)
    assert programs.run(*command).stdout == "effect-2\n"
    assert len(provider.effects) == 2


def test_dbos_with_surefoot_fails_on_the_unknown_outcome_and_refunds_once(programs, provider, app):
    command = (EXAMPLES / "dbos" / "guarded.py", "order-2")
    crash(programs, provider, *command)
    recovered = programs.run(*command)
    assert recovered.returncode == 1
    assert "OutcomeUnknown: Do not retry" in recovered.stderr.splitlines()[-1]
    app.get("refund:order-2").resolve("applied", result="effect-1")
    assert programs.run(*command, "--rewind").stdout == "effect-1\n"
    assert len(provider.calls) == 1
