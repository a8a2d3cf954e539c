"""Random workflows, as data. `agent` interprets them."""

import random
from collections.abc import Sequence

import msgspec

EFFECTS = ("plain", "keyed", "looked_up")
_NAMED = (*EFFECTS, *EFFECTS, "step", "step", "step", "once")  # told apart by their arguments, in any order
_SIMPLE = (*_NAMED, "sleep", "wait", "now", "add")
_CHILDREN = ("child", "start")
_BRANCHES = ("gather", "gather", "race")
_LIMITS = ("wait_for", "wait_for_twice")


class Instruction(msgspec.Struct, omit_defaults=True):
    kind: str
    parts: list[list["Instruction"]] = []  # the branches, or the child's plan
    seconds: float = 0.0
    is_fatal: bool = False  # its failure fails the run
    is_def: bool = False  # the function that it calls is a `def`


class Planner:
    """Code that blocks, in a `def` workflow or a thread, calls only `def` functions. Async code calls both kinds."""

    def __init__(self, chance: random.Random, basic: bool) -> None:
        self._chance = chance
        self._basic = basic
        self._share_of_defs = chance.choice((0, 0.3, 0.7))

    def job(self) -> Instruction:
        """What a caller asks for: a lone effect, or a workflow with its plan."""
        is_def = self._is_def()
        if self._chance.random() < 0.2:
            return Instruction(self._chance.choice(EFFECTS), is_def=is_def)
        return Instruction("child", [self._plan(0, is_def)], is_def=is_def)

    def _plan(self, depth: int, blocks: bool) -> list[Instruction]:
        return [self._instruction(depth, blocks) for _ in range(self._chance.randint(1, 2 if depth else 6))]

    def _instruction(self, depth: int, blocks: bool) -> Instruction:
        chance, is_plain = self._chance, blocks or self._basic
        if depth == 2 or chance.random() < (0.85 if blocks else 0.65):
            return self._one_of(_SIMPLE if is_plain else (*_SIMPLE, "nap", "random_nap"), blocks)
        kinds = [*_CHILDREN, *(() if blocks else (*_BRANCHES, *_LIMITS))]
        kinds += () if is_plain else ("timeout", "semaphore", "poll", *(() if depth else ("threads", "threads")))
        made = self._one_of(kinds, blocks)
        if made.kind in _CHILDREN:
            made.parts = [self._plan(depth + 1, made.is_def)]
        elif made.kind in (*_LIMITS, "timeout", "poll"):
            made.parts = [[self._one_of((*EFFECTS, "step", "once", "wait"), blocks)]]
        elif made.kind == "threads":
            made.parts = [self._beside_threads(index) for index in range(chance.randint(1, 3))]
        else:
            made.parts = [self._plan(depth + 1, blocks) for _ in range(chance.randint(2, 3))]
        return made

    def _beside_threads(self, index: int) -> list[Instruction]:
        """When a thread ends is not recorded, so these branches make only calls whose order does not matter."""
        if index and self._chance.random() < 0.5:
            return [self._one_of((*_NAMED, "wait", "wait", "wait"), False)]
        job = self._one_of(["thread"], True)
        job.parts = [[self._one_of(_NAMED, True) for _ in range(self._chance.randint(0, 2))]]
        return [job, self._one_of(_NAMED, False)]

    def _one_of(self, kinds: Sequence[str], blocks: bool) -> Instruction:
        chance = self._chance
        seconds = round(chance.uniform(0, chance.choice((0.1, 1.5))), 3)
        return Instruction(chance.choice(kinds), [], seconds, chance.random() < 0.3, blocks or self._is_def())

    def _is_def(self) -> bool:
        return self._chance.random() < self._share_of_defs
