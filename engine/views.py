"""What the command line and the inspector show, as plain data that is ready for JSON.

Each view reads one snapshot, changes nothing, and raises UnknownRun or InvalidArgument. Times are ISO 8601, in
UTC. A `size` is roughly the most characters kept of one stored value, and None keeps all of it.
"""

# The views are part of the client, kept apart for their size.
# pyright: reportPrivateUsage=false

from datetime import UTC, datetime
from typing import Any

from ..durable import queries
from ..durable import records as kinds
from ..durable.database import Database
from ..durable.errors import Unreadable
from ..durable.queries import Summary
from ..durable.records import FINISHED, Entry
from . import advice, checks, excerpts
from .client import Client
from .errors import InvalidArgument
from .excerpts import Json
from .history import History, Record
from .lookups import summary_of
from .requests import open_requests

RUN_VALUE_SIZE = 100_000
RECORD_VALUE_SIZE = 2_000
MOST_WAITS = 20
MOST_BLOCKED = 10
MOST_ATTEMPTS = 20
MOST_FOLLOWED = 50
MOST_RECORDS_FOLLOWED = 50_000
"""How many descendants, and how much of their journals, are read to find out what a run is waiting for."""

_ATTEMPT_ENDS = (kinds.OK, kinds.ERROR, kinds.RETRY, kinds.LATE_OK, kinds.LATE_ERROR)


def runs_page(client: Client, *, limit: int = 50, **filters: Any) -> Json:
    """{runs, next}, newest first. The filters are those of `Client.runs`, and `next` is the next page's `before`.

    A run is {id, agent, status, key, parent, top, priority, created, started, finished, reason}.
    """
    runs = client.runs(limit=checks.integer(limit, "limit") + 1, **filters)
    rows = [_row(run._listed) for run in runs[:limit] if run._listed]
    return {"runs": rows, "next": rows[-1]["id"] if len(runs) > limit else None}


def run_view(
    client: Client,
    id: str,
    *,
    size: int | None = RUN_VALUE_SIZE,
    offset: int | None = None,
    limit: int = 50,
    record_size: int | None = RECORD_VALUE_SIZE,
) -> Json:
    """A run as in `runs_page`, and also:

    input      {args, kwargs}
    result     its value; None unless it succeeded
    truncated  which of "input" and "result" were cut to `size`
    error      {type, message, traceback}, or None
    waits      [{run_id, agent, record, kind, name, status, due, child, text}], its descendants' included; besides
               a record's kinds: queue (not started), engine (a message is not taken yet), work (a busy sub-agent)
    more_waits how many others are known of
    requests   [{id, kind, run_id, signal, tool, arguments}], the tree's open approvals and tool requests
    blocked    [{run_id, agent, reason, unknown: [{record, text}], fixes}], for it and its descendants
    more_blocked, children (a count), tallies, workers (how many are on the store)
    fixes      [{action, run_id, record, text, command}], for a failed run; see `advice`
    records    as from `records_page`, so that a long journal is read once
    """

    def look(db: Database) -> Json:
        row = summary_of(db, id)
        history, damage = _history(db, id)
        inputs = excerpts.of_stored(queries.value(db, id, "input") or b"", size)
        args, kwargs = _split_input(inputs.value)
        data = queries.value(db, id, "result")
        result = excerpts.of_stored(data, size) if data and row.status == "succeeded" else None
        requests = open_requests(db, client._access, id)
        waits, more_waits = _waits(db, row, history, {(each.run_id, each.signal) for each in requests})
        blocked = [] if row.status in FINISHED else queries.all_blocked_under(db, row)
        blocked.sort(key=lambda found: found[0] != id)
        return _row(row) | {
            "input": {"args": args, "kwargs": kwargs},
            "result": result and result.value,
            "truncated": [name for name, part in (("input", inputs), ("result", result)) if part and part.truncated],
            "error": excerpts.of_error(data, size) if data and row.status != "succeeded" else None,
            "waits": waits,
            "more_waits": more_waits,
            "requests": [
                {"id": each.id, "kind": each.kind, "run_id": each.run_id, "signal": each.signal, "tool": each.tool}
                | {"arguments": excerpts.of_value(each.arguments, size).value}
                for each in requests
            ],
            "blocked": [
                _blocked(summary_of(db, run), history if run == id else _history(db, run)[0])
                for run, _ in blocked[:MOST_BLOCKED]
            ],
            "more_blocked": len(blocked[MOST_BLOCKED:]),
            "fixes": advice.for_failed(row, db) if row.status == "failed" else [],
            "children": queries.child_counts(db, [id])[id],
            "tallies": queries.tallies(db, row.top),
            "workers": queries.workers(db),
            "records": _records(row, history, damage, offset, limit, record_size),
        }

    checks.identifier(id, "A run's id")
    return client._access.read(look)


def records_page(
    client: Client, id: str, *, offset: int | None = None, limit: int = 50, size: int | None = RECORD_VALUE_SIZE
) -> Json:
    """{items, offset, total, damage}: records from an offset, or the last ones. `damage` says why none can be read.

    A record is {position, number, kind, name, arguments, text, status, child, late, value, preview, truncated,
    error, attempts: [{finished, error, due}], attempt_count, created, started, finished, due}. A call was queued
    for the pool from `created` to `started`, and worked from then until `finished`.
    """
    checks.identifier(id, "A run's id")
    return client._access.read(lambda db: _records(summary_of(db, id), *_history(db, id), offset, limit, size))


def tree_page(client: Client, id: str, *, after: str | None = None, limit: int = 50, depth: int | None = None) -> Json:
    """{runs, next}: the run's descendants, each before its own, oldest first. `next` is the next page's `after`.

    A run is as in `runs_page`, with its `depth`, from 1, and the number of its `children`. `depth=1` lists
    only the run's own children.
    """
    checks.identifier(id, "A run's id")
    checks.integer(limit, "limit")
    deepest = checks.optional_integer(depth, "depth") or 1 << 62

    def look(db: Database) -> Json:
        path = _path(db, summary_of(db, id), None if after is None else checks.identifier(after, "after"))
        rows: list[Json] = []
        while path and len(rows) <= limit:
            parent, seq = path.pop()
            for child in queries.children(db, parent, seq, 1) if len(path) < deepest else ():
                path += [(parent, child.seq), (child.id, 0)]
                rows.append(_row(child) | {"depth": len(path) - 1})
        counts = queries.child_counts(db, [row["id"] for row in rows[:limit]])
        page = [row | {"children": counts[row["id"]]} for row in rows[:limit]]
        return {"runs": page, "next": page[-1]["id"] if len(rows) > limit else None}

    return client._access.read(look)


def unfinished(client: Client) -> list[Json]:
    """The unfinished runs that no parent waits for, oldest first, as in `runs_page`."""
    return [_row(row) for row in client._access.read(queries.unfinished_tops)]


def workers(client: Client) -> int:
    """How many engines are working on the store."""
    return client._access.read(queries.workers)


def event_view(event: Any, size: int | None = RECORD_VALUE_SIZE) -> Json:
    """A `RunEvent` as {offset, run_id, agent, kind, record, data, truncated}."""
    data = excerpts.of_value(event.data, size)
    place = {"offset": event.offset, "run_id": event.run_id, "agent": event.agent}
    return place | {"kind": event.kind, "record": event.record, "data": data.value, "truncated": data.truncated}


def iso(time: float | datetime | None) -> str | None:
    if time is None:
        return None
    moment = time if isinstance(time, datetime) else datetime.fromtimestamp(time, UTC)
    return moment.isoformat(timespec="microseconds")


def _row(row: Summary) -> Json:
    return {
        "id": row.id,
        "agent": row.agent,
        "status": row.status,
        "key": row.key,
        "parent": row.parent,
        "top": row.top,
        "priority": row.priority,
        "created": iso(row.created),
        "started": iso(row.started),
        "finished": iso(row.finished),
        "reason": row.reason if row.status == "blocked" else None,
    }


def _split_input(excerpt: Any) -> tuple[Any, Any]:
    """An excerpt has a note in place of what it left out, which may be the keywords, or everything."""
    args, kwargs = ([excerpt], "") if isinstance(excerpt, str) else excerpt
    return args, {} if isinstance(kwargs, str) else kwargs


def _path(db: Database, top: Summary, after: str | None) -> list[tuple[str, int]]:
    """Where a walk of the tree stands just after a run: each ancestor, with the `seq` of its last child listed."""
    path = [(after or top.id, 0)]
    while path[-1][0] != top.id:
        row = summary_of(db, path[-1][0])
        if row.parent is None:
            raise InvalidArgument(f"Run {after} is not a descendant of {top.id}.")
        path.append((row.parent, row.seq))
    return path[::-1]


def _history(db: Database, run: str) -> tuple[History, str | None]:
    try:
        return History(queries.pages(db, run)), None
    except Unreadable as error:
        return History(()), str(error)


def _records(
    row: Summary, history: History, damage: str | None, offset: int | None, limit: int, size: int | None
) -> Json:
    checks.integer(limit, "limit", least=0)
    start = max(0, len(history) - limit) if offset is None else checks.integer(offset, "offset", least=0)
    records = history.records(start, start + limit)
    items = [{"position": place} | _record(record, row, size) for place, record in enumerate(records, start)]
    return {"items": items, "offset": start, "total": len(history), "damage": damage}


def _record(record: Record, run: Summary, size: int | None) -> Json:
    value = excerpts.of_stored(data, size) if (data := record.stored_value) else excerpts.Excerpt(None, "", False)
    ends = [entry for entry in record.entries if entry.kind in _ATTEMPT_ENDS] if record.kind == "call" else []
    # A run that was ended without running its code closed nothing.
    dropped = (
        run.status in FINISHED and not record.child and record.status in ("waiting", "queued", "running", "retrying")
    )
    return {
        "number": record.number,
        "kind": record.kind,
        "name": record.name,
        "arguments": record.arguments,
        "text": str(record),
        "status": "cancelled" if dropped else record.status,
        "child": record.child,
        "late": record.late,
        **value._asdict(),
        "error": excerpts.of_error(data, size) if (data := record.stored_error) else None,
        "attempts": [
            {
                "finished": iso(entry.at),
                "error": None if entry.kind in (kinds.OK, kinds.LATE_OK) else excerpts.of_error(entry.data, size),
                "due": iso(entry.time) if entry.kind == kinds.RETRY else None,
            }
            for entry in ends[-MOST_ATTEMPTS:]
        ],
        "attempt_count": len(ends),
        "created": iso(record.created),
        "started": iso(record.started),
        "finished": iso(record.finished),
        "due": None if dropped else iso(record.due),
    }


def _waits(db: Database, top: Summary, history: History, asked: set[tuple[str, str]]) -> tuple[list[Json], int]:
    """A wait for a sub-agent says little, so it gives way to that one's own waits, as far as is cheap.

    `asked` has the run and the signal of each open request, whose wait is shown as that.
    """
    waits: list[Json] = []
    more = read = 0
    todo = [] if top.status in FINISHED else [top]
    for row in todo:
        mail = _mail(db, row.id)
        if mail and row.status != "blocked":
            waits.append(_wait(row, advice.what_is_undelivered(mail)) | {"kind": "engine", "status": "queued"})
        if row.status == "queued":
            text = advice.why_queued(row, db)
            waits.append(_wait(row, text) | {"kind": "queue", "status": "queued", "due": iso(row.wake)})
            continue
        if row is not top:
            history = _history(db, row.id)[0] if read < MOST_RECORDS_FOLLOWED else History(())
            read += len(history)
        records = history.unsettled()
        if not records and not mail and row is not top and row.status != "blocked":
            waits.append(_wait(row, "its work to end") | {"kind": "work", "status": "running"})
        sent = {entry.name for entry in mail if entry.kind == kinds.SIGNAL}
        for record in records:
            child = queries.summary(db, record.child) if record.child and len(todo) < MOST_FOLLOWED else None
            if child is not None and child.status not in FINISHED:
                # Nobody need wait for a detached one.
                todo += [child] if child.top == row.top else []
            elif record.kind == "receive" and (record.name in sent or (row.id, record.name) in asked):
                continue
            elif len(waits) >= MOST_WAITS:
                more += 1
            elif record.status != "unknown":
                fields = {name: getattr(record, name) for name in ("kind", "name", "status", "child")}
                text = advice.what_is_awaited(record)
                waits.append(_wait(row, text) | fields | {"record": record.number, "due": iso(record.due)})
    return waits[:MOST_WAITS], more + len(waits[MOST_WAITS:])


def _mail(db: Database, run: str) -> list[Entry]:
    try:
        return queries.inbox(db, run, MOST_WAITS)
    except (Unreadable, ValueError):
        # The engine says so when it comes to take it.
        return []


def _wait(row: Summary, text: str) -> Json:
    return {"run_id": row.id, "agent": row.agent, "text": text, "record": None, "name": "", "due": None, "child": None}


def _blocked(row: Summary, history: History) -> Json:
    unknown = [record for record in history.unsettled() if record.status == "unknown"][:MOST_WAITS]
    return {
        "run_id": row.id,
        "agent": row.agent,
        "reason": row.reason,
        "unknown": [{"record": record.number, "text": str(record)} for record in unknown],
        "fixes": advice.for_blocked(row, unknown),
    }
