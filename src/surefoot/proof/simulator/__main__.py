"""python -m surefoot.proof.simulator"""

import itertools
import random
import time
from collections import Counter
from typing import Annotated

import typer

from surefoot.proof.simulator import simulate


def main(
    seed: Annotated[int | None, typer.Option(min=0, help="Run this seed alone.")] = None,
    start: Annotated[int | None, typer.Option(min=0, help="The first seed. Default: a random one.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Stop after this many seeds.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long.")] = 300,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Do not stop at the first failure.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Print every fault, call and stored event.")] = False,
) -> None:
    """Simulate one seed after another. Exit 1 if any breaks a rule."""
    first = seed if seed is not None else start if start is not None else random.randrange(10**9)
    until, failed, counts = time.monotonic() + seconds, list[int](), Counter[str]()
    for current in itertools.islice(itertools.count(first), 1 if seed is not None else seeds):
        try:
            outcome = simulate(current)
        except BaseException:
            print(f"Stopped in seed {current}.")
            raise
        counts += outcome.counts
        if trace:
            print("\n".join(outcome.trace))
        if outcome.violations:
            failed.append(current)
            print(outcome, flush=True)
        if (failed and not keep_going) or time.monotonic() > until:
            break
    print(", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()) if "." not in kind))
    print(f"Seeds {first} to {current}: {len(failed)} failed.", *failed)
    raise typer.Exit(1 if failed else 0)


if __name__ == "__main__":
    typer.run(main)
