"""`surefoot desk`."""

import contextlib
from typing import Annotated

import typer

from surefoot.api.app import App
from surefoot.api.client import Client
from surefoot.api.loading import load_app
from surefoot.cli.common import StoreOption, console, printable, warn
from surefoot.core.errors import Invalid


def desk(
    target: Annotated[
        str | None, typer.Argument(metavar="MODULE:APP", help="Your app, to check results against its types.")
    ] = None,
    store: StoreOption = None,
    tenant: Annotated[
        str | None, typer.Option("--tenant", metavar="NAME", help="Show this tenant alone. Default: all.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Default: 7433, or else a free one.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="SUREFOOT_DESK_TOKEN", metavar="SECRET", help="A secret that every caller must give."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further host name to answer to.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Disable every action.")] = False,
    worker: Annotated[bool, typer.Option("--worker", help="Also run a worker for MODULE:APP.")] = False,
) -> None:
    """Inspect and settle runs in a browser."""
    from surefoot.desk import Desk, auth, server

    if token is None and not auth.is_loopback(host):
        raise Invalid(f"Listening on {host!r} lets other machines in. Set SUREFOOT_DESK_TOKEN, or pass --token.")
    if worker and (target is None or read_only):
        raise Invalid("--worker runs your code, so it needs MODULE:APP and cannot go with --read-only.")
    app = App() if target is None else load_app(target)
    with server.until_stopped(), app.using(store=store):
        inspector = Desk(app, read_only=read_only, tenant=tenant, token=token, hosts=allow_host or ())
        client = Client(app._place()).open(create=worker)
        with server.listen(host, port) as listener, app.worker() if worker else contextlib.nullcontext():
            label = printable(client.label)
            console().print(f"The desk for {label} is at {server.url_of(listener)}")
            if not auth.is_loopback(host):
                warn("It speaks plain HTTP. Across a network that you do not trust, put it behind TLS.")
            server.Server(inspector).run([listener])
