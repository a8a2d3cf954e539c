import contextlib
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

import surefoot
from surefoot import Invalid, cli
from surefoot.core import schedules

HOUR = 3600


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def program(store, cron, ticks, waits=False, **options):
    app = surefoot.App(store, lease=1e9)  # the clock jumps, and no owner should be thought lost for that

    @app.schedule(cron, **options)
    @app.workflow(name="job")
    def job(at):
        if waits:
            surefoot.wait("go")
        ticks.append(at)

    return app


@contextlib.contextmanager
def working(*apps):
    with contextlib.ExitStack() as stack:
        for app in apps:
            stack.callback(app.close)
            stack.enter_context(app.worker())
        yield


def reach(clock, time):
    clock.shift(time - clock.now())
    clock.advance(0.7)


def record(app):
    events = app.stream("surefoot.schedule/job").events()
    return [(each.type.removeprefix("schedule."), each.data.get("tick", "")[11:16]) for each in events]


def test_three_workers_through_both_clock_changes_and_a_days_downtime(clock, store):
    def work(start, hours):
        clock.shift(utc(start) - clock.now())
        with working(*apps):
            for hour in range(hours + 1):
                reach(clock, utc(start) + hour * HOUR)

    ticks = []
    apps = [program(store, "30 2 * * *", ticks, zone="Europe/Berlin") for _ in range(3)]
    runs = apps[0].runs
    work("2027-03-27T01:35", 0)  # registered five minutes after that day's tick
    work("2027-03-27T23:35", 3)  # 02:30 does not exist
    work("2027-03-29T00:35", 0)
    work("2027-03-30T01:35", 0)  # a day's downtime, and more than an hour late
    work("2027-03-31T01:25", 0)  # 55 minutes late
    work("2027-10-30T23:35", 3)  # 02:30 comes twice
    work("2027-11-01T01:35", 0)
    assert [each.id for each in runs(status="succeeded")][::-1] == [
        f"job@2027-{time}:00Z" for time in ("03-28T01:00", "03-29T00:30", "03-31T00:30", "10-31T00:30", "11-01T01:30")
    ]
    missed = [each.data for each in apps[0].stream("surefoot.schedule/job").events() if each.type == "schedule.missed"]
    assert [(each["tick"][:10], each["last_tick"][:10], each.get("ticks", 1)) for each in missed] == [
        ("2027-03-30", "2027-03-30", 1),
        ("2027-04-01", "2027-10-30", 213),
    ]
    assert len(runs()) == len(ticks) == 5


def test_an_hourly_job_fires_in_both_doubled_hours_and_gets_the_time_in_its_zone(clock, sqlite_store):
    start = utc("2027-10-30T23:59")
    clock.shift(start - clock.now())
    with working(program(sqlite_store, "@hourly", ticks := [], zone="Europe/Berlin")):
        for later in (0, 70, HOUR + 70):
            reach(clock, start + later)
    assert [f"{each:%H:%M%z} {each.tzinfo}" for each in ticks] == [
        "02:00+0200 Europe/Berlin",
        "02:00+0100 Europe/Berlin",
    ]
    daily = schedules.checked("30 2 * * *", "Europe/Berlin", "skip", 0)
    assert next(daily.ticks(utc("2027-10-31T01:10"))) == utc("2027-11-01T01:30")  # from inside the second 02:00


OVERLAPS = {
    "skip": (["started", "skipped", "skipped"], [1]),
    "queue": (["started", "queued", "queued", "started", "started"], [1, 2, 3]),
    "allow": (["started"] * 3, [1, 2, 3]),
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_a_tick_while_the_last_run_is_unfinished(clock, sqlite_store, overlap):
    app = program(sqlite_store, "* * * * *", ticks := [], waits=True, overlap=overlap, catch_up=10)
    start = clock.now()
    with working(app):
        for minute in range(4):
            reach(clock, start + 60 * minute)
        clock.shift(30)  # a queued tick is not too late
        assert len(app.runs()) == (3 if overlap == "allow" else 1)
        while waiting := app.runs(status="waiting"):
            min(waiting, key=lambda each: each.id).signal("go")
            clock.advance(1.5)
    assert ([outcome for outcome, _ in record(app)[1:]], [each.minute for each in ticks]) == OVERLAPS[overlap]


def test_workers_that_disagree_follow_the_one_that_came_last(clock, sqlite_store):
    start, ticks = clock.now(), []
    with working(old := program(sqlite_store, "* * * * *", ticks)):
        for minute in (0, 1):
            reach(clock, start + 60 * minute)
        with working(program(sqlite_store, "*/3 * * * *", ticks)):
            for minute in (1.5, 2, 3):
                reach(clock, start + 60 * minute)
        for minute in (4, 6):
            reach(clock, start + 60 * minute)
    assert [each.minute for each in ticks] == [1, 3, 6]
    assert [outcome for outcome, _ in record(old)] == ["registered", "started", "registered", "started", "started"]


def test_its_record_is_shown_pruned_and_moved_and_no_tick_fires_again(clock, sqlite_store, tmp_path, capsys):
    def command(store, *words):
        with pytest.raises(SystemExit) as ended:
            cli.main([*words, "--store", store])
        assert not ended.value.code
        said = capsys.readouterr().out
        return " ".join(said.split()) if words[0] == "status" else said

    start, copy, file = clock.now(), str(tmp_path / "copy.db"), tmp_path / "export.jsonl"
    with working(program(sqlite_store, "* * * * *", [], waits=True, catch_up=9000)):
        for minute in (0, 1, 120):
            reach(clock, start + 60 * minute)
    assert re.search(
        r"job runs at '\* \* \* \* \*' \(UTC\).* 100 skipped.*is unfinished", command(sqlite_store, "status")
    )
    assert "Pruned 2 events" in command(sqlite_store, "prune", "--history", "surefoot.schedule/job")
    file.write_text(command(sqlite_store, "export"))
    command(copy, "import", str(file))
    command(copy, "verify")
    with working(app := program(copy, "* * * * *", [], waits=True, catch_up=9000)):
        app.runs()[0].signal("go")
        for minute in (120.5, 121):
            reach(clock, start + 60 * minute)
        assert [each.id[-9:] for each in app.runs()] == ["10:01:00Z", "08:01:00Z"]


@pytest.mark.parametrize(("cron", "days", "runs"), [("0 2 * * *", 60, 60), ("30 * * * *", 2, 48)])
def test_one_long_advance_of_the_virtual_clock_runs_every_tick(clock, sqlite_store, cron, days, runs):
    app, late = surefoot.App(sqlite_store), []

    @app.schedule(cron, catch_up=0)
    @app.workflow
    def job(at):
        surefoot.sleep(60)
        late.append(at)

    with working(app):
        clock.advance(days * 24 * HOUR)
    assert len(late) == runs


def test_a_record_that_is_ahead_of_the_clock_is_reported_and_can_start_afresh(clock, sqlite_store, caplog, capsys):
    def status():
        with pytest.raises(SystemExit):
            cli.main(["status", "--store", sqlite_store])
        return " ".join(capsys.readouterr().out.split())

    start, app = clock.now(), program(sqlite_store, "@hourly", ticks := [], catch_up=10)
    with working(app):
        for hours in (0, 1):
            reach(clock, start + hours * HOUR)
        reach(clock, start + HOUR - 30)
        assert "on record already" not in status() and not caplog.messages
        reach(clock, start + 3 * HOUR)
        reach(clock, start + 3 * HOUR + 1)
        for minutes in (70, 72, 74):
            reach(clock, start + minutes * 60)
        remedy = "app.stream('surefoot.schedule/job').delete()"
        assert remedy in status()
        assert [remedy in each for each in caplog.messages] == [True]
        app.stream("surefoot.schedule/job").delete()
        for hours in (1.5, 2, 3, 4):
            reach(clock, start + hours * HOUR)
        assert remedy not in status()
    assert [(each.timestamp() - start) / HOUR for each in ticks] == [1, 3, 2, 4]


MISTAKES = [
    ({"cron": "0 2 * *"}, "The cron line '0 2 * *' is wrong"),
    ({"cron": "61 2 * * *"}, "is wrong: Bad minute"),
    ({"cron": "0 0 30 2 *"}, "The cron line '0 0 30 2 *' is wrong"),
    ({"cron": print}, "must be a string"),
    ({"zone": "Europe/Bonn"}, "no time zone 'Europe/Bonn'"),
    ({"zone": "../etc"}, "no time zone '../etc'"),
    ({"zone": None}, "zone must be a string, but it is None"),
    ({"zone": ZoneInfo("UTC")}, "zone must be a string, but it is zoneinfo.ZoneInfo"),
    ({"overlap": "never"}, "overlap must be one of"),
    ({"catch_up": -1}, "catch_up must be"),
]


def test_mistakes_are_refused_at_the_decorator_by_name():
    app = surefoot.App()
    for options, message in MISTAKES:
        with pytest.raises(Invalid, match=re.escape(message)):
            app.schedule(**{"cron": "0 2 * * *"} | options)

    def counts(at: int): ...

    for function, message in [
        (lambda at: 1, "above @app.workflow"),
        (app.step(name="step")(lambda at: 1), "above @app.workflow"),
        (surefoot.App().workflow(name="foreign")(lambda at: 1), "above @app.workflow"),
        (app.workflow(name="none")(lambda: 1), "none must take one argument"),
        (app.workflow(name="two")(lambda at, more: 1), "two must take one argument"),
        (app.workflow(name="counts")(counts), "counts must take one argument"),
    ]:
        with pytest.raises(Invalid, match=message):
            app.schedule("0 2 * * *")(function)
