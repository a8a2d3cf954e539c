"""Hands each night's due invoices to the agent.

surefoot worker examples/payables/nightly.py
"""

from datetime import datetime

from agent import app, payables
from tools import INVOICES


@app.step
def due_invoices(at: datetime) -> dict[str, str]:
    """The vendor of each. Ask your accounting system here."""
    return {invoice: bill["vendor"] for invoice, bill in INVOICES.items()}


@app.schedule("0 2 * * *", zone="Europe/Berlin")
@app.workflow
def nightly(at: datetime) -> None:
    for invoice, vendor in due_invoices(at).items():
        with app.using(labels={"vendor": vendor}, priority=-1):  # behind what people ask for
            payables.start(f"due/{invoice}", f"Please handle {invoice}.")  # a later night finds the same run
