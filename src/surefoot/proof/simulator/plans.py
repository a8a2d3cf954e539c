"""Random workflows, as data. `agent` interprets them."""

import random
from collections import defaultdict
from collections.abc import Sequence

import msgspec

EFFECTS = ("plain", "keyed", "looked_up", "transacted")
_AWAITED = (*EFFECTS, "step", "once", "wait", "approval")
_SIMPLE = (*_AWAITED, *EFFECTS, "step", "step", "sleep", "now", "add")
_SIMPLE_IN_ASYNC = (*_SIMPLE, "nap", "random_nap", "thread", "thread")
_CHILDREN = ("child", "start")
_BRANCHES = ("gather", "gather", "race", "semaphore")
_LIMITS = ("wait_for", "wait_for_twice", "timeout", "poll")


class Instruction(msgspec.Struct, omit_defaults=True):
    kind: str
    parts: list[list["Instruction"]] = []  # the branches, or the child's plan
    seconds: float = 0.0
    is_fatal: bool = False  # its failure fails the run
    is_def: bool = False  # the function that it calls is a `def`
    goes_back: bool = False  # a workflow has `undo=True`, and a step calls `.once`


class Planner:
    """Code that blocks, in a `def` workflow or a thread, calls only `def` functions. Async code calls both kinds."""

    def __init__(self, chance: random.Random, goes_back: bool) -> None:
        self._goes_back = goes_back
        self._chance = chance
        # Each seed favours some kinds of instruction, since an even mix seldom puts the same few together.
        self._weights: dict[str, int] = defaultdict(lambda: chance.choice((1, 1, 3, 12)))
        self._share_of_simple = chance.choice((0.5, 0.7))
        self._share_of_defs = chance.choice((0, 0.3, 0.7))

    def job(self) -> Instruction:
        """What a caller asks for: a lone effect, or a workflow with its plan."""
        is_def = self._is_def()
        if self._chance.random() < 0.2:
            return Instruction(self._chance.choice(EFFECTS), is_def=is_def)
        past = [Instruction("age")] if is_def and self._chance.random() < 0.15 else []
        plan = past + self._plan(0, is_def)
        if self._goes_back and self._chance.random() < 0.5:  # a rewind to the step changes every later call
            plan = [Instruction("step", is_def=is_def), *plan, Instruction("judge", is_fatal=True, is_def=is_def)]
        while self._chance.random() < 0.25:
            plan.insert(self._chance.randint(0, len(plan)), Instruction("continue"))
        kind = "hurried" if self._chance.random() < 0.2 else "follow"
        return Instruction(kind, [plan], is_def=is_def, goes_back=self._may_go_back())

    def _plan(self, depth: int, blocks: bool) -> list[Instruction]:
        return [self._instruction(depth, blocks) for _ in range(self._chance.randint(1, 2 if depth else 6))]

    def _instruction(self, depth: int, blocks: bool) -> Instruction:
        chance = self._chance
        if depth == 2 or chance.random() < (0.85 if blocks else self._share_of_simple):
            return self._one_of(_SIMPLE if blocks else _SIMPLE_IN_ASYNC, blocks)
        made = self._one_of(_CHILDREN if blocks else (*_CHILDREN, *_BRANCHES, *_LIMITS), blocks)
        if made.kind in _CHILDREN:
            made.parts = [self._plan(depth + 1, made.is_def)]
        elif made.kind in _BRANCHES:
            made.parts = [self._plan(depth + 1, blocks) for _ in range(chance.randint(2, 3))]
        else:  # a second thread would rightly send the same effects again
            made.parts = [[self._one_of(_AWAITED if made.kind == "wait_for_twice" else (*_AWAITED, "thread"), blocks)]]
        return made

    def _one_of(self, kinds: Sequence[str], blocks: bool) -> Instruction:
        chance = self._chance
        seconds = round(chance.uniform(0, chance.choice((0.1, 1.5))), 3)
        [kind] = chance.choices(kinds, [self._weights[each] for each in kinds])
        made = Instruction(kind, [], seconds, chance.random() < 0.3, blocks or self._is_def(), self._may_go_back())
        if made.kind == "thread":  # only plain calls of effects are recorded there
            made.parts = [[self._one_of(EFFECTS, True) for _ in range(chance.randint(0, 2))]]
        return made

    def _may_go_back(self) -> bool:
        return self._goes_back and self._chance.random() < 0.35

    def _is_def(self) -> bool:
        return self._chance.random() < self._share_of_defs
