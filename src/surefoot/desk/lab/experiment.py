"""What every experiment has: settings to check, and steps and frames to play."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from surefoot.core.errors import Invalid
from surefoot.desk.source import Json

Chosen = dict[str, str]

ON_OFF = {"on": "On", "off": "Off"}


@dataclass(frozen=True)
class Setting:
    name: str
    label: str
    choices: dict[str, str]  # each value with its label
    default: str
    needs: Chosen = field(default_factory=dict)  # it has no effect unless other settings have these values


@dataclass
class Playback:
    """Steps and frames each have a position, `at`. A frame holds only what is known by then."""

    steps: list[Json] = field(default_factory=list)
    frames: list[Json] = field(default_factory=list)
    events: list[Json] = field(default_factory=list)
    error: str | None = None

    def add_transition(self, title: str, detail: str, tone: str, frame: Json) -> None:
        at = len(self.steps)
        self.steps.append({"at": at, "title": title, "detail": detail, "tone": tone})
        self.frames.append({"at": at} | frame)


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    question: str
    models: str
    does_not_prove: str
    pace: Literal["transitions", "seconds"]  # the unit of `at`
    settings: tuple[Setting, ...]
    run: Callable[[Chosen], Playback]

    def about(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "run"}

    def perform(self, given: Mapping[str, str]) -> Json:
        known = {setting.name: setting for setting in self.settings}
        for name, value in given.items():
            if name not in known:
                raise Invalid(f"{self.title} has no setting {name!r}. It has: {', '.join(known)}.")
            if value not in known[name].choices:
                raise Invalid(f"{name} must be one of {', '.join(known[name].choices)}, but it is {value!r}.")
        chosen = {name: given.get(name, setting.default) for name, setting in known.items()}
        playback = self.run(chosen)
        return {"experiment": self.name, "settings": chosen, "final": playback.frames[-1]} | vars(playback)
