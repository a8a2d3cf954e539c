"""How long a program takes to start, and to get back to work after SIGKILL. As a script, it is that program."""

import signal
import subprocess
import sys
import time

FINISHED_STEPS = 20


def import_seconds():
    code = "import time; started = time.perf_counter(); import surefoot; print(time.perf_counter() - started)"
    return float(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout)


def resume_seconds(store, id):
    """From launching the program again until the step that it was killed in has started again."""
    command = [sys.executable, "-m", "benchmarks.restart", str(store), id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        while int(first.stdout.readline()) < FINISHED_STEPS:
            pass
        first.send_signal(signal.SIGKILL)
        first.wait()
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        number = int(second.stdout.readline())
        elapsed = time.perf_counter() - started
    if number != FINISHED_STEPS or second.returncode:
        raise RuntimeError(f"The rerun began at step {number} and exited with {second.returncode}.")
    return elapsed


def main(store, id):
    import surefoot

    app = surefoot.App(store)

    @app.step
    def call(number: int) -> None:
        print(number, flush=True)
        if number == FINISHED_STEPS:
            sys.stdin.read()

    @app.workflow
    def agent() -> None:
        for number in range(FINISHED_STEPS + 1):
            call(number)

    agent.run(id)


if __name__ == "__main__":
    main(*sys.argv[1:])
