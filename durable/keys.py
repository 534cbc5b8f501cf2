"""What a key holds between runs: its memory and its transcript. Every function here needs a transaction."""

from collections.abc import Mapping

from msgspec import Struct

from .database import Database
from .queues import GO
from .records import expand, squeeze


class KeyState(Struct, gc=False):
    gate: str
    version: str
    """The token of the last run that changed it. Empty while it holds nothing."""
    memory: bytes | None
    transcript: list[bytes]


class KeyChange(Struct, gc=False):
    gate: str
    run: str
    version: str
    memory: bytes | None = None
    """Stored only if the run turns out to have succeeded."""
    start: int | None = None
    """Where `entries` go in the transcript, replacing any from there on."""
    entries: list[bytes] = []
    follows: bool = False
    """Whether they only follow those of an earlier change of this version."""


def load(db: Database, gate: str, cache: Mapping[str, KeyState]) -> KeyState:
    version, length, memory = db.one(
        "SELECT version, (SELECT coalesce(max(position) + 1, 0) FROM transcripts WHERE gate = keys.gate), memory "
        "FROM keys WHERE gate = ?",
        gate,
    ) or ("", 0, None)
    known = cache.get(gate)
    if known is not None and (known.version, len(known.transcript)) == (version, length):
        return KeyState(gate, version, memory, known.transcript)
    return KeyState(gate, version, memory, _transcript(db, gate) if length else [])


def look(db: Database, gate: str, transcript: bool) -> KeyState:
    """The key as a reader sees it, in which a pending erasure has already happened."""
    row = db.one("SELECT version, memory FROM keys WHERE gate = ? AND erase = 0", gate)
    if row is None:
        return KeyState(gate, "", None, [])
    return KeyState(gate, row[0], row[1], _transcript(db, gate) if transcript else [])


def _transcript(db: Database, gate: str) -> list[bytes]:
    return [expand(data) for (data,) in db.all("SELECT data FROM transcripts WHERE gate = ? ORDER BY position", gate)]


def change(db: Database, change: KeyChange, succeeded: bool) -> None:
    gate, start = change.gate, change.start
    if change.memory is not None and succeeded:
        db.run("UPDATE keys SET memory = ?, version = ? WHERE gate = ?", change.memory, change.version, gate)
    if start is not None:
        if not change.follows:
            db.run("UPDATE keys SET version = ? WHERE gate = ?", change.version, gate)
            db.run("DELETE FROM transcripts WHERE gate = ? AND position >= ?", gate, start)
        db.run_rows(
            "INSERT INTO transcripts (gate, position, data) SELECT * FROM {rows}",
            "tib",
            [(gate, position, squeeze(data)) for position, data in enumerate(change.entries, start)],
        )


def leave(db: Database, run: str, gate: str) -> None:
    """Takes a finished run out of its key's queue, and gives the key to the next."""
    row = db.one("SELECT holder, erase, version FROM keys WHERE gate = ?" + db.lock_rows, gate)
    db.run("UPDATE runs SET gate = NULL, turn = NULL, under = NULL WHERE id = ?", run)
    if row is None or row[0] != run:
        return
    if row[1]:
        _erase(db, gate)
    # Others in the queue may have ended in this same batch, and have yet to leave.
    (heir,) = db.one("SELECT id FROM runs WHERE gate = ? AND finished IS NULL ORDER BY turn LIMIT 1", gate) or (None,)
    if heir is None and (row[1] or not row[2]):
        db.run("DELETE FROM keys WHERE gate = ?", gate)
        return
    db.run("UPDATE keys SET holder = ? WHERE gate = ?", heir, gate)
    if heir is not None:
        db.run(f"UPDATE runs SET ready = {GO} WHERE id = ? AND ready IS NULL AND owner IS NULL", heir)
        db.announce()


def forget(db: Database, gate: str) -> bool:
    """Erases the key, or has it erased when the run in progress ends, since that run replays against it."""
    row = db.one("SELECT holder, version, erase FROM keys WHERE gate = ?" + db.lock_rows, gate)
    if row is None:
        return False
    holder, version, erasing = row
    if holder is None:
        _erase(db, gate)
        db.run("DELETE FROM keys WHERE gate = ?", gate)
    elif db.one("SELECT 1 FROM runs WHERE id = ? AND status = 'queued'" + db.lock_rows, holder):
        _erase(db, gate)
    else:
        db.run("UPDATE keys SET erase = 1 WHERE gate = ?", gate)
    return bool(version) and not erasing


def _erase(db: Database, gate: str) -> None:
    db.run("UPDATE keys SET memory = NULL, version = '', erase = 0 WHERE gate = ?", gate)
    db.run("DELETE FROM transcripts WHERE gate = ?", gate)
