"""Seeded damage to what Surefoot reads. For a longer hunt, set SUREFOOT_FUZZ_SEEDS to the number of seeds."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import io
import os
import random
import re
import uuid
from typing import Any

import pytest

import surefoot
from surefoot.admin import audit, exporting, importing
from surefoot.admin.staging import StagedImport
from surefoot.core import codec
from surefoot.core.values import Values
from surefoot.proof.check import fixture
from surefoot.store import open_store
from surefoot.store.contract import Query

SEEDS = range(int(os.environ.get("SUREFOOT_FUZZ_SEEDS", 400)))
ODD_VALUES = [
    *b'null true 0 -1 1.5 1e999 nan inf "" " " [] {} [[]] [null] "\\ud800" "\\u0000" "-" 1979-05-27'.split(),
    *b'{"$bytes":1} {"$bytes":"A"} {"$int":"z"} {"$float":[]} {"$str":"/w=="} {"$map":[[{},1]]} {"$map":3}'.split(),
    *(b"9" * 30, b"9" * 5000, b"[" * 3000, b"[" * 600 + b"]" * 600, b'"' + b"x" * 600 + b'"'),
]
ODD_BYTES = [bytes([byte]) for byte in b"\0\r\n\t\"',;=#[]{}\\\xff\xc3\x1b"]
TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|[\w.+-]+|\{[^{}]*\}|\[[^\[\]]*\]')


def damaged(content: bytes, chance: random.Random) -> bytes:
    """Mostly whole tokens and lines are changed, since a flipped bit seldom gets past the first parser."""
    for _ in range(chance.choice((1, 1, 1, 2, 4))):
        at, lines = chance.randrange(len(content) + 1), content.splitlines(keepends=True) or [b""]
        token = TOKEN.search(content, at)
        kind = chance.randrange(10)
        if kind < 5 and token:
            other = chance.choice(ODD_VALUES if kind < 4 else TOKEN.findall(content))
            content = content[: token.start()] + other + content[token.end() :]
        elif kind < 7:
            content = content[:at] + chance.choice([b"", *ODD_BYTES]) + content[at + chance.randrange(3) :]
        elif kind == 7:
            content = content[:at]
        else:
            line = chance.choice(lines) if kind == 8 else lines.pop(chance.randrange(len(lines)))
            lines.insert(chance.randint(0, len(lines)), chance.choice((line, b"")))
            content = b"".join(lines)
    return content


def fuzz(sample: bytes, read) -> None:
    """`read` may accept the bytes or raise one of our errors. Both must happen, or the damage is too blunt."""
    read(sample)
    accepted, escaped = set(), {}
    for seed in SEEDS:
        content = damaged(sample, random.Random(seed))
        try:
            read(content)
            accepted.add(True)
        except surefoot.Error:
            accepted.add(False)
        except Exception as error:
            escaped.setdefault(type(error), f"seed {seed}: {error!r:.200} from {content!r:.400}")
    assert not escaped, "\n".join(escaped.values())
    assert accepted == {True, False}


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Invoice:
    id: uuid.UUID
    total: decimal.Decimal
    due: datetime.datetime
    colour: Colour | None
    lines: dict[int, tuple[bytes, float]]
    tags: set[str]
    extra: Any


INVOICE = Invoice(
    uuid.UUID(int=7),
    decimal.Decimal("1.10"),
    datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC),
    Colour.RED,
    {1: (b"\xff", float("inf"))},
    {"a"},
    [2**70, "\ud800", {"$int": "not a tag"}],
)


@pytest.mark.parametrize("annotation", [Invoice, Any])
def test_damaged_stored_values_are_read_or_refused(annotation):
    def read(content):
        again = codec.encode(Values().decode(content, annotation), "it")
        assert codec.encode(Values().decode(again, annotation), "it") == again

    fuzz(codec.encode(INVOICE, "it"), read)


def test_damaged_fixtures_are_read_or_refused(tmp_path):
    sample = re.sub(r"(?m) *#.*$", "", fixture.inventory()).encode()
    fuzz(sample, lambda content: fixture.parse(content, tmp_path / "fixture.toml"))


def ignore(count):
    pass


class Undo(surefoot.Error):
    pass


def contents(reader):
    heads = reader.search(Query())
    assert [verdict.damage for head in heads if (verdict := audit.examine(reader, head)).damage] == []
    return {(head.key.space, head.key.name): head.link for head in heads}


def imported(store, content):
    """What the store would hold after importing this. The transaction is undone."""

    def job(writer):
        importing.store(writer, staged, 0.0, ignore)
        raise Undo(held=contents(writer))

    with contextlib.closing(StagedImport("fuzz", None, None, ignore)) as staged:
        staged.read(io.BytesIO(content))
        try:
            store.write(job)
        except Undo as undone:
            return undone.held


@pytest.fixture
def empty(tmp_path):
    with contextlib.closing(open_store(str(tmp_path / "empty.db"))) as store:
        yield store


@pytest.mark.parametrize(
    "sample",
    [
        b'stream,id,revision,type,time,units,data\ns,e1,1,added,2030-01-02T03:04:05Z,10,"{""a"":1}"\ns,e2,2,sold,,3,\n',
        b'{"stream":"s","id":"e1","revision":1,"type":"added","time":1900000000,"version":2,"data":{"units":[1.5]}}\n'
        b'{"stream":"s","tenant":"t","type":"sold","units":3}\n',
        b'[\n{"specversion":"1.0","source":"s","id":"1","type":"added","data":{"units":10}},\n{"stream":"s","type":"x"}]',
    ],
    ids=["CSV", "JSON Lines", "JSON array"],
)
def test_damaged_event_files_are_imported_soundly_or_refused(empty, sample):
    fuzz(sample, lambda content: imported(empty, content))


def test_a_damaged_export_is_refused_or_gives_the_same_histories(empty, sqlite_store, clock):
    app = surefoot.App(sqlite_store)
    app.effect(name="pay")(lambda cents: "paid").once("payment", 5)
    app.stream("stock").append("added", {"units": 10}, id="e1")
    for _ in range(3):
        app.state("counter", checkpoint_every=2).add("n", 2)
    app.close()
    export = io.BytesIO()
    with contextlib.closing(open_store(sqlite_store)) as source:
        source.read(lambda reader: exporting.export(reader, export.write, None, [], heads_only=False, progress=ignore))
        original = source.read(contents)

    def read(content):
        assert imported(empty, content) == original

    fuzz(export.getvalue(), read)
