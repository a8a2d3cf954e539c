"""The support agent behind FastAPI, with its worker in the same process. Kill it at any point and start it again.

python examples/support_agent/web.py [--endpoint URL --model NAME]
"""

import argparse
import contextlib
import json
import socket
from pathlib import Path
from typing import Annotated

import uvicorn
from agent import app, configure, support
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import StrictBool

import surefoot

HOST = "127.0.0.1"
STATUS_CODES = {surefoot.NotFound: 404, surefoot.Conflict: 409, surefoot.Invalid: 422}


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI):
    async with app.worker():
        yield


api = FastAPI(lifespan=lifespan)
api.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])


@api.exception_handler(surefoot.Error)
async def refuse(_: Request, error: surefoot.Error) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS_CODES.get(type(error), 503))


async def find_ticket(shop: str, id: str) -> surefoot.Handle:
    """Each shop is a tenant. This example has no sign-in; a real service would take the shop from that, not the URL."""
    with app.using(tenant=shop):
        return await support.aio.get(id)


Ticket = Annotated[surefoot.Handle, Depends(find_ticket)]


@api.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@api.put("/shops/{shop}/tickets/{id}", status_code=202)
async def open_ticket(shop: str, id: str, message: Annotated[str, Body(embed=True, max_length=10_000)]) -> None:
    """The caller chooses the id, so sending the request twice opens one ticket."""
    with app.using(tenant=shop):
        await support.start(id, message)


@api.get("/shops/{shop}/tickets/{id}")
async def read_ticket(ticket: Ticket) -> dict:
    status, pending = await ticket.aio.status(), await ticket.aio.pending()
    return {
        "status": status,
        "approvals": [{"id": each.id} | each.details for each in pending if each.kind == "wait"],
        "answer": await ticket.aio.result() if status == "succeeded" else None,
    }


@api.post("/shops/{shop}/tickets/{id}/approvals", status_code=204)
async def answer(ticket: Ticket, approval: Annotated[str, Body()], approved: Annotated[StrictBool, Body()]) -> None:
    if approval not in [each.id for each in await ticket.aio.pending() if each.kind == "wait"]:
        raise surefoot.Conflict("That approval is not open.")  # as a signal, it would be kept for the next refund
    await ticket.aio.signal(approval, approved, by="the web page")


@api.delete("/shops/{shop}/tickets/{id}", status_code=204)
async def cancel(ticket: Ticket) -> None:
    await ticket.aio.cancel(by="the web page")


@api.get("/shops/{shop}/tickets/{id}/feed")
async def feed(ticket: Ticket, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    """Server-sent events. A browser that loses the connection asks again from the last cursor that it saw."""

    async def events():
        async for update in ticket.aio.watch(after=last_event_id):
            fields = ("kind", "status", "name", "call", "attempt", "message", "done", "total", "data")
            yield f"id: {update.cursor}\ndata: {json.dumps({name: getattr(update, name) for name in fields})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve the support agent.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    port = configure(parser, pace=0.4).port
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port} ({error}); choose another with --port")
    print(f"Open http://{HOST}:{listener.getsockname()[1]}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):  # open feeds never end by themselves, hence the timeout
        uvicorn.Server(uvicorn.Config(api, log_level="warning", timeout_graceful_shutdown=1)).run([listener])
