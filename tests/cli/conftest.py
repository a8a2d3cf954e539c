import json
import subprocess
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import surefoot
from surefoot.cli import main
from tests.support.programs import PATIENCE, eventually, is_suspended


class Said(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(store, capsys, monkeypatch, tmp_path):
    """Runs the command in this process, on the test's store. Each call opens the store afresh, with no user code."""
    monkeypatch.setenv("SUREFOOT_STORE", store)
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Said(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def paste(cli):
    """Runs the one printed command that holds some text, as a real shell splits it."""

    def run(output, text):
        [line] = [line for line in output.splitlines() if line.startswith("  surefoot ") and text in line]
        script = f"surefoot() {{ printf '%s\\0' \"$@\"; }}\n{line}"
        words = subprocess.run(["bash", "-c", script], capture_output=True, timeout=PATIENCE, check=True).stdout
        return cli(*words.decode().split("\0")[:-1])

    return run


@pytest.fixture
def shop(app):
    """Workflows, and ways to bring their runs to the states that need a person."""
    shop = SimpleNamespace(sent=[], drops_reply=True, complaint="the reply was lost")

    @app.step(name="draft")
    def draft(order: str) -> str:
        return f"Sorry about {order}"

    @app.effect(name="refund")
    def refund(order: str, cents: int) -> dict:
        shop.sent.append(surefoot.current().key)
        if shop.drops_reply:
            raise ConnectionError(shop.complaint)
        return {"id": "r-1"}

    @app.workflow(name="support")
    def support(order: str) -> object:
        draft(order)
        return refund(order, 1200)

    @app.workflow(name="ask")
    def ask(name: str, is_yes_or_no: bool = True) -> object:
        return surefoot.wait(name, bool if is_yes_or_no else dict, details={"about": name}, timeout=3600)

    def park(id="ticket", order="order-7"):
        with pytest.raises(surefoot.OutcomeUnknown):
            support.run(id, order)

    def carry(handle, until="waiting"):
        with app.worker():
            eventually(lambda: is_suspended(handle) if until == "waiting" else handle.status() == until)
        return handle

    vars(shop).update(draft=draft, refund=refund, support=support, ask=ask, park=park, carry=carry)
    return shop
