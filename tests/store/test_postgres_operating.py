"""What docs/postgres.md and docs/operating.md promise about moving and restoring a store."""

import contextlib
import json
import subprocess

import pytest

import surefoot
from tests.support.postgres import postgres_program

AGENT = """
    app = surefoot.App()

    def send(path):
        receipt = post(path, "order-7", surefoot.current().key)["id"]
        return die() if sys.argv[2:] == [path] else receipt

    @app.effect(dedupe_window=3600)
    def charge() -> str: return send("/charge")

    @app.effect
    def email() -> str: return send("/email")

    @app.workflow
    def order() -> list[str]: return [charge(), email()]

    if sys.argv[2:] == ["start"]:
        order.start(sys.argv[1])
    else:
        print(order.run(sys.argv[1]))
"""


@pytest.fixture
def store(postgres_store):
    return postgres_store


def test_moving_from_sqlite_keeps_unfinished_runs_unknown_effects_and_their_keys(programs, provider, sqlite_store, app):
    provider.mode = "dedupe"
    agent = programs.write(AGENT)
    for arguments in (["done"], ["mid-charge", "/charge"], ["mid-email", "/email"], ["queued", "start"]):
        programs.run(agent, *arguments, SUREFOOT_STORE=sqlite_store)
    keys = [call.key for call in provider.effects]
    assert len(keys) == 5

    exporting = programs.start("-m", "surefoot", "export", "--store", sqlite_store)
    imported = subprocess.run(
        [*exporting.args[:3], "import", "-"], stdin=exporting.stdout, env=programs.environment, capture_output=True
    )
    assert (imported.returncode, exporting.wait()) == (0, 0), imported.stderr
    assert programs.surefoot("verify").returncode == 0
    listed = {run["id"]: run["status"] for run in json.loads(programs.surefoot("runs", "--json").stdout)}
    assert listed == {"done": "succeeded", "mid-charge": "unknown", "mid-email": "unknown", "queued": "queued"}

    assert programs.run(agent, "done").stdout == "['effect-1', 'effect-2']\n"
    assert programs.run(agent, "mid-charge").stdout == "['effect-3', 'effect-6']\n"
    assert provider.calls[5].key == keys[2]
    assert "OutcomeUnknown" in programs.run(agent, "mid-email").stderr
    assert [pending.key for pending in app.get("mid-email").pending()] == [keys[4]]
    app.get("mid-email").resolve("applied", result="effect-5")
    assert programs.run(agent, "mid-email").stdout == "['effect-4', 'effect-5']\n"
    assert programs.run(agent, "queued").stdout == "['effect-7', 'effect-8']\n"


def test_a_restored_dump_forgets_later_effects_but_sends_them_under_the_same_keys(cluster, store, tmp_path):
    schema, keys = store.partition("?schema=")[2], []

    def pay():
        with contextlib.closing(surefoot.App(store)) as app:
            effect = app.effect(name="pay")(lambda: keys.append(surefoot.current().key))
            effect.once("before the backup")
            if dump.exists():
                effect.once("after the backup")

    dump = tmp_path / "dump"
    pay()
    subprocess.run([postgres_program("pg_dump"), f"--schema={schema}", "-Fc", "-f", dump, cluster.url()], check=True)
    pay()
    cluster.sql(f"DROP SCHEMA {schema} CASCADE")
    subprocess.run([postgres_program("pg_restore"), "-d", cluster.url(), dump], check=True)
    pay()
    assert len(keys) == 3 and keys[0] != keys[1] == keys[2]
