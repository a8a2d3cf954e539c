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


def test_defining_functions_loads_no_engine(programs, tmp_path):
    defining = PLAIN_PROGRAM.replace('.run("id") == 3', "")
    loaded = set(programs.run("-c", defining, str(tmp_path / "plain.db")).stdout.split())
    assert "surefoot.api.app" in loaded
    assert not loaded & {"apsw", "surefoot.core.machine", "surefoot.engine.engine", "surefoot.store.contract"}


LATE_PROGRAM = """
import asyncio, atexit, sys, threading
import surefoot
app = surefoot.App(sys.argv[1])

@app.workflow
async def flow(text):
    return text

def run(text):
    print(asyncio.run(flow.run(text, text)))
"""


def test_the_first_run_may_come_after_the_main_thread_has_ended(programs, tmp_path):
    late = "threading.Thread(target=lambda: (threading.main_thread().join(), run('late'))).start()"
    done = programs.run("-c", LATE_PROGRAM + late, str(tmp_path / "late.db"))
    assert (done.stdout, done.stderr) == ("late\n", "")


def test_an_exit_handler_from_before_the_first_run_still_has_the_store(programs, tmp_path):
    late = "atexit.register(lambda: print(app.get('first').result())); run('first')"
    done = programs.run("-c", LATE_PROGRAM + late, str(tmp_path / "late.db"))
    assert (done.stdout, done.stderr) == ("first\nfirst\n", "")
    assert [each.name for each in tmp_path.glob("late.db*")] == ["late.db"]
