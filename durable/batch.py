"""All that one turn of a worker writes."""

from msgspec import Struct

from . import commands, keys, queues
from .database import Database, Row
from .errors import LeaseLost
from .records import CANCEL, FINISHED, SIGNAL, UNBLOCKING, Entry, RunRow, unpack_entry, unpack_setup


class Batch(Struct):
    started: list[Row] = []
    """New runs that this worker has loaded.

    (run, agent, status, parent or "", op, root, top or "", priority, time, worker, setup, input).
    """
    queued: list[RunRow] = []
    restarts: list[tuple[str, str, bytes]] = []
    """(run, token, input), for `continue_as`."""
    journal: list[tuple[str, int, bytes]] = []
    states: list[Row] = []
    """(run, status, owner, wake, reason, progressed)."""
    endings: list[tuple[str, str, float, bytes]] = []
    """(run, status, time, result)."""
    leaving: list[tuple[str, str]] = []
    """(run, gate), for each keyed run among the endings."""
    aborted: list[str] = []
    """Runs that ended without running their code, and so have not cancelled their children."""
    revived: list[tuple[str, int, bytes]] = []
    """(run, op, setup), for the failed children of a run that is being retried."""
    changes: list[keys.KeyChange] = []
    events: list[tuple[str, int, bytes]] = []
    tallies: list[tuple[str, str, int]] = []
    messages: list[tuple[str, Entry]] = []
    taken: list[tuple[int]] = []
    """Inbox rows whose messages are in this batch's journal pages."""
    released: list[tuple[str]] = []
    """Unfinished trees of which nothing is loaded any more."""


class Receipt(Struct):
    inbox: list[Row] = []
    conflicts: dict[str, str] = {}
    overruled: set[str] = set()
    """Top-level runs whose cancel was stored just before their ending, and so decides it."""
    woke: bool = False

    def messages(self) -> list[tuple[int, str, Entry]]:
        """(inbox row, run, entry), for loaded runs. Known once the transaction has ended."""
        return [(seq, run, unpack_entry(data)) for seq, run, data in sorted(self.inbox) if seq is not None]


EMPTY = Batch()

# Binding None to a statement takes sqlite3 ten times as long as binding text.
_START = (
    "INSERT INTO runs (id, agent, status, parent, op, root, top, priority, created, started, owner, lease, "
    "setup, input) SELECT column1, column2, column3, nullif(column4, ''), column5, column6, nullif(column7, ''), "
    "column8, column9, column9, column10, column10, column11, column12 FROM {rows}"
)
_STATE = (
    "UPDATE runs SET status = v.column2, owner = v.column3, wake = v.column4, reason = v.column5, "
    "crashes = crashes * (1 - v.column6), strikes = strikes * (1 - v.column6) "
    "FROM {rows} WHERE id = v.column1"
)
_END = (
    "UPDATE runs SET status = v.column2, finished = v.column3, result = v.column4, owner = NULL, slot = NULL, "
    "reason = NULL FROM {rows} WHERE id = v.column1"
)
_TALLY = (
    "INSERT INTO tallies (run, name, amount) SELECT * FROM {rows} WHERE true "
    "ON CONFLICT (run, name) DO UPDATE SET amount = excluded.amount"
)
_INBOX = (
    "SELECT inbox.seq, inbox.run, inbox.entry FROM workers LEFT JOIN inbox ON inbox.worker = workers.id "
    "WHERE workers.id = ?"
)


def write(db: Database, worker: int, batch: Batch, now: float) -> Receipt:
    """Writes a batch inside the caller's transaction. Raises LeaseLost."""
    receipt = Receipt()
    if db.shared:
        _lock_in_order(db, batch)
    if batch.started:
        db.run_rows(_START, "ttttittiribb", batch.started)
    for run, token, input in batch.restarts:
        db.run("DELETE FROM journal WHERE run = ?", run)
        db.run("UPDATE runs SET token = ?, input = ? WHERE id = ?", token, input, run)
    if batch.journal:
        db.run_rows("INSERT INTO journal (run, length, page) SELECT * FROM {rows}", "tib", batch.journal)
    if batch.states:
        db.run_rows(_STATE, "ttirti", batch.states)
    if batch.endings:
        db.run_rows(_END, "ttrb", batch.endings)
    if batch.events:
        db.run_rows("INSERT INTO events (run, last, page) SELECT * FROM {rows}", "tib", batch.events)
    if batch.tallies:
        db.run_rows(_TALLY, "tti", batch.tallies)
    if batch.taken:
        db.run_rows("DELETE FROM inbox WHERE seq IN (SELECT column1 FROM {rows})", "i", batch.taken)
    if batch.released:
        db.run_rows("UPDATE runs SET lease = NULL FROM {rows} WHERE id = v.column1", "t", batch.released)
        db.announce()
    if batch.queued:
        receipt.conflicts = queues.enqueue(db, batch.queued)
    for run, op, setup in batch.revived:
        commands.revive(db, run, now, (op, setup))
    if batch.messages:
        queues.send(db, batch.messages)
    for run in batch.aborted:
        children = db.all("SELECT id, setup FROM runs WHERE parent = ? AND finished IS NULL", run)
        cancel = Entry(CANCEL, 0, now)
        queues.send(db, [(id, cancel) for id, setup in children if not unpack_setup(setup).detached])

    # This comes after the updates above have locked their rows, so no message can slip past a run that is
    # ending or being unloaded. It is also the fence: a worker that was declared dead finds no row.
    if db.shared and not batch.endings and all(state[2] for state in batch.states):
        # Nothing here depends on the answer, and the server has fenced already.
        receipt.inbox = db.later(_INBOX, worker)
    elif not (inbox := db.all(_INBOX, worker)):
        raise LeaseLost(db.name)
    elif inbox[0][0] is not None:
        _sort_inbox(db, batch, sorted(inbox), receipt)

    for change in batch.changes:
        keys.change(db, change, change.run not in receipt.overruled)
    for run, gate in batch.leaving:
        keys.leave(db, run, gate)
    return receipt


def _lock_in_order(db: Database, batch: Batch) -> None:
    """Locks the rows that other workers' batches may want too, in one order, so that none waits in a circle."""
    gates = {change.gate for change in batch.changes} | {gate for _, gate in batch.leaving}
    runs = {item[0] for item in (*batch.messages, *batch.states, *batch.endings)} if batch.messages else ()
    for table, column, names in (("runs", "id", runs), ("keys", "gate", gates)):
        if len(names) > 1:
            among = f"WHERE {column} IN (SELECT column1 FROM {{rows}}) ORDER BY {column}"
            db.run_rows(f"SELECT 1 FROM {table} {among}{db.lock_rows}", "t", [(name,) for name in sorted(names)])


def _sort_inbox(db: Database, batch: Batch, inbox: list[Row], receipt: Receipt) -> None:
    gone = {state[0]: state[1] for state in batch.states if state[2] is None}
    gone.update((ending[0], ending[1]) for ending in batch.endings)
    for seq, run, data in inbox:
        if run not in gone:
            receipt.inbox.append((seq, run, data))
            continue
        entry = unpack_entry(data)
        # It was addressed to this worker, which has let the run go. Send it again, to the run as it is now.
        db.run("DELETE FROM inbox WHERE seq = ?", seq)
        queues.send(db, [(run, entry)])
        if gone[run] == "succeeded" and entry.kind == SIGNAL:
            # Its sender was told that it came in time, so the history shows it.
            queues.append(db, run, entry)
        elif gone[run] == "blocked" and entry.kind in UNBLOCKING:
            # Its sender ended the block, and this batch has just written it again.
            queues.wake(db, [run])
        receipt.woke = True
        if entry.kind == CANCEL and gone[run] in FINISHED - {"cancelled"}:
            overrule = "UPDATE runs SET status = 'cancelled', result = NULL WHERE id = ? AND parent IS NULL"
            receipt.overruled.update(id for (id,) in db.all(overrule + " RETURNING id", run))
