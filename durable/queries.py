"""Reading a store from outside a worker. Every function here needs a transaction."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from .database import Database, Row
from .errors import Unreadable
from .records import CANCEL, Entry, Event, is_cancel, unpack_entry, unpack_events
from .replay import Replay
from .schema import UNUSUAL


class Summary(Struct, gc=False):
    id: str
    agent: str
    status: str
    key: str | None
    parent: str | None
    root: str
    top: str
    priority: int
    created: float
    started: float | None
    finished: float | None
    wake: float | None
    reason: str | None
    seq: int


_SUMMARY = (
    "SELECT id, agent, status, key, parent, root, coalesce(top, root), priority, created, started, finished, wake, "
    "reason, seq FROM runs"
)
FIRST_OFFSET = 1
"""That of a top-level run's "started" event. It and the last event follow from the run's row, and are not stored."""


def summary(db: Database, run: str) -> Summary | None:
    row = db.one(f"{_SUMMARY} WHERE id = ?", run)
    return Summary(*row) if row else None


def value(db: Database, run: str, column: str) -> bytes | None:
    """A run's encoded `input` or `result`."""
    row = db.one(f"SELECT {column} FROM runs WHERE id = ?", run)
    return row[0] if row else None


def summaries(
    db: Database, equal: dict[str, Any], top_level: bool, before: int | None, limit: int | None
) -> list[Summary]:
    """Runs whose columns have the values in `equal`, newest first."""
    terms = [f"{column} = ?" for column in equal]
    params = list(equal.values())
    status = equal.get("status")
    if status == "running":
        # Only loaded runs are running, and the owners' index has those.
        terms.append("seq IN (SELECT seq FROM runs WHERE owner IS NOT NULL)")
    elif status not in (None, "succeeded") and "parent" not in equal:
        terms.append(UNUSUAL)
    if top_level:
        terms.append("parent IS NULL")
    if before is not None:
        terms.append("seq < ?")
        params.append(before)
    where = " WHERE " + " AND ".join(terms) if terms else ""
    rows = db.all(f"{_SUMMARY}{where} ORDER BY seq DESC LIMIT ?", *params, 1 << 62 if limit is None else limit)
    return [Summary(*row) for row in rows]


def counts(db: Database) -> dict[str, int]:
    """How many runs have each status."""
    found = dict[str, int](db.all(f"SELECT status, count(*) FROM runs WHERE {UNUSUAL} GROUP BY status"))
    [(found["running"],)] = db.all("SELECT count(*) FROM runs WHERE owner IS NOT NULL AND status = 'running'")
    [(total,)] = db.all("SELECT count(*) FROM runs")
    found["succeeded"] = total - sum(found.values())
    return found


def queued(db: Database) -> int:
    return db.all(f"SELECT count(*) FROM runs WHERE {UNUSUAL} AND status = 'queued'")[0][0]


def workers(db: Database) -> int:
    return db.live_workers()


def marks(db: Database, runs: list[str]) -> dict[str, Row]:
    """For each run, something that changes when it starts, ends or gains an event, and when any run is blocked."""
    [blocked] = db.all(f"SELECT count(*), sum(seq) FROM runs WHERE {UNUSUAL} AND status = 'blocked'")
    found = db.all_rows(
        "SELECT id, started, finished, (SELECT max(last) FROM events WHERE run = runs.id) FROM runs "
        "WHERE id IN (SELECT column1 FROM {rows})",
        "t",
        [(run,) for run in runs],
    )
    return {row[0]: (*row, *blocked) for row in found}


def blocked_under(db: Database, run: Summary) -> Row | None:
    """The id and reason of a blocked run that `run` is, or cannot end without, and that no cancel is heading for."""
    if run.status == "blocked":
        return run.id, run.reason
    verdicts: dict[str, bool] = {}
    return next((row for row in all_blocked_under(db, run) if not _awaits_cancel(db, row[0], verdicts)), None)


def _awaits_cancel(db: Database, run: str, verdicts: dict[str, bool]) -> bool:
    """Whether the run, or an ancestor in its tree, has a cancel still to pass on."""
    path: list[str] = []
    while run not in verdicts:
        path.append(run)
        [(parent, top, status)] = db.all("SELECT parent, coalesce(top, root), status FROM runs WHERE id = ?", run)
        mail = db.all("SELECT entry FROM inbox WHERE run = ?", run)
        coming = any(is_cancel(entry) for (entry,) in mail)
        coming = coming or (status in ("running", "waiting") and has_unheeded_cancel(db, run))
        if coming or run == top:
            verdicts[run] = coming
        else:
            run = parent
    verdicts.update(dict.fromkeys(path, verdicts[run]))
    return verdicts[run]


def has_unheeded_cancel(db: Database, run: str) -> bool:
    """Whether its journal has a cancel that its actions have yet to be told of."""
    try:
        replay = Replay(pages(db, run))
    except Unreadable:
        return False
    return replay.stop is None and any(step.kind == CANCEL for step in replay.steps)


def all_blocked_under(db: Database, run: Summary) -> list[Row]:
    blocked = db.all(
        f"SELECT id, reason FROM runs WHERE {UNUSUAL} AND status = 'blocked' AND coalesce(top, root) = ? ORDER BY seq",
        run.top,
    )
    if blocked and run.top != run.id:
        below = descendants(db, run.id, run.top)
        blocked = [row for row in blocked if row[0] in below]
    return blocked


def descendants(db: Database, run: str, top: str) -> set[str]:
    """The run and all under it, other than detached runs."""
    rows = db.all(
        "WITH RECURSIVE below (id) AS (SELECT CAST(? AS TEXT) UNION ALL SELECT runs.id FROM below "
        "JOIN runs ON runs.parent = below.id WHERE coalesce(runs.top, runs.root) = ?) SELECT id FROM below",
        run,
        top,
    )
    return {id for (id,) in rows}


def children(db: Database, run: str, after: int, limit: int) -> list[Summary]:
    """Oldest first, from just after a `seq`."""
    return [
        Summary(*row)
        for row in db.all(f"{_SUMMARY} WHERE parent = ? AND seq > ? ORDER BY seq LIMIT ?", run, after, limit)
    ]


def child_counts(db: Database, runs: list[str]) -> dict[str, int]:
    sql = "SELECT column1, (SELECT count(*) FROM runs WHERE parent = column1) FROM {rows}"
    return dict[str, int](db.all_rows(sql, "t", [(run,) for run in runs]))


def unfinished_tops(db: Database) -> list[Summary]:
    """The unfinished runs that no parent waits for, oldest first."""
    top = "coalesce(top, root) = id"
    statuses = f"{UNUSUAL} AND status IN ('queued', 'waiting', 'blocked')"
    running = "owner IS NOT NULL AND status = 'running'"
    rows = db.all(f"{_SUMMARY} WHERE {statuses} AND {top} UNION ALL {_SUMMARY} WHERE {running} AND {top}")
    return sorted((Summary(*row) for row in rows), key=lambda row: row.seq)


def key_holder(db: Database, run: str) -> str | None:
    """The run that holds the key for which this one is queued."""
    row = db.one("SELECT holder FROM runs JOIN keys ON keys.gate = runs.gate WHERE id = ? AND holder <> id", run)
    return row[0] if row else None


def inbox(db: Database, run: str, limit: int) -> list[Entry]:
    """The oldest messages that no engine has taken yet."""
    rows = db.all("SELECT entry FROM inbox WHERE run = ? ORDER BY seq LIMIT ?", run, limit)
    return [unpack_entry(data) for (data,) in rows]


def has_receipt(db: Database, run: str, once: str) -> bool:
    return db.one("SELECT 1 FROM receipts WHERE run = ? AND id = ?", run, once) is not None


def pages(db: Database, run: str) -> list[Row]:
    return db.all("SELECT length, page FROM journal WHERE run = ? ORDER BY length", run)


def events(db: Database, top: str, after: int) -> list[tuple[int, Event]]:
    """Some of the stored events after an offset, with their offsets. Empty when there are no more."""
    found: list[tuple[int, Event]] = []
    for last, page in db.all(
        "SELECT last, page FROM events WHERE run = ? AND last > ? ORDER BY last LIMIT 64", top, after
    ):
        items = _events_in(page, top)
        found += [item for item in enumerate(items, last - len(items) + 1) if item[0] > after]
    return found


def _events_in(page: bytes, top: str) -> list[Event]:
    found = unpack_events(page)
    for event in found:
        event.run = event.run or top
    return found


def events_of_kinds(db: Database, top: str, kinds: tuple[str, ...], after: int) -> Iterator[Event]:
    """Oldest first. A log is mostly streamed text, so pages that do not spell one of the kinds are not unpacked."""
    spelled = re.compile("|".join(map(re.escape, kinds)).encode()).search
    while rows := db.all(
        "SELECT last, page FROM events WHERE run = ? AND last > ? ORDER BY last LIMIT 512", top, after
    ):
        after = rows[-1][0]
        yield from (
            event for _, page in rows if spelled(page) for event in _events_in(page, top) if event.kind in kinds
        )


def last_offset(db: Database, top: str) -> int:
    return db.all("SELECT max(last) FROM events WHERE run = ?", top)[0][0] or FIRST_OFFSET


def tallies(db: Database, top: str) -> dict[str, int]:
    return dict[str, int](db.all("SELECT name, amount FROM tallies WHERE run = ?", top))
