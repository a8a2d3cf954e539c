"""Random workflows, as data. `agent` interprets them."""

import random

import msgspec

EFFECTS = ("plain", "keyed", "looked_up")
_SIMPLE = (*EFFECTS, *EFFECTS, "step", "step", "step", "once", "sleep", "wait", "now", "add")
_COMPOUND = ("gather", "gather", "race", "wait_for", "wait_for_twice", "child", "start")


class Instruction(msgspec.Struct):
    kind: str
    parts: list[list["Instruction"]] = []  # the branches, or the child's plan
    seconds: float = 0.0
    is_fatal: bool = False  # its failure fails the run


def random_plan(chance: random.Random, depth: int = 0) -> list[Instruction]:
    return [_instruction(chance, depth) for _ in range(chance.randint(1, 2 if depth else 6))]


def _instruction(chance: random.Random, depth: int) -> Instruction:
    seconds, is_fatal = round(chance.uniform(0, chance.choice((0.1, 1.5))), 3), chance.random() < 0.3
    if depth == 2 or chance.random() < 0.65:
        return Instruction(chance.choice(_SIMPLE), [], seconds, is_fatal)
    kind = chance.choice(_COMPOUND)
    if kind.startswith("wait_for"):
        return Instruction(kind, [[Instruction(chance.choice((*EFFECTS, "step", "once", "wait")), [], 1.0)]], seconds)
    branches = chance.randint(2, 3) if kind in ("gather", "race") else 1
    return Instruction(kind, [random_plan(chance, depth + 1) for _ in range(branches)], seconds, is_fatal)
