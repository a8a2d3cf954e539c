"""An accounts-payable agent. Kill it at any point, and run the same command again.

python examples/payables/agent.py ["Please handle INV-1001."] [--id RUN] [--yes | --no]
"""

import argparse
import os
import shlex
import sys
import threading

import mocks
from tools import app

import surefoot

mocks.stand_in(live=os.environ.get("PAYABLES_LIVE", ""))

match os.environ.get("PAYABLES_SDK", "anthropic"):
    case "anthropic":
        from on_anthropic import converse
    case "openai":
        from on_openai import converse
    case other:
        sys.exit(f"PAYABLES_SDK must be anthropic or openai, but it is {other!r}.")


@app.workflow
def payables(request: str) -> str:
    return converse(request)


def attend(run: surefoot.Handle, answer: bool | None) -> None:
    """Shows the model's words as they come, and gives `answer` to each approval, or says how to give one."""
    for update in run.watch():
        if update.kind == "emit":
            print(update.data, end="", file=sys.stderr, flush=True)
        elif update.kind == "result" and update.name.startswith("ask_"):
            print(file=sys.stderr)
        elif update.kind == "waiting":
            for pending in filter(lambda each: each.kind == "wait", run.pending()):
                if answer is None:
                    command = shlex.join(["surefoot", "approve", run.id, pending.id])
                    print(f"Pay {pending.details}? In another terminal, run: {command}", file=sys.stderr)
                else:
                    run.signal(pending.id, answer, by="agent.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Handle one request to accounts payable.")
    parser.add_argument("request", nargs="?", default="Please handle INV-1001.")
    parser.add_argument("--id", default="request-1", help="the run's id; a new request needs a new one")
    answers = parser.add_mutually_exclusive_group()
    answers.add_argument("--yes", dest="answer", action="store_const", const=True, help="approve every payment")
    answers.add_argument("--no", dest="answer", action="store_const", const=False, help="reject every payment")
    options = parser.parse_args()
    try:
        run = payables.start(options.id, options.request)
        attending = threading.Thread(target=attend, args=(run, options.answer), daemon=True)
        attending.start()
        result = payables.run(options.id, options.request)
    except surefoot.Error as error:
        sys.exit(str(error))
    attending.join()
    print(result)
