"""Putting runs and messages where a worker will find them. Every function here needs a transaction."""

from collections.abc import Sequence
from typing import Final

from .database import Database
from .records import (
    CANCEL,
    DETACHED,
    ERROR,
    FINISHED,
    LATE_ERROR,
    LATE_OK,
    OK,
    SIGNAL,
    Entry,
    RunRow,
    pack,
    pack_page,
    unpack_setup,
)

# The values of `runs.ready`.
ADMIT: Final = 1  # a top-level run that has yet to pass its agent's concurrency and join its key's queue
GO: Final = 2  # it may go on as soon as a worker has room
URGENT: Final = 3  # it has a message, and goes on whether there is room or not
SUSPECT: Final = 4  # it may be what kills the process, so it is tried alone

_INSERT = (
    "INSERT INTO runs (id, agent, status, parent, op, root, top, key, token, digest, priority, created, "
    "ready, wake, setup, input) SELECT * FROM {rows}"
)
_TYPES = "ttttittttiirirbb"


def gate_of(agent: str, key: str) -> str:
    return f"{agent}\x1f{key}"


def enqueue(db: Database, rows: Sequence[RunRow]) -> dict[str, str]:
    """Adds runs. Returns, by token, what differs for each whose id belongs to another agent, key or input."""
    values = [
        (
            row.id, row.agent, "queued", row.parent, row.op, row.root, row.top, row.key, row.token, row.digest,
            row.priority, row.created, readiness(row.parent, row.key, row.wake), row.wake, row.setup, row.input,
        )
        for row in rows
    ]  # fmt: skip
    # Only an id that somebody chose can be taken, and such a run has a token.
    if any(row.token for row in rows):
        unless_taken = " WHERE true ON CONFLICT (id) DO NOTHING RETURNING id"
        added = {id for (id,) in db.all_rows(_INSERT + unless_taken, _TYPES, values)}
    else:
        db.run_rows(_INSERT, _TYPES, values)
        added = {row.id for row in rows}
    conflicts: dict[str, str] = {}
    for row in rows:
        if row.id in added:
            added.remove(row.id)
            if row.parent is not None and row.key is not None:
                join_child(db, row.id, gate_of(row.agent, row.key), row.setup, row.created)
        elif other := db.one("SELECT agent, key, digest, input = ? FROM runs WHERE id = ?", row.input, row.id):
            if other[0] != row.agent:
                conflicts[row.token or row.id] = f"the agent {other[0]}"
            elif other[1] != row.key:
                conflicts[row.token or row.id] = "another key"
            elif not (other[2] == row.digest if other[2] else other[3]):
                # A run that was given no id has no digest.
                conflicts[row.token or row.id] = "another input"
    db.announce()
    return conflicts


def conflicts_among(rows: Sequence[RunRow], conflicts: dict[str, str]) -> dict[str, str]:
    """What `enqueue` found for these of its rows, by id."""
    return {row.id: conflicts[row.token] for row in rows if row.token in conflicts} if conflicts else {}


def readiness(parent: str | None, key: str | None, wake: float | None = None) -> int | None:
    if parent is None:
        return ADMIT if wake is None else None
    return GO if key is None else None


def join(db: Database, run: str, gate: str, under: str | None = None) -> bool:
    """Puts a run at the end of a key's queue. True if that makes it the holder."""
    [(holder, turn)] = db.all(
        "INSERT INTO keys (gate, holder, turns, version, erase) VALUES (?, ?, 0, '', 0) "
        "ON CONFLICT (gate) DO UPDATE SET turns = keys.turns + 1, holder = coalesce(keys.holder, excluded.holder) "
        "RETURNING holder, turns",
        gate,
        run,
    )
    ready = GO if holder == run else None
    db.run("UPDATE runs SET gate = ?, turn = ?, under = ?, ready = ? WHERE id = ?", gate, turn, under, ready, run)
    return holder == run


def join_child(db: Database, run: str, gate: str, setup: bytes, now: float) -> None:
    """Like `join`, but fails the child if the key's holder is itself waiting, however indirectly, for it."""
    under = unpack_setup(setup).under
    if under is not None:
        db.lock("key cycles")
        if db.one(
            "WITH RECURSIVE awaited (gate) AS (SELECT CAST(? AS TEXT) UNION SELECT runs.gate FROM awaited "
            "JOIN runs ON runs.under = awaited.gate) SELECT 1 FROM awaited WHERE gate = ?",
            gate,
            under,
        ):
            send(db, [(run, Entry(CANCEL, 0, now, name="cycle"))])
            return
    join(db, run, gate, under)


def send(db: Database, messages: Sequence[tuple[str, Entry]]) -> dict[str, str]:
    """Leaves messages for unfinished runs, and wakes those that need it. Returns each run's status."""
    found = db.all_rows(
        "SELECT id, status, owner, ready FROM runs WHERE id IN (SELECT column1 FROM {rows}) ORDER BY id" + db.lock_rows,
        "t",
        [(run,) for run in sorted({run for run, _ in messages})],
    )
    runs = {row[0]: row[1:] for row in found}
    inbox: list[tuple[str, int | None, bytes]] = []
    woken: dict[str, None] = {}
    for run, entry in messages:
        if run not in runs:
            continue
        status, owner, ready = runs[run]
        if status in FINISHED:
            # A retry may yet wait for a signal, a detached child, or a child that was cancelled along with it.
            awaited = entry.kind in (SIGNAL, DETACHED) or (entry.kind in (OK, ERROR) and not entry.name)
            if entry.kind in (LATE_OK, LATE_ERROR) or (awaited and status != "succeeded"):
                append(db, run, entry)
            continue
        inbox.append((run, owner, pack(entry)))
        if owner is None and (entry.kind == CANCEL or (status == "waiting" and ready != SUSPECT)):
            woken[run] = None
    db.run_rows("INSERT INTO inbox (run, worker, entry) SELECT * FROM {rows}", "tib", inbox)
    wake(db, list(woken))
    db.announce()
    return {run: row[0] for run, row in runs.items()}


def wake(db: Database, runs: Sequence[str]) -> None:
    db.run_rows(
        f"UPDATE runs SET ready = {URGENT}, wake = NULL, "
        "status = CASE WHEN status = 'blocked' THEN 'waiting' ELSE status END "
        "FROM {rows} WHERE id = v.column1",
        "t",
        [(run,) for run in runs],
    )


def append(db: Database, run: str, entry: Entry) -> None:
    """Adds to the journal of a run that no worker has loaded."""
    db.run(
        "INSERT INTO journal (run, length, page) SELECT ?, coalesce(max(length), 0) + 1, ? FROM journal WHERE run = ?",
        run,
        pack_page(-1, [entry]),
        run,
    )
