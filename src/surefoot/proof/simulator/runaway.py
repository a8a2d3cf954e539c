"""In some seeds every workflow has a budget and `max_repeats`. This is what must then hold."""

from collections import Counter
from collections.abc import Mapping, Sequence

from surefoot.core import events

CALLS, TOKENS, REPEATS = 4, 30, 2
OPTIONS = {"budget": {"calls": CALLS, "tokens": TOKENS}, "max_repeats": REPEATS}
APPROVALS = ("budget", "repeats")

Histories = Mapping[str, Sequence[events.Event]]


def is_on(seed: int) -> bool:
    return seed % 1000 >= 700


def _covers(declarer: str, run: str) -> bool:
    """A child's id begins with its parent's."""
    return run == declarer or run.startswith(f"{declarer}.")


def _declarers(histories: Histories) -> list[str]:
    return [id for id, told in histories.items() if told and isinstance(told[0], events.Started) and told[0].budget]


def overdrawn(histories: Histories, begun: Counter[str]) -> list[str]:
    """The runs under which more bodies have begun than their budget and each yes allowed."""

    def allowed(id: str) -> int:
        answers = [each for each in histories[id] if isinstance(each, events.Answered) and each.name == "budget"]
        return CALLS * (1 + sum(each.is_yes for each in answers))

    return [id for id in _declarers(histories) if sum(n for run, n in begun.items() if _covers(id, run)) > allowed(id)]


def miscounted(histories: Histories) -> list[str]:
    """The runs that were not charged exactly what their descendants spent."""

    def tokens(id: str, kind: type[events.Spent | events.Charged]) -> float:
        return sum(each.amounts.get("tokens", 0) for each in histories[id] if isinstance(each, kind))

    def below(id: str) -> float:
        return sum(tokens(run, events.Spent) for run in histories if run != id and _covers(id, run))

    return [id for id in _declarers(histories) if tokens(id, events.Charged) != below(id)]
