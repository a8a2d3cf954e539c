"""Two workers write one counter. Then the process crashes, and recovery is given the log, well or badly."""

from collections.abc import Callable
from dataclasses import dataclass

from surefoot.core import chain, checkpoint, state, streams
from surefoot.core.chain import Key, Link, Record
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, Conflict
from surefoot.core.state import Change, Position
from surefoot.core.words import counted
from surefoot.desk.lab.experiment import ON_OFF, Chosen, Experiment, Playback, Setting
from surefoot.desk.runs import plain_record
from surefoot.desk.source import Json

_KEY = Key("default", "stream", "counter")
_ROUNDS = 2


def _count(position: Position) -> int:
    return int(position.value.get("n", 0))


def _point(position: Position | None) -> Json | None:
    return None if position is None else {"value": _count(position), "revision": position.link.revision}


@dataclass
class _Worker:
    name: str
    increment: int
    read: Position | None = None
    state: str = "idle"

    @property
    def draft(self) -> int | None:
        return None if self.read is None else _count(self.read) + self.increment


class _Counter:
    def __init__(self, chosen: Chosen) -> None:
        self._chosen = chosen
        self._playback = Playback()
        self._workers = [_Worker(name, int(chosen[f"increment_{name.lower()}"])) for name in "AB"]
        self._memory = state.empty(_KEY)
        self._status = "live"
        self._is_settled = False
        self._conflicts = 0
        self._log: list[Record] = []
        self._entries: dict[Record, Json] = {}  # how each record is drawn
        self._checkpoints: list[Checkpoint] = []
        self._delivered: list[Json] = []

    def play(self) -> Playback:
        chosen = self._chosen
        self._tell("Ready", f"Each worker adds its increment in each of {_ROUNDS} rounds.", "plain", None)
        in_order = self._workers if chosen["order"] == "a_first" else self._workers[::-1]
        for _ in range(_ROUNDS):
            for worker in in_order:
                self._read(worker)
            for worker in in_order:
                self._write(worker)
        self._is_settled = True
        self._tell("The writes are over", f"The counter is {_count(self._memory)}.", "plain", "memory")
        if chosen["crash"] == "on":
            self._recover()
        else:
            self._playback.events = list(map(plain_record, self._log))
        if chosen["compensate"] == "on":
            self._compensate()
        return self._playback

    # Writing

    def _read(self, worker: _Worker) -> None:
        worker.read, worker.state = self._memory, "drafted"
        detail = f"At revision {self._memory.link.revision}. Its draft is {worker.draft}."
        self._tell(f"{worker.name} reads {_count(self._memory)}", detail, "plain", worker.name)

    def _write(self, worker: _Worker) -> None:
        assert worker.read is not None
        policy, memory = self._chosen["policy"], self._memory
        try:
            streams.check_expected(_KEY, worker.read.link.revision if policy == "cas" else None, memory.link.revision)
        except Conflict as conflict:
            self._conflicts, worker.state = self._conflicts + 1, "conflict"
            self._tell(f"{worker.name}'s draft is stale", str(conflict), "warn", worker.name)
            if self._chosen["retry"] == "on":
                self._read(worker)
                self._write(worker)
            return
        worker.state = "committed"
        if policy == "add":
            self._commit(worker.name, state.adding(memory.value, "n", worker.increment), "The store does the sum.")
        elif worker.read.link == memory.link:
            self._commit(worker.name, state.setting(memory.value, {"n": worker.draft}), "Its read was current.")
        else:
            lost = "It overwrites a change that it never read."
            self._commit(worker.name, state.setting(memory.value, {"n": worker.draft}), lost, "bad")

    def _commit(self, by: str, change: Change, remark: str, tone: str = "good") -> None:
        before = self._memory
        record, self._memory = state.advance(_KEY, before, change.envelope(len(self._log), 0))
        revision, value = record[0], _count(self._memory)
        self._log.append(record)
        self._entries[record] = {"revision": revision, "value": value, "delta": value - _count(before), "by": by}
        self._tell(f"{by} commits {value}", f"Revision {revision}. {remark}", tone, "log")
        is_due = checkpoint.is_due(revision - 1, revision, int(self._chosen["checkpoint_every"]))
        if is_due and (saved := state.checkpoint_of(_KEY, self._memory)):
            self._checkpoints.insert(0, saved)
            self._tell("Checkpoint saved", f"It holds {value} at revision {revision}.", "plain", "log")

    def _compensate(self) -> None:
        previous = None
        if self._chosen["history"] == "on":
            fold = state.Fold(_KEY)
            fold.validator.feed(self._log[:-1])
            previous = fold.position
        try:
            change = state.compensating(_KEY, self._memory, previous, len(self._log), self._playback.error or "")
        except (Blocked, Conflict) as refusal:
            self._tell("Compensation is refused", str(refusal), "warn", "memory")
        else:
            self._commit("Compensation", change, "The inverse is appended; the history stays.")

    # Recovering

    def _recover(self) -> None:
        head = self._memory.link
        self._status = "crashed"
        for worker in self._workers:
            worker.read, worker.state = None, "idle"
        self._tell("The process crashes", "What was in memory is gone.", "bad", "memory")
        self._memory, self._status = state.restore(_KEY, self._checkpoints), "recovering"
        start = self._memory.link
        title = f"Loads {_count(self._memory)} from the checkpoint" if start.revision else "Starts from 0"
        self._tell(title, f"At revision {start.revision}.", "plain", "memory")
        if "off" not in (self._chosen["history"], self._chosen["replay"]):
            delivered = self._deliver(start)
            if self._chosen["delivery"] != "in_order" and delivered == self._log[start.revision :]:
                left = f"The checkpoint leaves {counted(len(delivered), 'event')} to deliver."
                self._tell("The delivery fault changes nothing", f"{left} Try another interval.", "warn", "memory")
            self._replay(delivered, head)
        if self._playback.error is None:
            is_behind = self._memory.link != head
            self._status = "behind" if is_behind else "recovered"
            detail = f"At revision {self._memory.link.revision} of {head.revision}."
            self._tell(
                f"{self._status.capitalize()}: {_count(self._memory)}",
                detail,
                "warn" if is_behind else "good",
                "memory",
            )

    def _deliver(self, start: Link) -> list[Record]:
        """A copy of the events past the checkpoint. The committed log stays whole."""
        events = self._log[start.revision :]
        if not events:
            return []
        entry = self._entries[events[0]]
        wrong = Change("state.add", {"key": "n", "delta": entry["delta"], "value": entry["value"] + 1})
        [forged] = chain.seal(start, [wrong.envelope(0, 0)])
        self._entries[forged] = entry | {"value": entry["value"] + 1}
        return _DELIVERIES[self._chosen["delivery"]][1](events, forged)

    def _replay(self, delivered: list[Record], head: Link) -> None:
        self._playback.events = list(map(plain_record, delivered))
        fold = state.Fold(_KEY, self._memory)
        try:
            for record in delivered:
                entry, applied = self._entries[record], fold.validator.applied
                self._delivered.append(entry | {"fate": "refused"})
                fold.validator.feed([record])
                self._memory, fate = fold.position, "applied" if fold.validator.applied > applied else "skipped"
                self._delivered[-1] = entry | {"fate": fate}
                detail = f"The counter is {_count(self._memory)}." if fate == "applied" else "It is an identical copy."
                self._tell(f"Revision {record[0]} is {fate}", detail, "plain", "delivery")
            fold.validator.finish(head)
        except Blocked as damage:
            self._status, self._playback.error = "blocked", str(damage)
            self._tell(f"Blocked at {_count(self._memory)}", str(damage), "bad", "memory")

    def _tell(self, title: str, detail: str, tone: str, where: str | None) -> None:
        frame = {
            "active": where,
            "intended": _ROUNDS * sum(worker.increment for worker in self._workers),
            "memory": None if self._status == "crashed" else _point(self._memory),
            "status": self._status,
            "is_settled": self._is_settled and self._status != "recovering",
            "conflicts": self._conflicts,
            "workers": [vars(each) | {"read": _point(each.read), "draft": each.draft} for each in self._workers],
            "log": [self._entries[record] for record in self._log],
            "keeps_history": self._chosen["history"] == "on",
            "checkpoint": _point(state.restore(_KEY, self._checkpoints)) if self._checkpoints else None,
            "delivered": list(self._delivered),
            "error": self._playback.error,
        }
        self._playback.add_transition(title, detail, tone, frame)


_DELIVERIES: dict[str, tuple[str, Callable[[list[Record], Record], list[Record]]]] = {
    "in_order": ("In order", lambda events, forged: events),
    "first_missing": ("First missing", lambda events, forged: events[1:]),
    "reversed": ("Reversed", lambda events, forged: events[::-1]),
    "first_repeated": ("First repeated", lambda events, forged: [events[0], *events]),
    "first_twice_differently": ("First twice, differing", lambda events, forged: [events[0], forged, *events[1:]]),
    "wrong_sum": ("First has a wrong sum", lambda events, forged: [forged, *events[1:]]),
    "last_missing": ("Last missing", lambda events, forged: events[:-1]),
}
_POLICIES = {"cas": "Compare-and-swap", "last_wins": "Last write wins", "add": "Atomic add"}
_ONE_TO_FIVE = {str(number): str(number) for number in range(1, 6)}
_AFTER_A_CRASH = {"crash": "on", "history": "on"}

STATE_REPLAY = Experiment(
    name="state-replay",
    title="State replay",
    question="Two writers and a crash. Is the total right?",
    models=(
        "Two workers add to one counter; in each round both read before either commits. Surefoot's own "
        "compare-and-swap, checkpoints, hash chain and validator decide what is stored and recovered. Bad delivery "
        "changes only the copy that recovery receives."
    ),
    does_not_prove=(
        "Anything about disks, syncs or other interleavings. Sound recovery returns what was committed, even if that "
        "lost an update. Dropping history or replay is for the lab only: the library always keeps and replays it."
    ),
    pace="transitions",
    settings=(
        Setting("policy", "Write policy", _POLICIES, "cas"),
        Setting("retry", "Retry stale intent", ON_OFF, "on", {"policy": "cas"}),
        Setting("increment_a", "A adds", _ONE_TO_FIVE, "1"),
        Setting("increment_b", "B adds", _ONE_TO_FIVE, "2"),
        Setting("order", "Commit order", {"a_first": "A first", "b_first": "B first"}, "a_first"),
        Setting("checkpoint_every", "Checkpoint every", _ONE_TO_FIVE, "3"),
        Setting("history", "Keep history", ON_OFF, "on"),
        Setting("crash", "Inject crash", ON_OFF, "on"),
        Setting("replay", "Replay after checkpoint", ON_OFF, "on", _AFTER_A_CRASH),
        Setting(
            "delivery",
            "Delivery",
            {name: label for name, (label, _) in _DELIVERIES.items()},
            "in_order",
            _AFTER_A_CRASH | {"replay": "on"},
        ),
        Setting("compensate", "Compensate afterwards", ON_OFF, "off"),
    ),
    run=lambda chosen: _Counter(chosen).play(),
)
