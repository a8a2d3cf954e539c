"""What workers, and a person's recheck, do about an effect after it has parked."""

from collections import Counter

import pytest

import surefoot
from surefoot import Conflict, NotApplied, OutcomeUnknown


class Bank:
    """Honours keys for `window` seconds. While it is down it takes each payment, and its reply is lost."""

    def __init__(self, clock, window=None, takes_while_down=True):
        self.is_down = True
        self.sends, self.asked, self.paid = [], [], Counter()
        self._clock, self._window, self._takes_while_down, self._seen = clock, window, takes_while_down, {}

    def pay(self):
        now, current = self._clock.monotonic(), surefoot.current()
        self.sends.append(now)
        is_repeat = self._window and now - self._seen.get(current.key, -1e9) < self._window
        if not is_repeat and (self._takes_while_down or not self.is_down):
            self._seen[current.key] = now
            self.paid[current.run_id] += 1
        if self.is_down:
            raise TimeoutError
        return "receipt"

    def find(self):
        self.asked.append(self._clock.monotonic())
        if self.is_down:
            raise TimeoutError
        if not self.paid[surefoot.current().run_id]:
            raise NotApplied
        return "receipt"


def define(app, bank, *, has_lookup=False, **options):
    pay = app.effect(name="pay", **options)(lambda: bank.pay())
    if has_lookup:
        pay.lookup(settle=5)(lambda: bank.find())
    return app.workflow(name="flow")(lambda: pay())


def pass_minutes(clock, minutes):
    for _ in range(minutes // 5):
        clock.advance(300)


def test_two_hundred_runs_heal_after_ten_minutes_of_outage(clock, sqlite_app):
    bank = Bank(clock, window=3600)
    flow = define(sqlite_app, bank, dedupe_window=3600, heal=True)
    handles = [flow.start(str(number)) for number in range(200)]
    with sqlite_app.worker(concurrency=200):
        pass_minutes(clock, 10)
        assert {each.status() for each in handles} == {"unknown"}
        bank.is_down = False
        pass_minutes(clock, 15)
    assert {each.status() for each in handles} == {"succeeded"}
    assert (len(bank.paid), set(bank.paid.values())) == (200, {1})


def test_nothing_is_sent_after_the_window_has_closed(clock, app):
    bank = Bank(clock, window=300)
    handle = define(app, bank, dedupe_window=300, heal=True).start("id")
    with app.worker():
        clock.advance(20)
        assert handle.describe()["next_try"] > clock.now()
        pass_minutes(clock, 10)
        bank.is_down = False
        handle.recheck()
        pass_minutes(clock, 10)
    assert len(bank.sends) > 4 and max(bank.sends) < 300 and bank.paid == {"id": 1}
    assert (handle.status(), handle.describe()["next_try"]) == ("unknown", None)


@pytest.mark.parametrize(
    ("options", "sends"),
    [({"dedupe_window": 3600}, 4), ({"heal": True}, 1), ({"has_lookup": True}, 1)],
    ids=["keys without heal", "heal without keys", "a lookup's no without heal"],
)
def test_without_both_heal_and_a_contract_a_worker_sends_nothing(clock, app, options, sends):
    bank = Bank(clock, window=3600, takes_while_down=False)
    handle = define(app, bank, **options).start("id")
    with app.worker():
        clock.advance(10)
        bank.is_down = False
        pass_minutes(clock, 20)
    assert (len(bank.sends), handle.status()) == (sends, "unknown")


def test_the_lookup_is_asked_with_backoff_until_it_has_a_receipt(clock, app):
    bank = Bank(clock)
    handle = define(app, bank, has_lookup=True).start("id")
    with app.worker():
        clock.advance(75)
        bank.is_down = False
        clock.advance(80)
    assert [round(each, -1) for each in bank.asked] == [0, 10, 30, 70, 150]
    assert (handle.result(), len(bank.sends)) == ("receipt", 1)


def test_with_heal_a_lookups_no_allows_another_send(clock, app):
    bank = Bank(clock, takes_while_down=False)
    handle = define(app, bank, has_lookup=True, heal=True).start("id")
    with app.worker():
        clock.advance(5)
        bank.is_down = False
        clock.advance(20)
    assert (handle.result(), len(bank.sends), bank.paid) == ("receipt", 2, {"id": 1})


@pytest.mark.parametrize("stop", [lambda handle: handle.cancel(), lambda handle: handle.resolve("fail")])
def test_a_cancel_or_a_resolution_ends_the_sending(clock, app, stop):
    bank = Bank(clock, window=3600)
    handle = define(app, bank, dedupe_window=3600, heal=True).start("id")
    with app.worker():
        clock.advance(5)
        stop(handle)
        bank.is_down = False
        pass_minutes(clock, 10)
    assert len(bank.sends) == 4


def test_a_recheck_tries_once_without_heal_and_reaches_a_child(clock, app):
    bank = Bank(clock, window=3600)
    flow = define(app, bank, dedupe_window=3600, backoff=0)
    parent = app.workflow(name="parent")(lambda: flow.run("child"))
    with pytest.raises(OutcomeUnknown):
        parent.run("parent")
    with app.worker():
        for is_down, sends in ((True, 5), (False, 6)):
            bank.is_down = is_down
            app.get("parent").recheck()
            clock.advance(60)
            assert len(bank.sends) == sends
    assert (app.get("parent").result(), bank.paid) == ("receipt", {"child": 1})
    with pytest.raises(Conflict, match="no unknown effect"):
        app.get("parent").recheck()


def test_the_parked_message_recommends_heal_and_the_command_rechecks(app, programs, clock):
    flow = define(app, Bank(clock, window=3600), dedupe_window=3600, backoff=0)
    with pytest.raises(OutcomeUnknown, match="With heal=True"):
        flow.run("id")
    assert "surefoot recheck id" in programs.surefoot("show", "id").stdout
    listed = programs.surefoot("recheck", "--workflow", "flow", "--yes")
    assert "sends pay (call 1) again under its key" in listed.stdout
    assert "Recheck asked for by" in programs.surefoot("show", "id").stdout


PARKED_WITH_ONE_IN_FLIGHT = """
    app = surefoot.App()
    is_first = sys.argv[1:] == ["first"]

    @app.effect
    async def lost():
        raise TimeoutError

    @app.effect
    async def slow():
        while await (await app.aio.get("id")).aio.status() != "unknown":
            await asyncio.sleep(0.01)
        die()

    for each in (lost, slow):
        each.lookup(lambda: None if is_first else "found")

    @app.workflow
    async def flow():
        return await asyncio.gather(slow(), lost())

    if is_first:
        asyncio.run(flow.run("id"))
    with app.worker():
        while app.get("id").status() != "succeeded":
            time.sleep(0.01)
"""


def test_a_worker_checks_a_run_whose_owner_died_after_parking_it(programs):
    agent = programs.write(PARKED_WITH_ONE_IN_FLIGHT)
    assert [programs.run(agent, turn).returncode for turn in ("first", "second")] == [-9, 0]


def test_a_lookup_that_needs_no_settling_time_is_believed_though_the_clock_went_back(clock, sqlite_app):
    bank = Bank(clock, takes_while_down=False)
    pay = sqlite_app.effect(name="pay")(lambda: bank.pay())
    pay.lookup(settle=0)(lambda: bank.find())
    handle = sqlite_app.workflow(name="flow")(lambda: pay()).start("id")
    with sqlite_app.worker():
        clock.advance(1)
        handle.cancel()
        bank.is_down = False
        clock.shift(-3600)
        handle.recheck()
        clock.advance(1)
    assert (handle.status(), len(bank.sends)) == ("cancelled", 1)


def test_heal_with_nothing_to_make_a_resend_safe_is_warned_of(app, caplog):
    app.effect(name="keyed", heal=True, dedupe_window=60)(lambda: 1).once("a")
    asked = app.effect(name="asked", heal=True)(lambda: 1)
    asked.lookup(lambda: None)
    asked.once("b")
    bare = app.effect(name="bare", heal=True)(lambda: 1)
    bare.once("c"), bare.once("d")
    assert caplog.messages == ["heal=True does nothing for bare: give it a dedupe_window or a lookup."]
