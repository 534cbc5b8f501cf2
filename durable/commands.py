"""Steering runs from outside a worker. Every function here needs a transaction."""

from . import queries, queues
from .database import Database
from .records import CANCEL, FINISHED, REWIND, Entry, Event, Point, pack
from .replay import Replay

PRUNING = -1
"""In `runs.op`: the run's tree is partly deleted."""


def lock_status(db: Database, run: str) -> str | None:
    row = db.one("SELECT status FROM runs WHERE id = ?" + db.lock_rows, run)
    return row[0] if row else None


def tell(db: Database, run: str, entry: Entry, once: str | None = None, wake: bool = False) -> bool | None:
    """Leaves a message, unless the run has ended or has had one marked `once`. None for an unknown run."""
    status = lock_status(db, run)
    if status is None:
        return None
    if status in FINISHED:
        return False
    receipt = "INSERT INTO receipts (run, id) VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING id"
    if once is not None and not db.all(receipt, run, once):
        return False
    if wake and status == "blocked":
        # Said now, so that whoever waits next does not hear of the block that this message ends.
        db.run("UPDATE runs SET status = 'waiting', crashes = 0, strikes = 0 WHERE id = ?", run)
    queues.send(db, [(run, entry)])
    return True


def has_mail(db: Database, run: str) -> bool:
    """Whether a worker has yet to take a message for a run that it has loaded."""
    return db.one("SELECT 1 FROM inbox WHERE run = ? AND worker IS NOT NULL", run) is not None


def revive(db: Database, run: str, now: float, place: tuple[int, bytes] | None = None) -> bool:
    """Queues a failed or cancelled run to go on from where it began to stop.

    A child's `place` is the number and the setup that its parent has given it this time.
    """
    row = db.one(
        "SELECT agent, key, parent, setup, status, result, coalesce(top, root) FROM runs "
        f"WHERE id = ? AND status IN ('failed', 'cancelled') AND op <> {PRUNING}" + db.lock_rows,
        run,
    )
    if row is None:
        return False
    agent, key, parent, setup, status, result, top = row
    if place is not None:
        db.run("UPDATE runs SET op = ?, setup = ? WHERE id = ?", *place, run)
        setup = place[1]
    replay = Replay(queries.pages(db, run))
    if replay.stop is not None:
        point = replay.stop.data
    else:
        cancels = (index for index, step in enumerate(replay.steps) if step.kind == CANCEL)
        point = pack(Point(next(cancels, len(replay.steps)), 1 << 62))
    queues.append(db, run, Entry(REWIND, 0, now, point))
    if top == run:
        ending = pack([Event(run, agent, status, result)])
        db.run("INSERT INTO events (run, last, page) VALUES (?, ?, ?)", run, queries.last_offset(db, run) + 1, ending)
    db.run(
        "UPDATE runs SET status = 'queued', finished = NULL, result = NULL, lease = NULL, crashes = 0, strikes = 0, "
        "ready = ? WHERE id = ?",
        queues.readiness(parent, key),
        run,
    )
    if parent is not None and key is not None:
        queues.join_child(db, run, queues.gate_of(agent, key), setup, now)
    db.announce()
    return True
