"""`surefoot export` and `surefoot import`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import IO, Annotated

import typer

from surefoot.admin import exporting, importing
from surefoot.admin.audit import NEWER
from surefoot.admin.formats.notation import Notation
from surefoot.admin.formats.plain_events import EVENTS
from surefoot.admin.formats.rows import Columns
from surefoot.admin.staging import StagedImport
from surefoot.cli.common import JsonOption, StoreOption, console, open_client, print_json, warn
from surefoot.cli.meter import Meter
from surefoot.cli.words import counted
from surefoot.core.errors import Error, Invalid, StoreError
from surefoot.core.limits import check_id, check_tenant

NamesArgument = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Runs, states or streams.")]
AnyTenantOption = Annotated[
    str | None, typer.Option("--tenant", help="Only this tenant. Default: all of them, or with a NAME, 'default'.")
]
MapOption = Annotated[
    list[str] | None, typer.Option("--map", metavar="FIELD=COLUMN", help="The column that holds a field. Repeatable.")
]
DecimalOption = Annotated[
    str | None, typer.Option(metavar="point|comma", help="The decimal mark, if the file does not show it.")
]
EncodingOption = Annotated[str | None, typer.Option(help="Such as cp1252. Default: UTF-8 or UTF-16.")]


def export(
    names: NamesArgument = None,
    heads: Annotated[bool, typer.Option("--heads", help="Only the heads, to keep for `verify --head`.")] = False,
    store: StoreOption = None,
    tenant: AnyTenantOption = None,
) -> None:
    """Write runs, states and streams to standard output as CloudEvents JSON Lines. With no NAME: the whole store."""
    engine, out = open_client(store, "default" if tenant is None else tenant).place.engine, sys.stdout.buffer
    try:
        with Meter("Exported") as meter:
            # Not `engine.read`, which tries again after a fault and would write its lines twice.
            done = engine.store.read(
                lambda reader: exporting.export(
                    reader, out.write, tenant, names or (), heads_only=heads, progress=meter
                )
            )
        out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Invalid(f"The export is incomplete, because it could not be written: {error.strerror}.") from None
    for verdict in done.damaged:
        key = verdict.head.key
        risk = " A store that lacks it would run its id again, effects and all." if key.space == "run" else ""
        warn(f"Left out {key} of tenant {key.tenant!r}: {verdict.damage}.{risk}")
    for key in done.newer:
        children = " Its child runs were not looked for." if names or tenant else ""
        warn(f"Copied {key} of tenant {key.tenant!r} as it is: {NEWER}, and is needed to import it.{children}")
    if done.alerts:
        warn(
            f"Left out {counted(done.alerts, 'alert')} that no worker has started. Run one that has the handler first."
        )
    if not done.streams and not done.damaged:
        warn("There was nothing to export." + (" Check --tenant." if tenant else ""))
    if done.damaged:
        raise typer.Exit(1)


@contextlib.contextmanager
def opened(path: str | None) -> Iterator[tuple[IO[bytes], str]]:
    """A file and its name in messages. `-` is standard input."""
    if path is None or path == "-":
        if path is None and sys.stdin.isatty():
            raise Invalid("Name a file, or pipe one in.")
        yield sys.stdin.buffer, "Standard input"
        return
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise Invalid(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        yield file, path


def import_(
    file: Annotated[
        str | None, typer.Argument(help="An export, or JSON Lines or CSV events. - is standard input.")
    ] = None,
    stream: Annotated[str | None, typer.Option(help="The stream for events from elsewhere.")] = None,
    mapped: MapOption = None,
    dates: Annotated[
        str | None, typer.Option(metavar="dmy|mdy|ymd", help="The order in 01/02/03, if the file does not show it.")
    ] = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    store: StoreOption = None,
    tenant: Annotated[str | None, typer.Option(help="Import into this tenant. Default: the file's own.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Add a file's events to the store: all or nothing, and safe to repeat."""
    tenant = None if tenant is None else check_tenant(tenant)
    stream = None if stream is None else check_id(stream, "name of the stream")
    columns, notation = Columns(EVENTS, mapped or ()), Notation(decimal, dates, encoding)
    try:
        done = _import(file, stream, store, tenant, columns, notation)
    except Error as error:
        if not isinstance(error, StoreError):
            error.args = (f"{error} Nothing was imported.",)
        raise
    if done.undated:
        undated = counted(done.undated, "event")
        warn(f"The file gives no time for {undated}, so the present was stored. --map time=COLUMN names a time column.")
    if as_json:
        print_json(dataclasses.asdict(done))
        return
    skipped = f" Skipped {done.skipped:,} that were there already." if done.skipped else ""
    restored = f" Restored {counted(done.restored, 'damaged stream')}." if done.restored else ""
    console().print(
        f"Imported {counted(done.applied, 'event')} in {counted(done.streams, 'stream')}.{skipped}{restored}"
    )


def _import(
    path: str | None, stream: str | None, store: str | None, tenant: str | None, columns: Columns, notation: Notation
) -> importing.Imported:
    with contextlib.ExitStack() as stack:
        with opened(path) as (file, label), Meter("Read", "lines") as meter:
            staged = stack.enter_context(contextlib.closing(StagedImport(label, tenant, stream, meter)))
            staged.read(file, columns, notation)
        client = open_client(store, tenant or "default", create=True)
        with Meter("Stored") as meter:
            done = client.write(lambda writer: importing.store(writer, staged, client.now(), meter))
    if staged.jumps:
        places = counted(staged.jumps, "place")
        warn(f"Events may be missing: a source's sequence skips numbers in {places}. {staged.first_jump}.")
    if staged.broken_links:
        warn(
            f"The links of {counted(staged.broken_links, 'run')} to parents or children still name the file's tenant, "
            "so an undo or a rewind will not follow them here. To keep that possible, import without --tenant."
        )
    return done
