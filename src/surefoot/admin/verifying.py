"""Verifying a store, or part of one, a batch at a time."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from surefoot.admin import audit
from surefoot.admin.audit import Progress, Verdict
from surefoot.core.chain import Key, Link
from surefoot.core.errors import NotFound
from surefoot.core.listing import Head
from surefoot.engine.engine import Engine
from surefoot.engine.flow import block
from surefoot.store.contract import Query, Reader


class Finding(NamedTuple):
    kind: Literal["damage", "derived", "rebuilt", "note"]
    message: str
    key: Key | None = None
    revision: int | None = None


class Verification:
    def __init__(
        self, engine: Engine, tenant: str | None, names: Sequence[str], *, rebuild: bool, progress: Progress
    ) -> None:
        self.findings: list[Finding] = []
        self.runs = self.streams = self.events = self.heads = 0
        self._engine = engine
        self._tenant = tenant
        self._names = names
        self._rebuild = rebuild
        self._progress = progress

    @property
    def is_sound(self) -> bool:
        return all(finding.kind in ("rebuilt", "note") for finding in self.findings)

    def compare(self, kept: Iterator[tuple[Key, Link]]) -> None:
        """Only heads kept elsewhere can show that a whole store was rolled back."""
        while batch := list(itertools.islice(kept, audit.BATCH)):
            found = block(self._engine.read(lambda reader: [audit.compare_head(reader, *each) for each in batch]))
            self.heads += len(batch)
            for (key, link), (message, is_fault) in zip(batch, found, strict=True):
                if message:
                    self.findings.append(Finding("damage" if is_fault else "note", message, key, link.revision))

    def examine(self, *, must_exist: bool = True) -> None:
        if not self._names:
            self.findings += [Finding("damage", f"the database: {fault}") for fault in self._engine.store.check()]
        for batch in self._verdicts(must_exist):
            if self._rebuild and (repairable := list(filter(audit.needs_rebuilding, batch))):
                block(self._engine.commit(functools.partial(audit.rebuild, verdicts=repairable)))
            for verdict in batch:
                self._note(verdict)

    def _verdicts(self, must_exist: bool) -> Iterable[list[Verdict]]:
        def examine(reader: Reader, head: Head) -> Verdict:
            verdict = audit.examine(reader, head, self._progress)
            if not (self._rebuild and audit.needs_rebuilding(verdict)):
                verdict.run = verdict.position = None  # a batch of these could be large
            return verdict

        def named(reader: Reader, name: str) -> list[Verdict]:
            try:
                return [examine(reader, head) for head in audit.heads_named(reader, self._tenant or "default", name)]
            except NotFound:
                if must_exist:
                    raise
                return []

        if not self._names:
            return audit.in_batches(self._engine, Query(self._tenant, deleted=True), examine)
        return block(self._engine.read(lambda reader: [named(reader, name) for name in dict.fromkeys(self._names)]))

    def _note(self, verdict: Verdict) -> None:
        key = verdict.head.key
        self.runs += key.space == "run"
        self.streams += key.space == "stream"
        self.events += verdict.events
        if verdict.damage:
            self.findings.append(Finding("damage", verdict.damage, key, verdict.revision))
        else:
            self.findings += [Finding("rebuilt" if self._rebuild else "derived", each, key) for each in verdict.repairs]
        self.findings += [Finding("note", each, key) for each in verdict.notes]
