"""A program written against the release, with every kind of call and value. It uses only the public API.

The outside world is the file named by LEDGER, one JSON line for each thing that happened there.
"""

import asyncio
import collections
import contextlib
import enum
import json
import os
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic

import surefoot

LEDGER = os.environ["LEDGER"]
TOKEN = pydantic.SecretStr("sk-never-stored")
MEETING = datetime(2026, 3, 28, 10, tzinfo=ZoneInfo("Europe/Berlin"))
AWKWARD = [b"\xff", 2**80, float("inf"), "\ud800", {1: "one", "$bytes": "no tag"}]

observers = []
app = surefoot.App(lease=600, observers=[lambda update: [observe(update) for observe in observers]])
totals, audit = app.state("totals"), app.stream("audit")


class Currency(enum.Enum):
    EUR = "eur"


@dataclass
class Line:
    sku: str
    count: int = 1
    tags: list[str] = field(default_factory=list)


class Card(msgspec.Struct, tag="card", rename="camel"):
    last_digits: str
    brand: str = "visa"


class Order(pydantic.BaseModel):
    id: int
    lines: list[Line]
    due: datetime
    note: str = ""
    extras: dict[str, int] = pydantic.Field(default_factory=dict)


@dataclass
class Quote:
    price: Decimal
    currency: Currency
    card: Card
    reference: UUID
    days: tuple[date, timedelta]
    sizes: frozenset[int]
    recent: collections.deque[int]
    path: PurePosixPath


class Declined(Exception):
    pass


ORDER = Order(id=7, lines=[Line("a"), Line("b", 2, ["cold"])], due=MEETING)


def plain(value):
    """A value with its types, as JSON. Of a zoned time the release keeps only the offset."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Order):
        return {"Order": plain(dict(value)), "set": sorted(value.model_fields_set)}
    if isinstance(value, dict):
        return {ascii(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if type(value) is list else ascii(value)


def write(tenant, what, **facts):
    with open(LEDGER, "a") as ledger:
        ledger.write(json.dumps({"tenant": tenant, "what": what, **facts}) + "\n")


def note(what, name, *arguments):
    now = surefoot.current()
    write(now.tenant, what, name=name, run=now.run_id, key=now.key, arguments=plain(list(arguments)))


def is_applied(key):
    with open(LEDGER) as ledger:
        return any(json.loads(line)["what"] == "applied" for line in ledger if key in line)


def provider(name, *arguments, dedupes=False):
    note("repeated" if dedupes and is_applied(surefoot.current().key) else "applied", name, *arguments)
    return f"{name} receipt"


@app.step
def quote(order: Order, awkward: list, rush: bool = False, token: pydantic.SecretStr = TOKEN) -> Quote:
    note("step", "quote", order, awkward, rush, token.get_secret_value())
    days = (date(2026, 1, 2), timedelta(1, 2.5))
    recent = collections.deque([1, 2])
    return Quote(
        Decimal("12.50"), Currency.EUR, Card("42"), UUID(int=1), days, frozenset({9, 10}), recent, PurePosixPath("a/b")
    )


@app.step
def amend(order: Order, *notes: str, **extras: int) -> Order:
    note("step", "amend", order, notes, extras)
    return order.model_copy(update={"extras": extras})


@app.step(retries=1, backoff=0, raises=(Declined,))
def check(at: datetime, reference: UUID):
    raise Declined("no credit", 402)


@app.step
async def think(about: str) -> str:
    note("step", "think", about)
    return about.upper()


@app.step
async def hang(about: str) -> None:
    await asyncio.Event().wait()


@app.effect(dedupe_window=24 * 3600, ignore=("token",))
def pay(order: Order, quote: Quote, token: pydantic.SecretStr, reason: str = "invoice") -> str:
    return provider("pay", order, quote, token.get_secret_value(), reason, dedupes=True)


@app.effect
def book(line: Line, at: datetime) -> str:
    return provider("book", line, at)


@book.lookup(settle=0)
def find_booking(line: Line, at: datetime) -> str:
    if is_applied(surefoot.current().key):
        return "book receipt"
    raise surefoot.NotApplied


@app.effect
def email(text: str) -> str:
    return provider("email", text)


@app.effect(id=lambda line, **_: f"ship {line.sku}")
def ship(line: Line, card: Card) -> str:
    return provider("ship", line, card)


@app.effect(retries=1, backoff=0, not_applied=(Declined,))
def charge(cents: int) -> str:
    raise Declined("insufficient funds")


@app.effect(ignore=("gate",), dedupe_window=24 * 3600)
async def courier(parcel: str, gate: asyncio.Event) -> str:
    await gate.wait()
    return provider("courier", parcel, dedupes=True)


@app.projection(initial=0)
def entries(count: int, event: surefoot.Event) -> int:
    return count + 1


@app.workflow
def notify(parent: str, line: Line, urgent: bool = False) -> Line:
    app.get(parent).signal("notified", line)
    return Line(email("from the child"), line.count)


@app.workflow
async def review(line: Line) -> str:
    await asyncio.sleep(0.001)
    return await think(line.sku)


@app.workflow
def settle(order: Order, awkward: list, copies: int = 2) -> list:
    quoted = quote(order, awkward, rush=False)
    amended = amend(order, "first", weight=3)
    seen = [quoted, amended, surefoot.patched("first")]
    try:
        check(surefoot.now(), surefoot.uuid())
    except Declined as error:
        seen.append(error.args)
    seen += [pay(amended, quoted, TOKEN), book(Line("a"), MEETING)]
    seen += [email("twice") for _ in range(copies)]
    with contextlib.suppress(Declined):
        charge(5)
    seen += [ship(Line("s"), quoted.card), notify.run("child", "run", Line("c"))]
    seen += [surefoot.wait("notified", Line), surefoot.wait("approve", bool, details=order)]
    with contextlib.suppress(TimeoutError):
        surefoot.wait("never", timeout=0.001)
    surefoot.sleep(0.001)
    seen += [totals.add("paid", 5), totals.update(lambda value: {"line": Line("t")}), totals.read().value]
    seen += [audit.append("settled", awkward), audit.project(entries).value]
    return plain(seen)


@app.workflow
async def settle_async(order: Order, awkward: list) -> list:
    async def branch(about):
        await asyncio.sleep(0.001)
        return await asyncio.wait_for(think(about), 600)

    quoted, *seen = await asyncio.gather(quote.aio(order, awkward), branch("left"), branch("right"))
    seen += await asyncio.gather(pay.aio(order, quoted, TOKEN), book.aio(Line("a"), order.due))

    gate = asyncio.Event()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(courier("parcel", gate), 0.01)
    gate.set()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await hang("timed out")
    loser = asyncio.create_task(hang("cancelled"))
    seen.append(await think("winner"))
    loser.cancel()
    await asyncio.gather(loser, return_exceptions=True)
    seen.append(await courier("parcel", gate))  # takes up the call that timed out

    try:
        seen.append(await asyncio.to_thread(email, "from a thread"))
    except surefoot.NoRun:
        seen.append("refused in a thread")
    await review.start("child", Line("c"))
    seen += [await email.aio.once("receipt", "once"), await review.run("child", Line("c"))]
    seen.append(await surefoot.aio.wait("approve", bool, timeout=3600))
    await surefoot.aio.sleep(0.001)
    seen.append(await totals.aio.add("paid", 5))
    return plain([quoted, *seen])
