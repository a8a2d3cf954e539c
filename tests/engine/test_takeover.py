"""When a run passes to another process, is blocked for killing its own, or is left alone."""

import json

import pytest

import surefoot
from tests.support.other_releases import add_unknown_event, head_of

LIVES = """
    app = surefoot.App()

    def lives(live, most):
        "Restart a process, as a process manager would, until it ends by itself. Returns the number of deaths."
        for deaths in range(most):
            if not (pid := os.fork()):
                try:
                    live()
                finally:
                    os._exit(0)
            if not os.waitpid(pid, 0)[1]:
                return deaths
        return most
"""


def printed(programs, source):
    done = programs.run(programs.write(LIVES + source))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_parent_survives_kills_while_its_child_advances(programs):
    source = """
    made = []
    work = app.step(name="work")(lambda n: die() if made else made.append(n) or n)
    child = app.workflow(name="child")(lambda: sum(map(work, range(8))))
    middle = app.workflow(name="middle")(lambda: child.run("child"))
    parent = app.workflow(name="parent")(lambda: middle.run("middle"))
    print(json.dumps([lives(lambda: parent.run("parent"), 10), app.get("parent").describe()["result"]]))
    """
    assert printed(programs, source) == [7, 28]


def test_a_parent_survives_kills_while_its_child_waits(programs):
    source = """
    @app.workflow
    def child():
        entered.set()
        return surefoot.wait("go")

    parent = app.workflow(name="parent")(lambda: child.run("child"))
    entered = threading.Event()

    def die_once_it_waits():
        entered.wait(0.5)  # a child that already waits need not be entered again
        while not any(run.pending() for run in app.runs(prefix="child")):
            time.sleep(0.01)
        die()

    def live():
        threading.Thread(target=die_once_it_waits, daemon=True).start()
        parent.run("parent")

    deaths = lives(live, 7)
    app.get("child").signal("go", "went")
    print(json.dumps([deaths, parent.run("parent")]))
    """
    assert printed(programs, source) == [7, "went"]


def test_a_parent_is_blocked_with_a_child_that_keeps_killing_their_process(programs):
    source = """
    crash = app.step(name="crash")(lambda: die())
    child = app.workflow(name="child")(lambda: crash())
    parent = app.workflow(name="parent")(lambda: child.run("child"))
    print(json.dumps([lives(lambda: parent.run("parent"), 12), app.get("parent").status()]))
    """
    deaths, status = printed(programs, source)
    assert status == "blocked" and 5 <= deaths < 12


def test_only_the_run_that_kills_its_worker_is_blocked(programs):
    source = """
    is_doomed = threading.Event()

    @app.step
    def slow():
        if is_doomed.wait(0.3):
            time.sleep(600)

    @app.step
    def crash():
        is_doomed.set()
        time.sleep(0.05)
        die()

    with app.using(tenant="noisy"):
        guilty = app.workflow(name="guilty")(lambda: crash()).start("guilty")
    innocent = app.workflow(name="innocent")(lambda: slow())
    handles = [innocent.start(str(n)) for n in range(3)] + [guilty]

    def live():
        with app.worker():
            while any(each.status() in ("queued", "running") for each in handles):
                time.sleep(0.05)

    lives(live, 15)
    print(json.dumps([each.status() for each in handles]))
    """
    assert printed(programs, source) == ["succeeded"] * 3 + ["blocked"]


@pytest.mark.parametrize("owner_returns", [True, False], ids=["healthy owner", "owner that stays away"])
def test_after_an_outage_an_owner_gets_a_leases_time_to_come_back(meter, store, owner_returns):
    began = []

    def deploy(name):
        app = surefoot.App(store, lease=4)
        work = app.step(name="work")(lambda: [began.append(name), meter.sleep(25 if name == "owner" else 0)])
        return app, app.workflow(name="flow")(lambda: work() and name)

    (owner, flow), (rival, _) = deploy("owner"), deploy("rival")
    flow.start("id")
    with owner.worker(drain=0):
        meter.advance(1)
        with rival.worker(drain=0):
            meter.advance(1)
            owners_store, rivals_store = meter.stores
            owners_store.is_down = rivals_store.is_down = True
            meter.advance(9)
            rivals_store.is_down = False
            meter.advance(2)
            owners_store.is_down = not owner_returns
            meter.advance(8)
            owners_store.is_down = False
            meter.advance(7)
    expected = ["owner"] if owner_returns else ["owner", "rival"]
    assert (began, rival.get("id").result(timeout=0)) == (expected, expected[-1])


def test_a_run_with_an_event_of_a_newer_release_is_left_for_that_release(clock, app, store, caplog):
    entered = []
    flow = app.workflow(name="flow")(lambda: entered.append(surefoot.current().run_id))
    flow.start("newer")
    add_unknown_event(store, "newer")
    before, other = head_of(store, "newer"), flow.start("other")
    with app.worker(concurrency=1):
        clock.advance(5)
    with pytest.raises(surefoot.Error, match="newer release") as refusal:
        flow.run("newer")
    after = head_of(store, "newer")
    assert (other.status(), entered, app.runs(status="blocked")) == ("succeeded", ["other"], [])
    assert (after.link, after.summary.status, after.summary.owner) == (before.link, "queued", None)
    assert after.summary.due is not None and after.summary.due <= clock.now() + 60
    assert sum("newer release" in message for message in caplog.messages) == 1
    assert "damage" not in str(refusal.value)
