"""A support agent: a tool loop in which model calls and reads are steps, and the refund and the email are effects.

web.py serves it, and batch.py runs one ticket with nobody watching.
"""

import argparse
import asyncio
import json
import os
from types import SimpleNamespace

import httpx
from models import OpenAICompatible, Scripted
from pydantic import BaseModel, PositiveInt, ValidationError

import surefoot

app = surefoot.App()
settings = SimpleNamespace(model=Scripted(0), pace=0.0)

INSTRUCTIONS = "You handle a shop's support tickets. Check the facts, refund lost orders, and email the customer."
ORDERS = {"order-7": {"item": "teapot", "cents": 1200}, "order-8": {"item": "kettle", "cents": 4500}}
MOST_TURNS = 12


def configure(parser: argparse.ArgumentParser, pace: float) -> argparse.Namespace:
    """`pace` slows the stand-ins down, so that there is something to watch."""
    parser.add_argument("--endpoint", metavar="URL", help="an OpenAI-compatible base URL; default: a scripted model")
    parser.add_argument("--model", metavar="NAME", help="the model to ask for there")
    options = parser.parse_args()
    if bool(options.endpoint) != bool(options.model):
        parser.error("--endpoint and --model go together")
    settings.pace = pace
    settings.model = OpenAICompatible(options.endpoint, options.model) if options.endpoint else Scripted(pace)
    return options


# Steps are safe to do again.


@app.step(retries=2, deadline=60, on_stall="retry")
async def think(messages: list[dict]) -> dict:
    tools = [
        {"type": "function", "function": {"name": name, "description": use, "parameters": shape.model_json_schema()}}
        for name, (_, shape, use) in TOOLS.items()
    ]
    return await settings.model(messages, tools)


@app.step
async def look_up_order(order: str) -> dict:
    return ORDERS.get(order, {"error": f"There is no {order}."})


@app.step(deadline=15, on_stall="retry")
async def track_parcel(order: str) -> dict:
    for done, place in enumerate(("the warehouse", "the carrier", "the depot"), 1):
        await asyncio.sleep(settings.pace)
        surefoot.progress(f"asked {place}", done=done, total=3)
    return {"order": order, "parcel": "lost"}


# Effects change the world. They go to SUREFOOT_PROVIDER_URL, and without it are only printed.


async def provider(method: str, path: str, **request: object) -> dict | None:
    if not (url := os.environ.get("SUREFOOT_PROVIDER_URL")):
        print(f"Pretending to {method} {path} {request.get('json', '')}", flush=True)
        return {"id": "pretended"} if method == "POST" else None
    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
        response = await client.request(method, path, headers={"Idempotency-Key": surefoot.current().key}, **request)
    return response.raise_for_status().json()


@app.effect(not_applied=httpx.ConnectError, retries=2)
async def refund(order: str, cents: int) -> dict:
    return await provider("POST", "/refunds", json={"shop": surefoot.current().tenant, "order": order, "cents": cents})


@refund.lookup
async def find_refund(order: str, cents: int) -> dict | None:
    """After a crash, a refund that is found is adopted. Not finding it proves nothing, so a person is asked."""
    return await provider("GET", "/refunds", params={"key": surefoot.current().key})


@app.effect(not_applied=httpx.ConnectError, retries=2)
async def email_customer(order: str, body: str) -> dict:
    return await provider("POST", "/emails", json={"shop": surefoot.current().tenant, "order": order, "body": body})


# The rest is workflow code. After a crash it runs again, and finished calls are answered from the log.


async def refund_if_approved(order: str, cents: int) -> dict:
    if cents > (await look_up_order(order)).get("cents", 0):
        return {"error": "That is more than was paid."}
    try:
        approved = await surefoot.aio.wait("refund", bool, details={"order": order, "cents": cents}, timeout=86400)
    except TimeoutError:
        approved = False
    return await refund(order, cents) if approved else {"error": "The refund was not approved."}


class Order(BaseModel):
    order: str


class Refund(Order):
    cents: PositiveInt


class Email(Order):
    body: str


TOOLS = {
    "look_up_order": (look_up_order, Order, "What was bought, and its price in cents."),
    "track_parcel": (track_parcel, Order, "Where the order's parcel is."),
    "refund": (refund_if_approved, Refund, "Refund an order. A person must approve it."),
    "email_customer": (email_customer, Email, "Email the customer who placed the order."),
}


async def use_tool(name: str, arguments: str) -> object:
    """A model's mistakes go back to the model."""
    if name not in TOOLS:
        return {"error": f"There is no tool {name}."}
    tool, shape, _ = TOOLS[name]
    try:
        checked = shape.model_validate_json(arguments)
    except ValidationError:
        return {"error": f"{name} takes a JSON object with {', '.join(shape.model_fields)}. See its schema."}
    return await tool(**checked.model_dump()) or {"done": True}  # None: a person settled it without a result


@app.workflow
async def support(ticket: str) -> str:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ticket}]
    for _ in range(MOST_TURNS):
        messages.append(reply := await think(messages))
        if not (calls := reply.get("tool_calls")):
            return reply["content"]
        results = await asyncio.gather(*(use_tool(c["function"]["name"], c["function"]["arguments"]) for c in calls))
        for call, result in zip(calls, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    raise RuntimeError(f"The model had not finished after {MOST_TURNS} turns.")
