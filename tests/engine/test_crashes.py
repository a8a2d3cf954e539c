"""Real processes, killed with SIGKILL or frozen with SIGSTOP. Effects are counted by the provider, outside them."""

import json
import signal
import time

import pytest

from surefoot import Conflict
from tests.support.programs import eventually, freeze_outside_a_commit

REFUNDER = """
    app = surefoot.App(lease=600)

    @app.effect(dedupe_window=float(os.environ.get("WINDOW", 0)) or None)
    def refund(cents: int) -> str:
        return post("/refunds", cents, surefoot.current().key)["id"]

    if os.environ.get("LOOKUP"):
        @refund.lookup
        def find(cents):
            url = f"{os.environ['SUREFOOT_PROVIDER_URL']}/refunds?key={surefoot.current().key}"
            return json.load(urllib.request.urlopen(url))["id"]

    @app.workflow
    def support(cents: int):
        return refund(cents)

    call = refund.once if os.environ["STYLE"] == "once" else support.run
    try:
        for id in sys.argv[2:]:
            print(call(id, int(sys.argv[1])))
    except surefoot.Error as error:
        print(type(error).__name__)
"""


def killed_after_the_provider_commits(programs, provider, *arguments, **environment):
    started = []
    provider.intercept = lambda moment, call: (
        moment == "after apply" and (eventually(lambda: started)[0].kill() or True)
    )
    started.append(programs.start(*arguments, **environment))
    assert started[0].wait() == -signal.SIGKILL
    provider.intercept = None


def counts(provider):
    return len(provider.effects), len(provider.calls)


@pytest.fixture(params=["once", "workflow"])
def refunder(request, programs, provider):
    """Crashes a refund of 1200 under the id "r", and gives a function that calls it again."""

    def crash(**environment):
        environment["STYLE"] = request.param
        killed_after_the_provider_commits(programs, provider, programs.write(REFUNDER), 1200, "r", **environment)
        return lambda cents=1200, id="r": programs.run("agent.py", cents, id, **environment).stdout.strip()

    return crash


def test_control_receipts_in_memory_duplicate_after_a_restart(programs, provider):
    agent = programs.write("""
        receipts = {}
        for _ in range(int(sys.argv[1])):
            receipts["r"] = receipts.get("r") or post("/refunds")
    """)
    programs.run(agent, 2)
    assert counts(provider) == (1, 1)
    programs.run(agent, 1)
    assert counts(provider) == (2, 2)


def test_control_durable_receipts_without_an_intent_duplicate_after_a_kill(programs, provider):
    agent = programs.write("""
        if not os.path.exists("receipt"):
            receipt = post("/refunds")
            open("receipt", "w").write(receipt["id"])
    """)
    killed_after_the_provider_commits(programs, provider, agent)
    programs.run(agent)
    assert counts(provider) == (2, 2)


def test_a_provider_with_keys_gives_the_first_receipt_back(refunder, provider):
    provider.mode = "dedupe"
    again = refunder(WINDOW="3600")
    assert again() == "effect-1"  # and within the test's patience, though the lease is ten minutes
    assert counts(provider) == (1, 2)
    assert again(cents=999) == "Conflict"
    assert counts(provider) == (1, 2)


def test_a_new_id_is_a_new_operation_and_the_first_stays_unknown(refunder, provider, app):
    provider.mode = "dedupe"
    assert refunder(WINDOW="3600")(id="other") == "effect-2"
    assert counts(provider) == (2, 2)
    assert [run.id for run in app.runs(status="unknown")] == ["r"]
    assert app.get("r").describe()["owner_gone"]


def test_after_the_window_nothing_is_sent_again(refunder, provider):
    provider.mode = "dedupe"
    assert refunder(WINDOW="0.001")() == "OutcomeUnknown"
    assert counts(provider) == (1, 1)


def test_a_provider_without_keys_parks_until_a_person_resolves(refunder, provider, app):
    again = refunder()
    assert again() == "OutcomeUnknown"
    app.get("r").resolve("applied", result="effect-1")
    assert again() == "effect-1"
    assert counts(provider) == (1, 1)


def test_a_lookup_adopts_the_providers_receipt(refunder, provider):
    assert refunder(LOOKUP="1")() == "effect-1"
    assert counts(provider) == (1, 1)


def test_calling_twice_and_after_a_restart_sends_once(programs, provider):
    assert programs.run(programs.write(REFUNDER), 1200, "r", "r", STYLE="once").stdout.split() == ["effect-1"] * 2
    assert programs.run("agent.py", 1200, "r", STYLE="once").stdout.split() == ["effect-1"]
    assert counts(provider) == (1, 1)


@pytest.mark.parametrize(("window", "outcome", "calls"), [("3600", "effect-1", 2), ("0", "OutcomeUnknown", 1)])
def test_a_dropped_reply(programs, provider, window, outcome, calls):
    provider.mode = "dedupe"
    provider.intercept = lambda moment, call: moment == "after apply" and len(provider.calls) == 1
    assert programs.run(programs.write(REFUNDER), 5, "r", STYLE="once", WINDOW=window).stdout.strip() == outcome
    assert counts(provider) == (1, calls) and len({call.key for call in provider.calls}) == 1


@pytest.mark.parametrize("lookup", [True, False])
def test_an_old_approval_does_not_authorise_a_second_send(programs, provider, app, lookup):
    agent = programs.write(
        REFUNDER.replace("return refund(cents)", 'return surefoot.wait("ok", bool) and refund(cents)')
    )
    environment = {"STYLE": "workflow", "LOOKUP": "1" * lookup}
    waiting = programs.start(agent, 1200, "r", **environment)
    eventually(lambda: app.runs(status="waiting"))
    waiting.kill()
    app.get("r").signal("ok", True)
    killed_after_the_provider_commits(programs, provider, agent, 1200, "r", **environment)
    assert programs.run(agent, 1200, "r", **environment).stdout.strip() == ("effect-1" if lookup else "OutcomeUnknown")
    assert counts(provider) == (1, 1)


def test_many_processes_with_one_id_share_one_execution(programs, provider):
    agent = programs.write(REFUNDER)
    racers = [programs.start(agent, 1200, "order-7", STYLE="workflow") for _ in range(8)]
    assert [programs.finish(racer).stdout.strip() for racer in racers] == ["effect-1"] * 8
    assert programs.run(agent, 1, "order-7", STYLE="workflow").stdout.strip() == "Conflict"
    assert counts(provider) == (1, 1)


def test_a_run_that_keeps_killing_its_process_is_blocked(programs, app):
    agent = programs.write("""
        app = surefoot.App()
        poison = app.step(name="poison")(die)
        app.workflow(name="flow")(lambda: poison()).run("id")
    """)
    assert [programs.run(agent).returncode for _ in range(6)] == [-signal.SIGKILL] * 5 + [1]
    assert "died 5 times" in app.get("id").describe()["reason"]


def test_a_started_run_survives_a_kill_the_moment_start_returns(programs, app):
    programs.run(programs.write('surefoot.App().workflow(name="flow")(lambda n: n).start("id", 21); die()'))
    app.workflow(name="flow")(lambda n: n * 2)
    with app.worker():
        assert app.get("id").result(timeout=30) == 42


@pytest.mark.parametrize("style", ["def", "async def"])
def test_ctrl_c_leaves_the_run_resumable(programs, provider, app, style):
    is_async = style == "async def"
    agent = programs.write(f"""
        app = surefoot.App(lease=600)
        send = app.effect(name="send")(lambda: post("/first")["id"])

        @app.step
        {style} slow():
            print("in the step", flush=True)
            {"await asyncio" if is_async else "time"}.sleep(float(sys.argv[1]))

        @app.workflow
        {style} flow():
            return [send(), {"await " * is_async}slow()][0]

        print({"asyncio.run" * is_async}(flow.run("id")))
    """)
    process = programs.start(agent, 600)
    assert process.stdout.readline() == "in the step\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in programs.finish(process).stderr
    assert app.get("id").status() == "queued"
    assert programs.run(agent, 0).stdout.split()[-1] == "effect-1"
    assert counts(provider) == (1, 1)


TWO_STEPS = """
    app = surefoot.App(lease=1)

    @app.step
    def think():
        print("thinking", flush=True)
        sys.stdin.readline()

    email = app.effect(name="email")(lambda: post("/emails")["id"])

    @app.workflow
    def flow():
        think()
        if os.environ.get("PAUSE"):
            print("between", flush=True)
            sys.stdin.readline()
        app.step(name="next")(lambda: print("next", flush=True))()
        return email()

    try:
        print(flow.run("id"))
    except surefoot.Conflict as error:
        print(error)
"""


@pytest.mark.parametrize("where", ["in a step", "between steps"])
def test_a_frozen_owner_is_replaced_and_starts_nothing_when_it_wakes(programs, provider, app, where):
    agent = programs.write(TWO_STEPS)
    first = programs.start(agent, PAUSE="1" * (where == "between steps"))
    assert first.stdout.readline() == "thinking\n"
    if where == "between steps":
        print(file=first.stdin, flush=True)
        assert first.stdout.readline() == "between\n"
    freeze_outside_a_commit(first, app)
    assert programs.run(agent).stdout.split()[-1] == "effect-1"
    revision = app.get("id").describe()["revision"]
    first.send_signal(signal.SIGCONT)
    assert programs.finish(first).stdout.startswith("This process lost ownership of run 'id'")
    assert counts(provider) == (1, 1) and app.get("id").describe()["revision"] == revision


def test_an_owner_whose_lease_lapsed_goes_on_if_nobody_replaced_it(programs, app):
    first = programs.start(programs.write(TWO_STEPS))
    assert first.stdout.readline() == "thinking\n"
    freeze_outside_a_commit(first, app)
    eventually(lambda: app.get("id").describe()["owner_gone"])
    first.send_signal(signal.SIGCONT)
    assert programs.finish(first).stdout.split() == ["next", "effect-1"]


def test_a_frozen_owners_stall_is_visible(programs, app):
    agent = programs.write("""
        app = surefoot.App(lease=600)
        stuck = app.step(name="stuck", deadline=2)(sys.stdin.readline)
        app.workflow(name="flow")(lambda: stuck()).run("id")
    """)
    process = programs.start(agent)
    eventually(lambda: app.runs() and app.get("id").describe()["calls"])
    freeze_outside_a_commit(process, app)
    eventually(lambda: app.get("id").status() == "stalled")
    assert [run.id for run in app.runs(status="stalled")] == ["id"]


@pytest.mark.parametrize("style", ["def", "async def"])
def test_the_lease_is_renewed_while_a_step_blocks(programs, app, style):
    agent = programs.write(f"""
        app = surefoot.App(lease=5)  # it is renewed with 3.3 s to spare

        @app.step
        {style} blocks():
            print("entered", flush=True)
            sys.stdin.readline()

        @app.workflow
        {style} flow():
            {"await " * (style != "def")}blocks()

        {"asyncio.run" * (style != "def")}(flow.run("id"))
    """)
    first = programs.start(agent)
    assert first.stdout.readline() == "entered\n"
    second = programs.start(agent)
    beats = (update for update in app.get("id").watch(updates="all") if update.kind == "heartbeat")
    assert len([next(beats) for _ in range(4)]) == 4  # well past one lease
    programs.finish(first)
    assert programs.finish(second).stdout == "" and app.get("id").describe()["fence"] == 1


def test_a_sleep_wakes_at_its_original_time_after_a_restart(programs, app):
    source = """
        app = surefoot.App()
        first = app.step(name="first")(lambda: 1)
        app.workflow(name="flow")(lambda: [first(), surefoot.sleep(3600)]).run("id")
    """
    sleeper = programs.start(programs.write(source), TZ="America/Phoenix")
    eventually(lambda: app.runs(status="waiting"))
    until = app.get("id").describe()["calls"][1]["until"]
    sleeper.kill()
    sleeper = programs.start(programs.write(source.replace("[first()", '[print("log"), first()')), TZ="Asia/Tokyo")
    eventually(lambda: app.get("id").describe()["fence"] == 2)
    assert app.get("id").describe()["calls"][1]["until"] == until == pytest.approx(time.time() + 3600, abs=120)
    sleeper.kill()
    swapped = programs.run(programs.write(source.replace('name="first"', 'name="other"')))
    assert "recorded step first({}), found step other({})" in swapped.stderr
    assert app.get("id").status() == "blocked"


def test_a_forked_child_inherits_no_run(programs, provider, app):
    agent = programs.write("""
        app = surefoot.App()
        send = app.effect(name="send")(lambda who: post("/" + who)["id"])

        @app.step
        def forks():
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            try:
                surefoot.current()
            except surefoot.NoRun:
                send.once("from the child", "child")
                sys.exit(7)

        print(json.dumps(app.workflow(name="flow")(lambda: [forks(), send("parent")]).run("id")), flush=True)
        die()
    """)
    assert json.loads(programs.run(agent).stdout) == [7, "effect-2"]
    assert {run.id: run.status() for run in app.runs()} == {"id": "succeeded", "from the child": "succeeded"}
    with pytest.raises(Conflict):
        app.get("id").cancel()


def test_ctrl_c_lets_an_async_effect_in_flight_finish(programs, app):
    agent = programs.write("""
        app = surefoot.App()

        @app.effect
        async def send():
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(0.2)
            return "receipt"

        asyncio.run(send.once("id"))
    """)
    assert "KeyboardInterrupt" in programs.run(agent).stderr
    assert app.get("id").result(timeout=0) == "receipt"
