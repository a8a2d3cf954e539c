"""A step with and without `isolate=True`, in turns in one run. The subprocess imports this module."""

import contextlib
import time

import surefoot

CALLS = 200

app = surefoot.App()


def echo(number: int) -> int:
    return number


plain = app.step(name="plain")(echo)
isolated = app.step(name="isolated", isolate=True)(echo)


def seconds(step, number):
    started = time.perf_counter()
    step(number)
    return time.perf_counter() - started


@app.workflow
def compare() -> list[float]:
    isolated(-1)
    return [1000 * (seconds(isolated, number) - seconds(plain, number)) for number in range(CALLS)]


def added_milliseconds(store):
    with contextlib.closing(app), app.using(store=store):
        return compare.run("compare")
