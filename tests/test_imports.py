"""What a plain program does not use, it does not load: neither at the import nor in its first run."""

PLAIN_PROGRAM = """
import sys
import asyncio, msgspec
before = set(sys.modules)
import surefoot
app = surefoot.App(sys.argv[1])
step, effect = app.step(name="step")(lambda: 1), app.effect(name="effect")(lambda: 2)
assert app.workflow(name="flow")(lambda: step() + effect()).run("id") == 3
print(*set(sys.modules) - before)
"""
UNUSED = {"pathlib", "ipaddress", "psycopg", "pydantic"} | {
    f"surefoot.{name}" for name in ("api.handle", "api.streams", "api.worker", "engine.limiter", "admin")
}


def test_a_plain_run_loads_only_what_it_uses(programs, tmp_path):
    loaded = set(programs.run("-c", PLAIN_PROGRAM, str(tmp_path / "plain.db")).stdout.split())
    assert "surefoot.store.sqlite" in loaded
    assert not loaded & UNUSED
