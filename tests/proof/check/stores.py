"""Stores to check: a few right ones, and many that are wrong in one way each."""

import atexit
import contextlib
import functools
import hashlib
import json
import re
import sqlite3
import unicodedata
from collections import defaultdict

import apsw

from surefoot import Event

RIGHT = []
WRONG = {}  # by --subject: the boundary that shows its fault, and words from an expectation that it fails there
SAME, RESTART, KILL, POWER = "same-process", "clean-restart", "kill-after-each-write", "simulated-power-loss"


def right(store):
    RIGHT.append(store.__name__)
    return store


def wrong(boundary, expectation):
    def register(store):
        WRONG[f"stores:{store.__name__}"] = boundary, expectation
        return store

    return register


@right
class Log:
    """One file of JSON lines, which is read into memory as the store opens."""

    def __init__(self, folder, fold):
        self.fold, self.path, self.rows = fold, folder / "log.jsonl", []
        self.path.touch()
        self.load()

    def load(self):
        self.rows = [json.loads(line) for line in self.path.read_text("utf-8").split("\n") if line]

    def key(self, tenant, stream):
        return [tenant, stream]

    def row(self, tenant, stream, event):
        fields = {name: getattr(event, name) for name in ("type", "data", "revision", "id", "version")}
        return {"key": self.key(tenant, stream), "time": event.time.timestamp(), "event": fields}

    def append(self, tenant, stream, event):
        if self.is_duplicate(tenant, stream, event):
            return False
        self.check_revision(tenant, stream, event)
        self.insert(self.row(tenant, stream, event))
        return True

    def is_duplicate(self, tenant, stream, event):
        return event.id in self.ids(tenant, stream)

    def ids(self, tenant, stream):
        return [row["event"]["id"] for row in self.select(tenant, stream)]

    def head(self, tenant, stream):
        return max((row["event"]["revision"] for row in self.select(tenant, stream)), default=0)

    def check_revision(self, tenant, stream, event):
        if event.revision != self.head(tenant, stream) + 1:
            raise ValueError("out of order")

    def insert(self, row):
        self.rows.append(row)
        self.save(row)

    def save(self, row):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")

    def rewrite(self, rows):
        self.path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def select(self, tenant, stream):
        key = self.key(tenant, stream)
        return [row for row in self.rows if row["key"] == key]

    def events(self, tenant, stream):
        return [Event(**row["event"]) for row in self.select(tenant, stream)]

    def state(self, tenant, stream, at):
        if not (events := self.events(tenant, stream)):
            raise LookupError(stream)
        wanted = (each for each in events if at is None or each.revision <= at)
        return functools.reduce(self.fold, wanted, self.fold.initial)

    def close(self):
        pass


@right
class FilePerStream(Log):
    def load(self):
        self.rows = [json.loads(line) for path in self.path.parent.glob("*.stream") for line in path.open("rb")]

    def save(self, row):
        name = hashlib.sha256(json.dumps(row["key"]).encode()).hexdigest()
        with self.path.with_name(f"{name}.stream").open("a") as file:
            file.write(json.dumps(row) + "\n")


@right
class Strict(Log):
    """It has limits, and says so: plain names, small events, and ids that are unique in the whole store."""

    def key(self, tenant, stream):
        if not re.fullmatch("[a-z0-9-]{1,30} [a-z0-9-]{1,30}", f"{tenant} {stream}"):
            raise ValueError("not a plain name")
        return [tenant, stream]

    def is_duplicate(self, tenant, stream, event):
        if any(row["event"]["id"] == event.id for row in self.rows) or len(repr(event.data)) > 1000:
            raise ValueError("the id is taken, or the event is too large")
        return False


@right
class Tables(Log):
    """SQLite, with the latest state in a table of its own."""

    def __init__(self, folder, fold, vfs=None):
        self.fold, self.db = fold, apsw.Connection(str(folder / "own.db"), vfs=vfs)
        self.db.pragma("synchronous", "FULL" if vfs else "OFF")  # only the simulated disk can tell
        self.db.pragma("journal_mode", "wal")
        self.db.execute(
            "CREATE TABLE IF NOT EXISTS log (key, row); CREATE TABLE IF NOT EXISTS latest (key UNIQUE, value)"
        )

    def transaction(self):
        return self.db

    def insert(self, row):
        key = json.dumps(row["key"])
        value = self.fold(self.latest(key) or self.fold.initial, Event(**row["event"]))
        with self.transaction():
            self.db.execute("INSERT INTO log VALUES (?, ?)", (key, json.dumps(row)))
            self.db.execute("REPLACE INTO latest VALUES (?, ?)", (key, json.dumps(value)))

    def select(self, tenant, stream):
        rows = self.db.execute("SELECT row FROM log WHERE key = ?", (json.dumps(self.key(tenant, stream)),))
        return [json.loads(row) for (row,) in rows]

    def latest(self, key):
        return json.loads(self.db.execute("SELECT value FROM latest WHERE key = ?", (key,)).get or "null")

    def state(self, tenant, stream, at):
        return (at is None and self.latest(json.dumps(self.key(tenant, stream)))) or super().state(tenant, stream, at)

    def close(self):
        self.db.close()


# Stores that mix writes up.


@wrong(SAME, "second tenant")
class OneTenantErasesAnother(Log):
    def insert(self, row):
        taken = (row["key"][1], row["event"]["revision"])
        self.rows = [each for each in self.rows if (each["key"][1], each["event"]["revision"]) != taken]
        self.rows.append(row)
        self.rewrite(self.rows)


@wrong(SAME, "second stream")
class AllStreamsAreOne(Log):
    def key(self, tenant, stream):
        return [tenant]


@wrong(SAME, "second tenant")
class StreamBelongsToItsFirstTenant(Log):
    def insert(self, row):
        super().insert(row | {"key": next((e["key"] for e in self.rows if e["key"][1] == row["key"][1]), row["key"])})


@wrong(SAME, "second stream")
class RevisionsCountedByTenant(Log):
    def head(self, tenant, stream):
        return sum(row["key"][0] == tenant for row in self.rows)


@wrong(SAME, "second tenant")
class StateCachedWithoutTenant(Log):
    def load(self):
        super().load()
        self.cache = {}

    def state(self, tenant, stream, at):
        return self.cache.setdefault((stream, at, self.head(tenant, stream)), super().state(tenant, stream, at))


@wrong(SAME, "second stream")
class StateOfTheWholeTenant(Log):
    def state(self, tenant, stream, at):
        if at is not None or not self.select(tenant, stream):
            return super().state(tenant, stream, at)
        events = [Event(**row["event"]) for row in self.rows if row["key"][0] == tenant]
        return functools.reduce(self.fold, events, self.fold.initial)


@wrong(SAME, "second stream")
class ReadsByPrefix(Log):
    def events(self, tenant, stream):
        return [Event(**e["event"]) for e in self.rows if e["key"][0] == tenant and e["key"][1].startswith(stream)]


@wrong(SAME, "second stream")
class EmptyStateForAnUnknownStream(Log):
    def state(self, tenant, stream, at):
        is_new = not self.select(tenant, stream) and any(row["key"][0] == tenant for row in self.rows)
        return self.fold.initial if is_new else super().state(tenant, stream, at)


@wrong(SAME, "used elsewhere")
class IdsSharedByTenants(Log):
    def ids(self, tenant, stream):
        return [row["event"]["id"] for row in self.rows if row["key"][1] == stream]


@wrong(SAME, "used elsewhere")
class IdsSharedByStreams(Log):
    def ids(self, tenant, stream):
        return [row["event"]["id"] for row in self.rows if row["key"][0] == tenant]


@wrong(SAME, "used elsewhere")
class DataKeptById(Log):
    def events(self, tenant, stream):
        data = {row["event"]["id"]: row["event"]["data"] for row in self.rows}
        return [Event(**row["event"] | {"data": data[row["event"]["id"]]}) for row in self.select(tenant, stream)]


@wrong(RESTART, "used elsewhere")
class LoadsOneRowForAnId(Log):
    def load(self):
        super().load()
        self.rows = list({row["event"]["id"]: row for row in self.rows}.values())


@wrong(RESTART, "second tenant")
class SavesOnlyTheLastTenant(Log):
    def save(self, row):
        self.rewrite(each for each in self.rows if each["key"][0] == row["key"][0])


def keyed(name, key):
    globals()[name] = wrong(SAME, "Similar")(type(name, (Log,), {"key": staticmethod(key)}))


keyed("JoinsNames", lambda tenant, stream: tenant + stream)
keyed("JoinsNamesWithAColon", lambda tenant, stream: f"{tenant}:{stream}")
keyed("IgnoresTheTenantsCase", lambda tenant, stream: [tenant.lower(), stream])
keyed("MakesNamesSafeForFiles", lambda tenant, stream: [tenant, re.sub(r"[^\w-]", "_", stream)])
keyed("CutsLongNames", lambda tenant, stream: [tenant, stream[:64]])
keyed("DropsAccents", lambda tenant, stream: [tenant, re.sub("[^ -~]", "", unicodedata.normalize("NFD", stream))])
keyed("TakesNamesForNumbers", lambda tenant, stream: [int(tenant) if tenant.isdigit() else tenant, stream])


@wrong(SAME, "Similar")
class ReadsWithLike(Log):
    def events(self, tenant, stream):
        pattern = re.escape(stream).replace("_", ".").replace("%", ".*")
        return [Event(**e["event"]) for e in self.rows if e["key"][0] == tenant and re.fullmatch(pattern, e["key"][1])]


@wrong(SAME, "Similar")
class FindsAnIdInsideAnother(Log):
    def ids(self, tenant, stream):
        return ",".join(super().ids(tenant, stream))


@wrong(SAME, "long stream")
class SortsRevisionsAsText(Log):
    def events(self, tenant, stream):
        return sorted(super().events(tenant, stream), key=lambda event: str(event.revision))


@wrong(SAME, "long stream")
class SortsById(Log):
    def events(self, tenant, stream):
        return sorted(super().events(tenant, stream), key=lambda event: event.id)


@wrong(SAME, "long stream")
class SortsByTime(Log):
    def select(self, tenant, stream):
        return sorted(super().select(tenant, stream), key=lambda row: row["time"])


# Stores that repeat writes.


@wrong(SAME, "Old ids")
class RemembersOnlyTheLastId(Log):
    def ids(self, tenant, stream):
        return super().ids(tenant, stream)[-1:]


@wrong(SAME, "long stream")
class RemembersAHundredIds(Log):
    def ids(self, tenant, stream):
        return super().ids(tenant, stream)[-100:]


@wrong(SAME, "Old ids")
class TrustsRevisionsAlone(Log):
    def ids(self, tenant, stream):
        return []


@wrong(RESTART, "Old ids")
class ForgetsIdsAtARestart(Log):
    def load(self):
        super().load()
        self.old = list(self.rows)

    def ids(self, tenant, stream):
        return [row["event"]["id"] for row in self.select(tenant, stream) if row not in self.old]


@wrong(SAME, "Old ids")
class DuplicateOverwrites(Log):
    def is_duplicate(self, tenant, stream, event):
        for row in self.select(tenant, stream):
            if row["event"]["id"] == event.id:
                row["event"]["data"] = event.data
        return super().is_duplicate(tenant, stream, event)


@wrong(RESTART, "Old ids")
class LogsDuplicates(Log):
    def is_duplicate(self, tenant, stream, event):
        if found := super().is_duplicate(tenant, stream, event):
            self.save(self.row(tenant, stream, event))
        return found


@wrong(RESTART, "rejected write")
class LogsBeforeItChecks(Log):
    def check_revision(self, tenant, stream, event):
        self.save(self.row(tenant, stream, event))
        super().check_revision(tenant, stream, event)

    def insert(self, row):
        self.rows.append(row)


@wrong(KILL, "Event count")
class RecoveryRepeatsTheLastWrite(Log):
    """The first recovery looks right, but writes its last row again."""

    def load(self):
        super().load()
        if self.path.with_name("open").exists() and self.rows:
            self.save(self.rows[-1])
        self.path.with_name("open").touch()

    def close(self):
        self.path.with_name("open").unlink(missing_ok=True)


@wrong(SAME, "long stream")
class SnapshotOverlapsItsTail(Log):
    def state(self, tenant, stream, at):
        state, events = super().state(tenant, stream, at), self.events(tenant, stream)[:at]
        return self.fold(state, events[49]) if len(events) >= 50 else state


# Stores that lose or alter writes.


@wrong(SAME, "next event")
class TakesEqualContentForADuplicate(Log):
    def is_duplicate(self, tenant, stream, event):
        return any((each.type, each.data) == (event.type, event.data) for each in self.events(tenant, stream))


@wrong(SAME, "rejected write")
class RemembersRejectedIds(Log):
    def load(self):
        super().load()
        self.seen = defaultdict(set)

    def is_duplicate(self, tenant, stream, event):
        found = event.id in self.seen[tenant, stream] or super().is_duplicate(tenant, stream, event)
        self.seen[tenant, stream].add(event.id)
        return found


@wrong(SAME, "rejected write")
class AllowsAGapOfOne(Log):
    def check_revision(self, tenant, stream, event):
        if event.revision - self.head(tenant, stream) not in (1, 2):
            raise ValueError("out of order")


@wrong(SAME, "rejected write")
class StartsAtAnyRevision(Log):
    def check_revision(self, tenant, stream, event):
        if self.select(tenant, stream):
            super().check_revision(tenant, stream, event)


@wrong(SAME, "rejected write")
class IgnoresOlderWritersSilently(Log):
    def is_duplicate(self, tenant, stream, event):
        return event.revision < self.head(tenant, stream) or super().is_duplicate(tenant, stream, event)


@wrong(SAME, "follows a missing one")
class TakesGaps(Log):
    """Right for a fixture that says so."""

    def check_revision(self, tenant, stream, event):
        if event.revision <= self.head(tenant, stream):
            raise ValueError("out of order")


@wrong(SAME, "long stream")
class ReadsOnePage(Log):
    def events(self, tenant, stream):
        return super().events(tenant, stream)[:100]


@wrong(RESTART, "long stream")
class RotationDropsTheOldFile(Log):
    def save(self, row):
        if row["event"]["revision"] % 64 == 0:
            self.rewrite([])
        super().save(row)


def altering(name, alter):
    def insert(self, row):
        Log.insert(self, row | {"event": row["event"] | {"data": alter(row["event"]["data"])}})

    globals()[name] = wrong(SAME, "Unusual values")(type(name, (Log,), {"insert": insert}))


altering("KeepsNumbersAsFloats", lambda data: json.loads(json.dumps(data), parse_int=float))
altering("RoundsFloats", lambda data: json.loads(json.dumps(data), parse_float=lambda text: round(float(text), 6)))
altering("CutsLongText", lambda data: {k: v[:65535] if isinstance(v, str) else v for k, v in data.items()})
altering(
    "DropsNulls",
    lambda data: json.loads(json.dumps(data), object_hook=lambda d: {k: v for k, v in d.items() if v is not None}),
)
altering("DropsUnknownFields", lambda data: {"units": data["units"]})


@wrong(SAME, "missing or altered")
class AltersTheCallersEvent(Log):
    def append(self, tenant, stream, event):
        event.data["stored"] = True
        return super().append(tenant, stream, event)


@wrong(RESTART, "Unusual values")
class SkipsLinesThatItCannotRead(Log):
    def load(self):
        for line in self.path.read_text("utf-8").splitlines():  # which also splits at U+2028
            with contextlib.suppress(ValueError):
                self.rows.append(json.loads(line))


@wrong(RESTART, "second tenant")
class ClosingKeepsOnlyThisSession(Log):
    def load(self):
        super().load()
        self.start = len(self.rows)

    def close(self):
        if new := self.rows[self.start :]:
            self.rewrite(new)


@wrong(KILL, "crash at any write")
class SavesEveryThirdWrite(Log):
    """The inventory has three events, so one kill at the end finds nothing amiss."""

    def save(self, row):
        if len(self.rows) % 3 == 0:
            self.close()

    def close(self):
        self.rewrite(self.rows)


@wrong(KILL, "crash at any write")
class SavesEveryOtherWrite(SavesEveryThirdWrite):
    """It saves the first write of each process."""

    writes = 0

    def save(self, row):
        self.writes += 1
        if self.writes % 2:
            self.close()


@wrong(KILL, "Latest state")
class SavesAtExit(Log):
    def load(self):
        super().load()
        self.db = sqlite3.connect(self.path.with_name("own.db"))
        self.db.execute("CREATE TABLE IF NOT EXISTS log (row)")
        self.rows = [json.loads(row) for (row,) in self.db.execute("SELECT row FROM log")]
        atexit.register(self.db.commit)

    def save(self, row):
        self.db.execute("INSERT INTO log VALUES (?)", (json.dumps(row),))

    def close(self):
        self.db.commit()


@wrong(POWER, "crash at any write")
class CommitsEventAndStateApart(Tables):
    def transaction(self):
        return contextlib.nullcontext()


@wrong(POWER, "crash at any write")
class SyncsOnlySomeWrites(Tables):
    def insert(self, row):
        self.db.pragma("synchronous", "OFF" if row["event"]["revision"] == 2 else "FULL")
        super().insert(row)


def saver_in_memory(folder):
    from langgraph.checkpoint.memory import InMemorySaver

    return InMemorySaver()


def sessions_in_memory(folder):
    from google.adk.sessions import InMemorySessionService

    return InMemorySessionService()


WRONG["langgraph:stores:saver_in_memory"] = WRONG["adk:stores:sessions_in_memory"] = RESTART, "Latest state"


def picky(state, event):
    """Takes the inventory's own events, in their order, and no others."""
    if event.data != {"units": {0: 10, 10: 3, 7: 1}[state["units"]]}:
        raise ValueError("not in the catalogue")
    return {"units": state["units"] + event.data["units"] * (1 if event.type == "added" else -1)}
