"""A refund, a crash and a retry, under each of three guards."""

from collections.abc import Callable
from typing import Protocol

from surefoot.core import codec, commands, events, moves, verdicts
from surefoot.core.arguments import fingerprint
from surefoot.core.errors import Error
from surefoot.core.events import Site
from surefoot.core.moves import Move, Policy
from surefoot.core.status import Status, status_of
from surefoot.core.values import Values
from surefoot.desk.lab.experiment import Chosen, Experiment, Playback, Setting
from surefoot.desk.lab.model import ModelRun, stored
from surefoot.desk.runs import plain_record
from surefoot.desk.source import Json

_EPOCH = 1_800_000_000.0
_MOST_MOVES = 20
_WINDOW = 3600.0
_SETTLE = 60.0
_CENTS, _OTHER_CENTS = 1200, 1500
_POLICIES = {
    "no_keys": Policy(),
    "keys": Policy(dedupe_window=_WINDOW),
    "expired_key": Policy(dedupe_window=_WINDOW),
    "lookup": Policy(settle=_SETTLE),
}


class _Crash(Exception):
    pass


class _World:
    """The clock, the provider and the crash: all that lies outside the guard."""

    def __init__(self, chosen: Chosen, tell: Callable[..., None]) -> None:
        self.now = _EPOCH
        self.tell = tell
        self.policy = _POLICIES[chosen["provider"]]
        self.effects: list[Json] = []
        self.calls = self.lookups = 0
        self._crash = chosen["crash"]

    def pass_point(self, point: str) -> None:
        if self._crash == point:
            self._crash = "none"
            raise _Crash

    def send(self, cents: int, key: str | None) -> str:
        self.pass_point("before_send")
        self.calls += 1
        window = self.policy.dedupe_window or 0
        known = [each for each in self.effects if key and each["key"] == key and self.now - each["time"] < window]
        if known:
            self.tell("The provider knows the key", f"It answers with {known[0]['receipt']} again.", "good", "provider")
        else:
            receipt = f"refund-{len(self.effects) + 1}"
            self.effects.append({"receipt": receipt, "cents": cents, "key": key, "time": self.now})
            tone = "bad" if len(self.effects) > 1 else "plain"
            self.tell("The provider pays", f"{cents} cents leave the account, as {receipt}.", tone, "provider")
        self.pass_point("after_send")
        return str((known or self.effects[-1:])[0]["receipt"])

    def find(self, key: str) -> str | None:
        return next((each["receipt"] for each in self.effects if each["key"] == key), None)


class _Guard(Protocol):
    def call(self, id: str, cents: int) -> str: ...
    def lose_process(self) -> None: ...
    def records(self) -> list[Json]: ...


class _Receipts:
    """The naive controls: look for a receipt, send if there is none, and save the receipt afterwards."""

    def __init__(self, world: _World, is_durable: bool) -> None:
        self._world = world
        self._is_durable = is_durable
        self._receipts: dict[str, str] = {}

    def call(self, id: str, cents: int) -> str:
        if id not in self._receipts:
            self._world.tell("No receipt is found", "So the guard lets the call through.", "plain", "guard")
            self._receipts[id] = self._world.send(cents, None)
            self._world.tell("Receipt saved", "On disk." if self._is_durable else "In memory.", "plain", "guard")
            self._world.pass_point("after_receipt")
        return self._receipts[id]

    def lose_process(self) -> None:
        if not self._is_durable:
            self._receipts.clear()

    def records(self) -> list[Json]:
        return [{"id": id, "state": "receipt", "receipt": receipt} for id, receipt in self._receipts.items()]


class _Surefoot:
    """`refund.once(id, cents)`. Whether to send, ask, wait or park is `next_move`'s choice alone."""

    def __init__(self, world: _World) -> None:
        self._world = world
        self.models: dict[str, ModelRun] = {}

    def call(self, id: str, cents: int) -> str:
        arguments = stored({"cents": cents})
        if id not in self.models:
            self.models[id] = ModelRun(id, "refund", arguments, self._world.now, once=True)
        model = self.models[id]
        commands.check_same_call(model.run, "refund", fingerprint(bytes(arguments)), codec.preview(arguments))
        if status_of(model.run) is Status.QUEUED or (model.run.unknown_calls() and not model.run.parked):
            model.claim(self._world.now)
            if all(self._make_move(model, cents) for _ in range(_MOST_MOVES)):
                raise RuntimeError(f"The modelled refund was not settled or parked in {_MOST_MOVES} moves.")
        return str(verdicts.result_of(model.run, str, (), Values()))

    def _make_move(self, model: ModelRun, cents: int) -> bool:
        world, run = self._world, model.run
        call, site = run.calls.get(1), Site("effect", "refund", run.start.fingerprint, 1)
        key, attempts = moves.call_key(run.start.seed, site), len(call.attempts) if call else 0
        move = moves.next_move(run, call, world.policy, world.now)
        if not isinstance(move, Move):
            pause, world.now = move - world.now, move
            world.tell(f"Surefoot waits {pause:.0f} s", "The first request may still be on its way.", "plain", "guard")
        elif move in (Move.START, Move.RESEND):
            terms = {"window": world.policy.dedupe_window, "has_lookup": world.policy.settle is not None}
            model.write(events.Intent(1, None if call else site, attempt=attempts + 1, key=key, **terms), world.now)  # type: ignore[arg-type]
            why = "The key is inside its window, so it may be sent again." if move is Move.RESEND else "Before sending."
            world.tell(f"Intent recorded, attempt {attempts + 1}", why, "plain", "guard")
            model.write(events.Returned(1, attempt=attempts + 1, value=stored(world.send(cents, key))), world.now)
            world.tell("Receipt recorded", "The effect is settled.", "good", "guard")
            world.pass_point("after_receipt")
        elif move is Move.ASK:
            self._ask(model, key, attempts)
        elif move is Move.CLEAR:
            model.write(events.Settled(1, attempt=attempts, outcome="not_applied"), world.now)
            world.tell("Cleared to send once more", "The answer came after the time to settle.", "plain", "guard")
        elif move is Move.PARK:
            model.write(events.Parked(), world.now)
            model.write(events.Released(why="parked"), world.now)
            world.tell("Parked as unknown", "There is an intent, no receipt, and no safe way to ask.", "warn", "guard")
        return move not in (Move.DONE, Move.PARK)

    def _ask(self, model: ModelRun, key: str, attempt: int) -> None:
        world = self._world
        world.lookups += 1
        if receipt := world.find(key):
            model.write(events.Settled(1, attempt=attempt, outcome="applied", value=stored(receipt)), world.now)
            world.tell("The lookup finds it", f"{receipt} is adopted as the receipt.", "good", "provider")
        else:
            model.write(events.Asked(1, at=world.now, not_applied=True), world.now)
            world.tell("The lookup finds nothing", "The provider says: not applied.", "plain", "provider")

    def ask_a_person(self, id: str) -> bool:
        model = self.models[id]
        if status_of(model.run) is not Status.UNKNOWN or not (intent := model.run.calls[1].intent):
            return False
        receipt = self._world.find(intent.key)
        word, value = ("applied", stored(receipt)) if receipt else ("not_applied", events.ABSENT)
        model.record(commands.resolve(model.run, word, "a person", call=1, attempt=None, value=value), self._world.now)
        self._world.tell(
            f"Resolved as {word.replace('_', ' ')}", "A person checked with the provider.", "good", "guard"
        )
        return True

    def lose_process(self) -> None:
        for model in self.models.values():
            if model.run.owner is not None:
                model.record(events.OwnerLost(since=self._world.now), self._world.now)

    def records(self) -> list[Json]:
        def about(id: str, model: ModelRun) -> Json:
            end = model.run.end
            is_unknown = bool(model.run.unknown_calls())
            state = "receipt" if end else "unknown" if is_unknown else "intent"
            return {"id": id, "state": state, "receipt": codec.decode(end.value) if end else None}

        return [about(id, model) for id, model in self.models.items()]


class _Script:
    def __init__(self, chosen: Chosen) -> None:
        self._chosen = chosen
        self._playback = Playback()
        self._world = _World(chosen, self._tell)
        kind = chosen["guard"]
        self._guard: _Guard = _Surefoot(self._world) if kind == "surefoot" else _Receipts(self._world, kind != "memory")
        self._process, self._is_alive = 1, True
        self._answers: list[Json] = []

    def play(self) -> Playback:
        chosen, guard = self._chosen, self._guard
        self._tell("Ready", f"One refund of {_CENTS} cents is intended.", "plain", None)
        self._call("order-7", _CENTS)
        if self._is_alive:
            self._call("order-7", _CENTS)
        self._restart()
        id = "order-7" if chosen["id"] == "same" else "order-7-retry"
        self._call(id, _CENTS)
        if chosen["person"] == "checks" and isinstance(guard, _Surefoot) and guard.ask_a_person(id):
            self._call(id, _CENTS)
        if chosen["payload"] == "changed":
            self._call(id, _OTHER_CENTS)
        if isinstance(guard, _Surefoot):
            logs = guard.models.items()
            self._playback.events = [{"run": id} | plain_record(each) for id, model in logs for each in model.records]
        return self._playback

    def _call(self, id: str, cents: int) -> None:
        self._tell(f"Call refund({id!r}, {cents})", "", "plain", "caller")
        about = {"id": id, "cents": cents}
        try:
            receipt = self._guard.call(id, cents)
        except _Crash:
            self._is_alive = False
            self._guard.lose_process()
            self._answers.append(about | {"answer": "no answer", "tone": "bad"})
            self._tell("The process is killed", "The caller gets no answer.", "bad", "caller")
        except Error as error:
            self._answers.append(about | {"answer": type(error).__name__, "tone": "warn"})
            self._tell(f"The caller gets {type(error).__name__}", str(error), "warn", "caller")
        else:
            self._answers.append(about | {"answer": receipt, "tone": "good"})
            self._tell(f"The caller gets {receipt}", "", "good", "caller")

    def _restart(self) -> None:
        is_late = self._chosen["provider"] == "expired_key"
        self._guard.lose_process()
        self._world.now += 2 * _WINDOW if is_late else 5
        self._process, self._is_alive = self._process + 1, True
        when = "Two hours later: the provider keeps a key for one." if is_late else "Five seconds later."
        self._tell("A new process starts", when, "plain", "caller")

    def _tell(self, title: str, detail: str, tone: str, where: str | None) -> None:
        world = self._world
        frame = {
            "active": where,
            "process": self._process,
            "alive": self._is_alive,
            "answers": list(self._answers),
            "records": self._guard.records(),
            "effects": list(world.effects),
            "calls": world.calls,
            "lookups": world.lookups,
        }
        self._playback.add_transition(title, detail, tone, frame)


_CRASHES = {
    "none": "None, a restart",
    "before_send": "Before sending",
    "after_send": "After payment",
    "after_receipt": "After the receipt",
}
_GUARDS = {"memory": "Receipts in memory", "receipt": "Durable receipts", "surefoot": "Surefoot"}
_PROVIDERS = {"no_keys": "No keys", "keys": "Honours keys", "expired_key": "Key has expired", "lookup": "Has a lookup"}
_WITH_SUREFOOT = {"guard": "surefoot"}

RETRY_GUARD = Experiment(
    name="retry-guard",
    title="Retry guard",
    question="The process died mid-refund. Does the retry pay twice?",
    models=(
        "One refund, a crash or a restart, and a retry. The two receipt guards are naive controls: they record nothing "
        "before sending, and use no key or lookup. Surefoot's own rules decide whether it sends again, asks or parks."
    ),
    does_not_prove=(
        "That your provider honours keys for as long as it says, or that your program survives a real kill. The crash "
        "and the provider are modelled; the crashtest command kills the real thing."
    ),
    pace="transitions",
    settings=(
        Setting("guard", "Guard", _GUARDS, "surefoot"),
        Setting("crash", "Crash point", _CRASHES, "after_send"),
        Setting("provider", "Provider", _PROVIDERS, "no_keys", _WITH_SUREFOOT),
        Setting("id", "Id of the retry", {"same": "Same", "new": "New"}, "same"),
        Setting("payload", "Payload", {"same": "Same", "changed": "Same, then changed"}, "same"),
        Setting("person", "If unknown", {"absent": "Leave it", "checks": "A person checks"}, "absent", _WITH_SUREFOOT),
    ),
    run=lambda chosen: _Script(chosen).play(),
)
