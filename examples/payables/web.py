"""The agent behind FastAPI, with its worker in the same process. Kill it at any point and start it again.

python examples/payables/web.py [--port N]
"""

import argparse
import contextlib
import json
import socket
from pathlib import Path
from typing import Annotated

import uvicorn
from agent import app, payables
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


async def find_run(company: str, id: str) -> surefoot.Handle:
    """Each company is a tenant. A real service would take it from its sign-in, not from the URL."""
    with app.using(tenant=company):
        return await payables.aio.get(id)


Run = Annotated[surefoot.Handle, Depends(find_run)]


@api.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@api.put("/companies/{company}/requests/{id}", status_code=202)
async def submit(company: str, id: str, message: Annotated[str, Body(embed=True, max_length=10_000)]) -> None:
    """The caller chooses the id, so sending the request twice starts one run."""
    with app.using(tenant=company):
        await payables.aio.start(id, message)


@api.get("/companies/{company}/requests/{id}")
async def read(run: Run) -> dict:
    status, pending = await run.aio.status(), await run.aio.pending()
    return {
        "status": status,
        "approvals": [{"id": each.id} | each.details for each in pending if each.kind == "wait"],
        "answer": await run.aio.result() if status == "succeeded" else None,
    }


@api.post("/companies/{company}/requests/{id}/approvals", status_code=204)
async def answer(run: Run, approval: Annotated[str, Body()], approved: Annotated[StrictBool, Body()]) -> None:
    """An approval is answered by its id, so a second click cannot approve the next payment."""
    await run.aio.signal(approval, approved, by="the web page")


@api.delete("/companies/{company}/requests/{id}", status_code=204)
async def cancel(run: Run) -> None:
    await run.aio.cancel(by="the web page")


@api.get("/companies/{company}/requests/{id}/feed")
async def feed(run: Run, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    """Server-sent events. A browser that loses the connection asks again from the last cursor that it saw."""

    async def events():
        async for update in run.aio.watch(after=last_event_id):
            fields = ("kind", "status", "name", "call", "attempt", "message", "data")
            yield f"id: {update.cursor}\ndata: {json.dumps({name: getattr(update, name) for name in fields})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve the accounts-payable agent.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    port = parser.parse_args().port
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port} ({error}); choose another with --port")
    print(f"Open http://{HOST}:{listener.getsockname()[1]}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):  # open feeds never end by themselves, hence the timeout
        uvicorn.Server(uvicorn.Config(api, log_level="warning", timeout_graceful_shutdown=1)).run([listener])
