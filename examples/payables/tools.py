"""What the model may do. Reads are steps, and the payment and the email are effects."""

import functools
import json
import os
import smtplib
import ssl
from email.message import EmailMessage

import stripe
from pydantic import BaseModel, ValidationError

import surefoot
from surefoot.integrations.http import transient

app = surefoot.App()
DAY = 24 * 3600

# Your accounting system goes here.
VENDOR = {"vendor": "Lindgren Paper", "email": "billing@lindgren.example", "account": "acct_lindgren"}
INVOICES = {
    "INV-1001": VENDOR | {"order": "PO-501", "cents": 125_000},
    "INV-1002": VENDOR | {"order": "PO-502", "cents": 98_000},
}
ORDERS = {"PO-501": {"item": "copier paper", "cents": 125_000}, "PO-502": {"item": "envelopes", "cents": 89_000}}


@app.step
def read_invoice(invoice: str) -> dict:
    return INVOICES.get(invoice, {"error": f"There is no invoice {invoice}."})


@app.step
def read_order(order: str) -> dict:
    return ORDERS.get(order, {"error": f"There is no purchase order {order}."})


# The payment

stripe.enable_telemetry = False
app.codec(
    stripe.Transfer, encode=stripe.Transfer.to_dict, decode=lambda data: stripe.Transfer.construct_from(data, None)
)

DECLINED = (stripe.CardError, stripe.InvalidRequestError)  # Stripe may keep this answer under the key
TURNED_AWAY = (stripe.RateLimitError, stripe.AuthenticationError, stripe.PermissionError)


@functools.cache
def bank() -> stripe.StripeClient:
    address = {"api": os.environ.get("STRIPE_API_BASE", stripe.DEFAULT_API_BASE)}
    return stripe.StripeClient(os.environ["STRIPE_API_KEY"], base_addresses=address, max_network_retries=0)


@app.effect(
    id=lambda invoice, **_: f"pay:{invoice}",  # one payment for an invoice, whichever run asks
    dedupe_window=DAY,
    not_applied=TURNED_AWAY,
    declined=DECLINED,
    retries=5,
    retry_if=transient,
)
def pay(invoice: str, account: str, cents: int) -> stripe.Transfer:
    key = surefoot.current().key
    transfer = {"amount": cents, "currency": "usd", "destination": account, "transfer_group": invoice}
    return bank().v1.transfers.create(transfer | {"metadata": {"surefoot_key": key}}, {"idempotency_key": key})


@pay.lookup
def find_payment(invoice: str, account: str, cents: int) -> stripe.Transfer | None:
    """Stripe repeats a 500 for as long as it keeps the key, so only asking can settle one."""
    transfers = bank().v1.transfers.list({"transfer_group": invoice}).auto_paging_iter()
    key = surefoot.current().key
    return next((each for each in transfers if each.metadata.to_dict().get("surefoot_key") == key), None)


def pay_invoice(invoice: str) -> dict:
    """Workflow code. The amount and the account come from the books, never from the model."""
    if "error" in (bill := read_invoice(invoice)):
        return bill
    if bill["cents"] > read_order(bill["order"]).get("cents", 0):
        return {"error": "The invoice is for more than its purchase order."}
    details = {"invoice": invoice, "vendor": bill["vendor"], "cents": bill["cents"]}
    try:
        if not surefoot.approval("pay", details=details, timeout=7 * DAY):
            return {"error": "The payment was not approved."}
    except TimeoutError:
        return {"error": "Nobody approved the payment in time."}
    try:
        transfer = pay(invoice, bill["account"], bill["cents"])
    except DECLINED as error:
        return {"error": f"Stripe declined the payment: {error.user_message}"}
    return {"transfer": transfer.id}


# The email. Mail servers have no keys, so a lost reply parks the run for a person.


@app.effect(retries=2)
def send_email(to: str, subject: str, body: str) -> str:
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = os.environ["SMTP_FROM"], to, subject
    message["Message-ID"] = f"<{surefoot.current().key}@payables.example>"
    message.set_content(body)
    try:
        smtp = smtplib.SMTP(os.environ["SMTP_HOST"], local_hostname="localhost", timeout=30)
        if user := os.environ.get("SMTP_USER"):
            smtp.starttls(context=ssl.create_default_context())
            smtp.login(user, os.environ["SMTP_PASSWORD"])
    except OSError as error:
        raise surefoot.NotApplied(f"No session with the mail server: {error}") from error
    try:
        smtp.send_message(message)
    except (smtplib.SMTPRecipientsRefused, smtplib.SMTPResponseException) as error:
        if 400 <= getattr(error, "smtp_code", 550) < 600:  # any other is a garbled reply
            raise surefoot.NotApplied(f"The mail server refused it: {error}") from error
        raise
    finally:
        smtp.close()
    return str(message["Message-ID"])


def email_vendor(invoice: str, body: str) -> dict:
    if "error" in (bill := read_invoice(invoice)):
        return bill
    try:
        return {"message": send_email(bill["email"], f"Invoice {invoice}", body)}
    except surefoot.NotApplied as error:
        return {"error": str(error)}


# The tools as the model sees them


class Invoice(BaseModel):
    invoice: str


class Order(BaseModel):
    order: str


class Email(Invoice):
    body: str


TOOLS = {
    "read_invoice": (read_invoice, Invoice, "An invoice's vendor, purchase order and amount in cents."),
    "read_order": (read_order, Order, "What a purchase order was for, and its amount in cents."),
    "pay_invoice": (pay_invoice, Invoice, "Pay an invoice in full. A person must approve it."),
    "email_vendor": (email_vendor, Email, "Email the vendor who sent an invoice."),
}
INSTRUCTIONS = (
    "You work in accounts payable. Compare each invoice with its purchase order, and pay it if they match. "
    "Then email the vendor the outcome, and report it in a sentence."
)
MOST_TURNS = 12


def use_tool(name: str, arguments: str) -> str:
    """JSON in and out. A model's mistakes go back to the model; an unknown outcome never does."""
    if name not in TOOLS:
        return json.dumps({"error": f"There is no tool {name}."})
    tool, shape, _ = TOOLS[name]
    try:
        checked = shape.model_validate_json(arguments)
    except ValidationError:
        return json.dumps({"error": f"{name} takes a JSON object with {', '.join(shape.model_fields)}."})
    return json.dumps(tool(**checked.model_dump()))
