"""Crash-tests one agent on several frameworks, and prints the table. `--write` puts it into docs/crashtest.md."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

from surefoot.testing import crashtest

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "crashtest.md"
PARKED = 3  # as in shop.py
FRAMEWORKS = {
    "surefoot": "Surefoot",
    "temporal": f"Temporal {metadata.version('temporalio')}",
    "dbos": f"DBOS {metadata.version('dbos')}",
    "langgraph": f"LangGraph {metadata.version('langgraph')}",
    "openai_agents": f"OpenAI Agents {metadata.version('openai-agents')}",
    "openai_agents_dbos": "The same on DBOS",
}
FAULTS = ["kill", "lost-reply", "slow-reply", "error-after-apply", "twice", "two-copies"]
PROVIDERS = {"dedupe": ("honoured", FAULTS), "plain": ("none", FAULTS), "expiring": ("expired", ["kill"])}
NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


@contextlib.contextmanager
def temporal_server():
    """Yields the address of a development server on loopback."""
    from temporalio.testing import WorkflowEnvironment

    program = shutil.which("temporal") or shutil.which("temporal", path=HERE.parents[1] / ".tools/temporal/bin")
    if not program:
        sys.exit("The comparison needs Temporal's command, `temporal`. Run `bash .ci/tools` to install it.")
    os.environ["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"  # or the server reports to its makers
    with asyncio.Runner() as runner:
        server = runner.run(WorkflowEnvironment.start_local(ip="127.0.0.1", dev_server_existing_path=program))
        try:
            yield server.client.service_client.config.target_host
        finally:
            runner.run(server.shutdown())


def sweep(framework, provider, env=(), **options):
    """Only requests are crash points, since Temporal's worker has no file to sync."""
    command = [sys.executable, HERE / f"on_{framework}.py", *["--keys"] * (provider != "plain")]
    with temporal_server() if framework == "temporal" else contextlib.nullcontext("") as address:
        env = {**dict(env), **NO_TELEMETRY, "TEMPORAL_ADDRESS": address}
        return crashtest(
            command, provider=provider, points=["provider"], parked_exit=PARKED, check=False, env=env, **options
        )


def verdicts(framework, provider, faults):
    """For each fault, its trials' verdicts. A client must outwait the second copy's start, but not a slow reply."""
    found = {fault: Counter() for fault in faults}
    for seconds, some in ((3, [each for each in faults if each != "two-copies"]), (150, set(faults) & {"two-copies"})):
        if some:
            report = sweep(framework, provider, {"SHOP_TIMEOUT": str(seconds)}, faults=list(some), timeout=180)
            print(f"{framework}, {provider}: {report}", file=sys.stderr)
            for trial in report.trials:
                found[next((each for each in faults if trial.point.startswith(each)), "kill")][trial.verdict] += 1
    return found


def cell(counts):
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "not tried"


def table(verdicts=verdicts):
    rows = [["keys", "fault", *FRAMEWORKS.values()]]
    for provider, (keys, faults) in PROVIDERS.items():
        columns = [verdicts(framework, provider, faults) for framework in FRAMEWORKS]
        alike = {}  # faults with the same verdicts share a row
        for fault in faults:
            alike.setdefault(tuple(cell(column[fault]) for column in columns), []).append(f"`{fault}`")
        rows += [[keys, ", ".join(names), *cells] for cells, names in alike.items()]
    head, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *lines])


def with_table(page, rows):
    before, after = re.split(r"^\| keys \| fault .*\n(?:\|.*\n)*", page, flags=re.M)  # there must be one
    return f"{before}{rows}\n{after}"


if __name__ == "__main__":
    print(rows := table())
    if "--write" in sys.argv:
        PAGE.write_text(with_table(PAGE.read_text("utf-8"), rows), "utf-8")
