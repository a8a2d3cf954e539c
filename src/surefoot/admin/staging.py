"""The first half of an import: read the whole input, validate it, and set it aside on disk. The store is untouched."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec

from surefoot.admin import event_files
from surefoot.admin.audit import NEWER, Progress
from surefoot.admin.formats import cloudevents
from surefoot.admin.formats.cloudevents import CheckpointLine, Closing, EventLine, HeadLine, Opening
from surefoot.admin.formats.notation import Notation
from surefoot.admin.formats.plain_events import USUAL_COLUMNS, PlainEvent, plain_event
from surefoot.admin.formats.rows import Columns, Row, listed
from surefoot.core import chain, checkpoint, codec, generations, permits, state
from surefoot.core.chain import Envelope, Key, Record, Validator
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, Invalid, NewerRelease
from surefoot.core.listing import Summary
from surefoot.core.run import Run
from surefoot.core.run_fold import RunFold
from surefoot.core.status import ENDED, status_of, summarize
from surefoot.core.streams import data_of
from surefoot.store.contract import PAGE_BYTES
from surefoot.store.paging import PAGE


class _Item(msgspec.Struct, tag=True, tag_field="item", array_like=True):
    pass


class Begin(_Item):
    line: int
    head: HeadLine


class Page(_Item):
    records: list[Record]
    ids: list[str | None]


class End(_Item):
    checkpoints: list[Checkpoint]
    summary: Summary | None
    permit_rows: list[permits.Row]


class Foreign(_Item):
    """An event from elsewhere, which has no hash yet."""

    line: int
    key: Key
    type: str
    data: bytes
    id: str | None
    revision: int | None
    version: int
    time: float | None
    attributes: bytes  # as JSON


Item = Begin | Page | End | Foreign
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Item).decode


def blocked(label: str, line: int, key: Key, damage: Blocked, applied: int, remedy: str) -> Blocked:
    fault = chain.fault_of(damage)
    return Blocked(
        f"{label}, line {line}: The history of {key} is blocked after {applied:,} good events: {fault}. {remedy}",
        revision=damage.revision,
        line=line,
    )


class StagedImport:
    """`tenant` replaces the tenant that the file names, and `stream` the stream of events from elsewhere."""

    def __init__(self, label: str, tenant: str | None, stream: str | None, progress: Progress) -> None:
        self.label = label
        self.duplicates = 0
        self.jumps = 0  # places where the sequence of a CloudEvents source skips numbers
        self.first_jump = ""
        self.broken_links = 0  # finished runs whose links to others still name the file's tenant
        self._tenant = tenant
        self._stream = stream
        self._progress = progress
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._first_tenant: str | None = None
        self._history: _History | None = None
        self._sequences: dict[str, int] = {}  # the latest of each source

    def close(self) -> None:
        self._spool.close()

    def items(self) -> Iterator[Item]:
        self._spool.seek(0)
        while size := self._spool.read(4):
            yield _decode(self._spool.read(int.from_bytes(size)))

    def put(self, item: Item) -> None:
        data = _encode(item)
        self._spool.write(len(data).to_bytes(4) + data)

    def read(self, file: IO[bytes], columns: Columns = USUAL_COLUMNS, notation: Notation | None = None) -> None:
        line = 0
        try:
            for row, parsed in framed(event_files.read_rows(file, self.label, columns, notation or Notation())):
                line = row.line
                if parsed is None:
                    self._end_history()
                    self._take_foreign(row, plain_event(row, columns))
                else:
                    self._take(row, parsed)
                self._progress(1)
            self._end_history()
            self._spool.flush()
        except Blocked as damage:
            if self._history is None or hasattr(damage, "line"):
                raise
            key, applied = self._history.head.key, self._history.applied
            raise blocked(self.label, line, key, damage, applied, "Export it again.") from None
        except NewerRelease:
            assert self._history is not None
            key = self._history.head.key
            raise Invalid(f"{self.label}, line {line}: Cannot read {key}: {NEWER}. Upgrade Surefoot.") from None
        except OSError as error:
            raise Invalid(f"Cannot set {self.label} aside in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None

    def _take(self, row: Row, line: cloudevents.Line) -> None:
        if isinstance(line, Opening | Closing | HeadLine):
            self._end_history()
        if isinstance(line, Opening) and line.heads_only:
            raise row.fault("This export holds heads alone, for `surefoot verify --head`. Export it without --heads.")
        if isinstance(line, HeadLine):
            if self._stream is not None:
                raise row.fault("--stream is for events from elsewhere: an exported stream cannot be renamed.")
            self._history = _History(self, row, line)
            self.put(Begin(row.line, line._replace(key=self._placed(row, line.key))))
        elif isinstance(line, EventLine | CheckpointLine):
            if self._history is None or self._history.head.key != line.key:
                raise row.fault(f"The head of {line.key} must come before its events. Keep the lines in their order.")
            self._history.take(line)

    def _end_history(self) -> None:
        if self._history is not None:
            self.put(self._history.finish(self._tenant))
            self._history = None

    def _placed(self, row: Row, key: Key) -> Key:
        self._first_tenant = self._first_tenant or key.tenant
        if self._tenant is not None and key.tenant != self._first_tenant:
            tenants = f"{self._first_tenant!r} and {key.tenant!r}"
            raise row.fault(f"The file holds the tenants {tenants}, which --tenant would merge. Leave it out.")
        return key._replace(tenant=self._tenant or key.tenant)

    def _take_foreign(self, row: Row, event: PlainEvent) -> None:
        name = self._stream or event.stream
        if name is None:
            raise row.fault(
                f"The event names no stream. Its fields are {listed(row.fields)}. Pass --map stream=COLUMN, or "
                "--stream NAME for one stream."
            )
        try:
            data = codec.encode(event.data, "its data")
            codec.encode(event.attributes, "its attributes")  # for its limits
            attributes = msgspec.json.encode(event.attributes)
        except (Invalid, UnicodeError, RecursionError) as error:
            raise row.fault(error) from None
        if event.attributes:
            self._note_jump(row, event.attributes)
        key = self._placed(row, Key(event.tenant or self._tenant or "default", "stream", name))
        version = event.version or 1
        self.put(Foreign(row.line, key, event.type, data, event.id, event.revision, version, event.time, attributes))

    def _note_jump(self, row: Row, attributes: dict[str, Any]) -> None:
        """CloudEvents allows a sequence to skip numbers, but that is also how a lost event shows."""
        source, sequence = str(attributes.get("source")), str(attributes.get("sequence"))
        if sequence.isdecimal() and len(sequence) < 100:
            number = int(sequence)
            last = self._sequences.get(source, number)
            self._sequences[source] = max(last, number)
            if number > last + 1:
                self.jumps += 1
                self.first_jump = self.first_jump or f"{source!r} goes from {last} to {number} at line {row.line}"


def framed(rows: Iterable[Row]) -> Iterator[tuple[Row, cloudevents.Line | None]]:
    """Each row, parsed if it is of an export. An export that opens must close, with as many heads as it says."""
    heads: int | None = None
    row = None
    for row in rows:
        try:
            line = cloudevents.parse(row.fields) if heads is not None or cloudevents.is_ours(row.fields) else None
        except Invalid as error:
            raise row.fault(error) from None
        yield row, line
        if isinstance(line, Opening):
            if heads is not None:
                raise _incomplete(row, "The export before this line is cut short")
            heads = 0
        elif heads is not None and isinstance(line, HeadLine):
            heads += 1
        elif heads is not None and isinstance(line, Closing):
            if heads != line.streams:
                raise _incomplete(row, f"The export should hold {line.streams:,} streams, but holds {heads:,}")
            heads = None
    if row is not None and heads is not None:
        yield row, Closing(heads)  # first, so that a stream which was cut short is named in the error
        raise _incomplete(row, "The export is cut short: its closing line is missing")


def _incomplete(row: Row, what: str) -> Blocked:
    return Blocked(f"{row.label}, line {row.line}: {what}. Export it again.", line=row.line)


class _History:
    """One exported stream on its way through the validator."""

    def __init__(self, staged: StagedImport, row: Row, head: HeadLine) -> None:
        self.head = head
        self._staged = staged
        self._row = row
        self._checkpoints: list[Checkpoint] = []
        self._run = RunFold(head.key)
        self._state: state.Fold | None = None
        self._validator: Validator | None = None
        self._page, self._page_bytes = Page([], []), 0

    @property
    def applied(self) -> int:
        return self._validator.applied if self._validator else 0

    def take(self, line: EventLine | CheckpointLine) -> None:
        if isinstance(line, CheckpointLine):
            if not checkpoint.is_whole(line.key, line.checkpoint):
                revision = line.checkpoint.link.revision
                raise Blocked(f"the checkpoint at revision {revision} was altered", revision=revision)
            self._checkpoints.append(line.checkpoint)
            return
        validator = self._validator or self._start()
        validator.feed([line.record])
        if validator.skipped:
            self._staged.duplicates += 1
            validator.skipped.clear()
            return
        self._page.records.append(line.record)
        self._page_bytes += len(line.record[1])
        if len(self._page.records) >= PAGE or self._page_bytes >= PAGE_BYTES:
            self._flush()

    def _start(self) -> Validator:
        key, floor = self.head.key, self.head.floor
        base = state.restore(key, self._checkpoints if self.head.kind == "state" else ())
        has_base = base.link == floor if self.head.kind == "state" else self._checkpoints or self.head.tombstone
        if floor is not None and not has_base:
            raise Blocked(f"its checkpoint for pruned revision {floor.revision} is missing", revision=floor.revision)
        if self.head.kind == "state":
            self._state = state.Fold(key, base if floor else None)
        self._validator = Validator(key, self._apply, floor or chain.origin(key))
        return self._validator

    def _apply(self, revision: int, envelope: Envelope) -> None:
        if self._state is not None:
            self._state.apply(revision, envelope)
        elif self.head.kind == "run":
            self._run.apply(revision, envelope)
        else:
            data_of(envelope)
        self._page.ids.append(envelope.id)

    def _flush(self) -> None:
        if self._page.records:
            self._staged.put(self._page)
        self._page, self._page_bytes = Page([], []), 0

    def finish(self, tenant: str | None) -> End:
        head, run = self.head, self._run.run
        (self._validator or self._start()).finish(head.link)
        self._flush()
        if run is not None and tenant not in (None, head.key.tenant) and _depends_on_tenant(run):
            if status_of(run) not in ENDED:
                raise self._row.fault(
                    f"Run {head.key.name!r} is unfinished and tied to other runs. Leave out --tenant."
                )
            self._staged.broken_links += 1
        if self._state is not None and self.applied >= checkpoint.USUAL_SPAN:
            latest = state.checkpoint_of(head.key, state.Position(head.link, self._state.position.value))
            self._checkpoints += filter(None, [latest])
        rows = permits.all_rows(run, tenant) if run else []
        return End(self._checkpoints, summarize(run) if run else None, rows)


def _depends_on_tenant(run: Run) -> bool:
    """Its events name other runs together with their tenant."""
    return bool(run.start.parent or run.watchers or run.nested or run.unclaimed or generations.children_of(run))
