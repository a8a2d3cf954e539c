"""The handlers of alerts that workers have registered, and the alerts for which no run has been started yet."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from surefoot.core.alerts import Alert, Raised

_COLUMNS = ", ".join(Alert._fields)
_IS_HANDLER = "workflow = ? AND kind = ?"
_LATEST = 1e300


class Handler(NamedTuple):
    workflow: str
    kind: str


class HandlerRow(NamedTuple):
    handler: Handler
    until: float  # on the store's clock: a worker is known to have it until then
    alerts: int
    oldest: float | None


class AlertTables:
    """One transaction's view of them."""

    def __init__(
        self,
        all_rows: Callable[[str, Iterable[Sequence[Any]]], list[Any]],
        run_many: Callable[[str, Iterable[Sequence[Any]]], None],
        skip_locked: str,
    ) -> None:
        self._all_rows = all_rows
        self._run_many = run_many
        self._skip_locked = skip_locked

    def register(self, handlers: Collection[Handler], since: float, until: float) -> None:
        """It waits for no row that exists: another worker's commit may hold that, and want a run that ours holds."""
        insert = f"INSERT INTO handlers SELECT ?, ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM handlers WHERE {_IS_HANDLER})"
        self._run_many(f"{insert} ON CONFLICT DO NOTHING", [(*each, since, until, *each) for each in sorted(handlers)])
        free = f"SELECT workflow, kind FROM handlers WHERE {_IS_HANDLER}{self._skip_locked}"
        update = f"UPDATE handlers SET until = ? WHERE (workflow, kind) IN ({free})"
        self._run_many(update, [(until, *each) for each in handlers])

    def handlers(self) -> list[HandlerRow]:
        sql = (
            "SELECT workflow, kind, until, count(time), min(time) FROM handlers "
            "LEFT JOIN alerts USING (workflow, kind) GROUP BY workflow, kind, until ORDER BY workflow, kind"
        )
        return [HandlerRow(Handler(*row[:2]), *row[2:]) for row in self._all_rows(sql, [()])]

    def forget(self, handlers: Sequence[Handler]) -> None:
        for table in ("handlers", "alerts"):
            self._run_many(f"DELETE FROM {table} WHERE {_IS_HANDLER}", handlers)

    def add(self, raised: Sequence[Raised]) -> None:
        """One row for each handler of its kind. It reads no answer, so it costs no round trip."""
        sql = (
            f"INSERT INTO alerts (workflow, {_COLUMNS}) "
            "SELECT workflow, kind, ?, ?, ?, ?, ? FROM handlers WHERE kind = ? AND since <= ?"
        )
        self._run_many(sql, [(*alert[1:], alert.kind, min(since, _LATEST)) for alert, since in raised])

    def oldest(self, handlers: Collection[Handler], most: int) -> list[tuple[str, Alert]]:
        """Up to `most` for each handler, with its workflow."""
        sql = f"SELECT workflow, {_COLUMNS} FROM alerts WHERE {_IS_HANDLER} ORDER BY time LIMIT ?"
        return [(row[0], Alert(*row[1:])) for row in self._all_rows(sql, [(*each, most) for each in handlers])]

    def remove(self, alerts: Sequence[tuple[str, Alert]]) -> list[tuple[str, Alert]]:
        """Returns those that no other worker had removed."""
        where = f"{_IS_HANDLER} AND tenant = ? AND run = ? AND number = ? AND time = ?"
        sql = f"DELETE FROM alerts WHERE {where} RETURNING workflow, kind, tenant, run, number, time"
        rows = self._all_rows(sql, [(workflow, *alert[:5]) for workflow, alert in alerts])
        removed = set(map(tuple, rows))
        return [(workflow, alert) for workflow, alert in alerts if (workflow, *alert[:5]) in removed]
