"""A tool that is slow or stuck while its worker stays alive."""

from dataclasses import dataclass

from surefoot.core import commands, events, moves, supervision
from surefoot.core.events import Event, Site
from surefoot.core.moves import Move, Policy
from surefoot.core.supervision import Action, Progress
from surefoot.core.updates import PLACE_BITS, FeedItem
from surefoot.desk.lab.experiment import ON_OFF, Chosen, Experiment, Playback, Setting
from surefoot.desk.lab.model import ModelRun, stored
from surefoot.desk.runs import plain_record
from surefoot.desk.source import Json

_SECONDS = 60
_TOOL_STARTS = 5
_HEARTBEAT_EVERY = 5
_FIRST_ATTEMPT_NEEDS = {"normal": 10, "slow": 25, "stuck": None}
_LATER_ATTEMPT_NEEDS = 10
_REPORT_NEEDS = 3
_CALLS = {1: "tool", 2: "report"}


@dataclass
class _Body:
    call: int
    attempt: int
    returns_at: int | None
    progress: Progress


class _Worker:
    """Each second, in the runtime's order: results, then the supervisor, then whatever may start."""

    def __init__(self, chosen: Chosen) -> None:
        self._chosen = chosen
        self._policy = Policy(deadline=float(chosen["deadline"]), on_stall=chosen["on_stall"])
        self._now = 0
        self._bodies: list[_Body] = []
        self._feed: list[tuple[int, FeedItem]] = []
        self._model = ModelRun("research-1", "research", stored({}), 0)
        self._model.claim(0)
        self._run = self._model.run

    def work(self) -> Playback:
        playback = Playback()
        for second in range(_SECONDS + 1):
            self._now = second
            self._take_results()
            self._supervise()
            self._advance()
            self._beat()
            playback.frames.append(self._frame())
        playback.steps = [step | {"at": step["time"]} for step in self._model.builder.transitions]
        playback.events = list(map(plain_record, self._model.records))
        return playback

    def _write(self, event: Event) -> None:
        self._model.write(event, self._now)

    def _awaited(self) -> list[_Body]:
        current = {(call.number, len(call.attempts)) for call in self._run.in_flight.values()}
        return [body for body in self._bodies if (body.call, body.attempt) in current]

    def _take_results(self) -> None:
        for body in self._bodies:
            if body.returns_at == self._now:
                value = stored(f"from attempt {body.attempt}")
                self._write(events.Returned(body.call, attempt=body.attempt, value=value))

    def _supervise(self) -> None:
        for body in self._awaited():
            action = supervision.decide(self._policy, body.progress, self._now)
            if action is Action.WARN:
                body.progress.warned = True
                self._write(events.Stalled(body.call, attempt=body.attempt))
            elif action is Action.RETRY:
                self._write(events.GaveUp(body.call, attempt=body.attempt, why="stall"))
            elif action is Action.CANCEL_RUN:
                self._write(events.GaveUp(body.call, attempt=body.attempt, why="cancel"))
                for event in (*commands.cancel(self._run, "the supervisor"), events.Released(why="cancelled")):
                    self._write(event)

    def _advance(self) -> None:
        run = self._run
        if self._now < _TOOL_STARTS or run.in_flight or run.end or not moves.may_start(run):
            return
        for number in _CALLS:
            move = moves.next_move(run, run.calls.get(number), self._policy, self._now)
            if move is Move.START:
                self._start(number)
            if move is not Move.DONE:
                return
        self._write(events.Finished(value=stored("the report")))

    def _start(self, number: int) -> None:
        now, call = self._now, self._run.calls.get(number)
        earlier = call.attempts if call else []
        tool_needs = _LATER_ATTEMPT_NEEDS if earlier else _FIRST_ATTEMPT_NEEDS[self._chosen["tool"]]
        needs = tool_needs if _CALLS[number] == "tool" else _REPORT_NEEDS
        progress = Progress(now, now, may_retry=all(each.gave_up != "stall" for each in earlier), announced=True)
        self._bodies.append(_Body(number, len(earlier) + 1, needs and now + needs, progress))
        site = None if call else Site("step", _CALLS[number], "", 1)
        self._write(events.Began(number, site, attempt=len(earlier) + 1, at=now, deadline=self._policy.deadline))

    def _beat(self) -> None:
        if self._chosen["heartbeats"] == "on" and self._now % _HEARTBEAT_EVERY == 0:
            for body in self._awaited():
                item = FeedItem("heartbeat", self._now, body.call, body.attempt)
                self._feed.append((self._run.revision << PLACE_BITS, item))

    def _frame(self) -> Json:
        builder = self._model.builder
        scene = builder.scene(builder.view_at(self._run, self._feed, self._now), self._feed, self._chosen["updates"])
        scene["inspector"]["units_total"] = len(_CALLS)
        if self._chosen["heartbeats"] == "off":
            scene["heartbeat_age"] = scene["inspector"]["heartbeat_age"] = None
        return {"at": self._now} | scene


STALLED_TOOL = Experiment(
    name="stalled-tool",
    title="Stalled tool",
    question="The worker is alive. Is the work moving?",
    models=(
        f"One run on a {_SECONDS}-second clock. A read-only tool starts at {_TOOL_STARTS} s and reports no progress; "
        f"a second attempt needs {_LATER_ATTEMPT_NEEDS} s, and the report {_REPORT_NEEDS} s more. Surefoot's own "
        "supervision rules decide when to warn and to act, and its fold decides which result counts."
    ),
    does_not_prove=(
        "That your tool can be stopped, or that your deadline suits it. There is no real thread, network or lease "
        "here, and giving up on an effect, unlike a read, leaves it unknown."
    ),
    pace="seconds",
    settings=(
        Setting("tool", "Tool", {"normal": "Normal, 10 s", "slow": "Slow, 25 s", "stuck": "Stuck"}, "slow"),
        Setting("deadline", "Deadline", {each: f"{each} s" for each in ("8", "15", "30")}, "15"),
        Setting("on_stall", "After the deadline", {"wait": "Wait", "retry": "Retry once", "cancel": "Cancel"}, "wait"),
        Setting("heartbeats", "Heartbeats", ON_OFF, "on"),
        Setting("updates", "Update policy", {"milestones": "Milestones", "final": "Final only"}, "milestones"),
    ),
    run=lambda chosen: _Worker(chosen).work(),
)
