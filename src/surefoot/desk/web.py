"""The ASGI app: its routes, and how requests and errors cross the wire."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from surefoot.api.app import App
from surefoot.api.client import Client
from surefoot.core.errors import Error, Invalid, NotFound, StoreError
from surefoot.core.limits import check_tenant
from surefoot.desk import actions, going_back, lab, listing, pages, runs, streams
from surefoot.desk.auth import Auth, Identify
from surefoot.desk.feeds import Feeds, UpdatesAsk
from surefoot.desk.source import Ask, Json, Source
from surefoot.store.contract import Reader

A = TypeVar("A")
Endpoint = Callable[[Request, str], Awaitable[Response]]
Read = Callable[[Reader, Source, A], Json]

_STATUS_CODES = ((NotFound, 404), (Invalid, 400), (StoreError, 503), (Error, 409))


class Desk:
    """The inspector for an app's store, as an ASGI app. It works under any path prefix.

    With neither `token` nor `identify` it answers only this machine. `identify(request)` returns the name of the
    signed-in person, or None to refuse. `hosts` are further names that it may be reached by. With `tenant` it shows
    that tenant alone, and otherwise all.
    """

    def __init__(
        self,
        app: App,
        *,
        read_only: bool = False,
        tenant: str | None = None,
        token: str | None = None,
        identify: Identify | None = None,
        hosts: Iterable[str] = (),
    ) -> None:
        if not isinstance(app, App):
            raise Invalid(f"Desk takes a surefoot.App, but it was given a {type(app).__name__}. Try App(address).")
        self._source = Source(Client(app._place(), None if tenant is None else check_tenant(tenant)))
        self._auth = Auth(token, identify, hosts)
        self._read_only = read_only
        self._feeds = Feeds()
        self._router = Router(
            [
                Route("/", pages.serve_file),
                Route("/static/{name:path}", pages.serve_file),
                self._document("/api/runs", listing.RunsAsk, listing.RunsReader),
                self._document("/api/run", runs.RunRequest, lambda: runs.described),
                self._document("/api/run/resends", runs.RunRequest, lambda: actions.resends),
                self._guarded("/api/run/updates", self._updates),
                self._action("/api/run/resolve", actions.Resolve, actions.resolve),
                self._action("/api/run/signal", actions.Signal, actions.signal),
                self._action("/api/run/cancel", runs.RunRequest, actions.cancel),
                self._action("/api/run/retry", actions.Retry, actions.retry),
                self._document("/api/streams", streams.StreamsAsk, lambda: streams.listed),
                self._document("/api/stream", streams.StreamAsk, lambda: streams.at_revision),
                self._document("/api/stream/verify", streams.StreamRequest, lambda: streams.verification),
                self._action("/api/stream/compensate", streams.Compensate, streams.compensate),
                # What only the page draws. These are not public, so that the page can change.
                self._guarded("/view/desk", self._about),
                self._document("/view/overview", Ask, listing.OverviewReader),
                self._document("/view/runs/plan", actions.PlanAsk, lambda: actions.plan),
                self._action("/view/runs/act", actions.Many, actions.act_on_many),
                self._document("/view/run", runs.RunAsk, runs.RunReader),
                self._action("/view/run/recheck", runs.RunRequest, actions.recheck),
                self._document("/view/run/history", runs.RunRequest, lambda: runs.whole_history),
                self._document("/view/run/calls", runs.RunRequest, lambda: going_back.calls),
                self._document("/view/run/rewind/preview", going_back.RewindAsk, lambda: going_back.preview_rewind),
                self._action("/view/run/rewind", going_back.Rewind, going_back.rewind),
                self._document("/view/run/undo/preview", runs.RunRequest, lambda: going_back.preview_undo),
                self._action("/view/run/undo", going_back.Undo, going_back.undo_run),
                self._document("/view/stream", streams.StreamAsk, lambda: streams.for_page),
                self._document("/view/stream/changes", streams.Comparison, lambda: streams.compared),
                self._document("/view/stream/history", streams.StreamRequest, lambda: streams.whole_history),
                self._guarded("/view/lab", self._experiments),
                self._guarded("/view/lab/{name}", self._experiment),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(pages.safety_headers())
            await send(message)

        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        try:
            self._auth.check_request(Request(scope))
            # With "app" in its scope the router raises for a wrong path or method, so those are JSON too.
            await self._router({**scope, "app": scope.get("app", self)}, receive, send_safely)
        except (HTTPException, Error) as error:
            await _refusal(error)(scope, receive, send_safely)
        except ClientDisconnect:
            pass

    def _guarded(self, path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        async def admitted(request: Request) -> Response:
            by = await self._auth.authenticate(request)
            try:
                return await endpoint(request, by)
            except (HTTPException, Error) as error:  # answered here, so that a host app's handlers do not restyle it
                return _refusal(error)

        return Route(path, admitted, methods=[method])

    def _document(self, path: str, kind: type[A], make_reader: Callable[[], Read[A]]) -> Route:
        async def endpoint(request: Request, by: str) -> Response:
            ask, work = _parsed(request.query_params, kind), make_reader()

            def read() -> Awaitable[Json]:
                return self._source.home.aread(lambda reader: work(reader, self._source, ask))

            if "text/event-stream" in request.headers.get("accept", ""):
                return await self._feeds.of_document(read)
            return _json(await read())

        return self._guarded(path, endpoint)

    def _action(self, path: str, kind: type[A], act: Callable[[Source, A, str], Awaitable[Json | None]]) -> Route:
        async def endpoint(request: Request, by: str) -> Response:
            if self._read_only:
                raise HTTPException(403, "This desk is read-only.")
            more = await act(self._source, await _body(request, kind, self._source.home.max_value_bytes), by)
            return _json({"ok": True} | (more or {}))

        return self._guarded(path, endpoint, "POST")

    async def _about(self, request: Request, by: str) -> Response:
        store = await self._source.home.aread(lambda reader: listing.store_name(self._source))
        return _json(
            {
                "store": store,
                "store_id": self._source.home.store_id,
                "read_only": self._read_only,
                "tenant": self._source.only_tenant,
            }
        )

    async def _updates(self, request: Request, by: str) -> Response:
        resumed = {"after": cursor} if (cursor := request.headers.get("last-event-id")) else {}
        return await self._feeds.of_updates(self._source, _parsed({**request.query_params, **resumed}, UpdatesAsk))

    async def _experiments(self, request: Request, by: str) -> Response:
        return _json({"experiments": lab.catalogue()})

    async def _experiment(self, request: Request, by: str) -> Response:
        experiment = lab.find(request.path_params["name"])
        return _json(await asyncio.to_thread(experiment.perform, request.query_params))


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    all_headers = {"cache-control": "no-store", **(headers or {})}
    return Response(msgspec.json.encode(content), status, all_headers, "application/json")


def _refusal(error: HTTPException | Error) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": "Refused", "message": error.detail}, error.status_code, error.headers)
    status = next(code for kind, code in _STATUS_CODES if isinstance(error, kind))
    return _json({"error": type(error).__name__, "message": str(error)}, status)


def _parsed(parameters: Mapping[str, str], kind: type[A]) -> A:
    try:
        return msgspec.convert(dict(parameters), kind, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"The query is wrong: {error}.") from None


async def _body(request: Request, kind: type[A], limit: int) -> A:
    # A form on another site cannot send this type without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the action as application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit + 65536:
            raise HTTPException(413, f"The request is over the limit of {limit:,} bytes for a value.")
    try:
        return msgspec.json.decode(bytes(body), type=kind)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"The request's body is wrong: {error}.") from None
