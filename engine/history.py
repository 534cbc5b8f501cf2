"""A run's journal, as records for people to read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ..durable import codec, failures
from ..durable import records as kinds
from ..durable.records import Entry, unpack_page, unpack_point
from ..durable.replay import describe

_MARKS = {kinds.SIGNAL: "signal", kinds.CANCEL: "cancel", kinds.PATCH: "patch", kinds.REWIND: "retry"}
_STATUSES = {
    kinds.OK: "succeeded",
    kinds.ERROR: "failed",
    kinds.WITHDRAWN: "cancelled",
    kinds.CHILD: "waiting",
    kinds.TIMER: "waiting",
    kinds.WAIT: "waiting",
    kinds.PENDING: "pending",
    kinds.CLEAR: "queued",
    kinds.WRITTEN: "queued",
    kinds.RETRY: "retrying",
    kinds.UNKNOWN: "unknown",
    kinds.DONE: "succeeded",
}
_SETTLED = ("succeeded", "failed", "cancelled")
_APART = frozenset((*_MARKS, kinds.DETACHED, kinds.STOP, kinds.KEY))
"""Entries that are not about the operation with their number."""
_FINAL = frozenset((*_MARKS, kinds.OK, kinds.ERROR, kinds.WITHDRAWN, kinds.DONE))


@dataclass(slots=True)
class Record:
    """One operation of a run, or something that happened to it from outside, whose `number` is 0."""

    number: int
    kind: str
    """call, submit, sleep, timeout, receive, output, publish, send or tally; signal, cancel, patch or retry."""
    name: str
    arguments: str
    """A short view of them."""
    status: str
    """succeeded, failed, cancelled, waiting, queued, running, pending, retrying or unknown."""
    child: str | None = None
    late: bool = False
    """Whether its value or error came after it was given up, and so reached no one."""
    entries: list[Entry] = field(default_factory=list[Entry], repr=False)

    @property
    def value(self) -> Any:
        return codec.decode(data) if (data := self.stored_value) else None

    @property
    def error(self) -> BaseException | None:
        """What it ended with, or the last attempt's error while it is retrying."""
        return failures.decode_error(data) if (data := self.stored_error) else None

    @property
    def stored_value(self) -> bytes:
        entry = self._last(kinds.OK, kinds.LATE_OK, kinds.DONE, kinds.SIGNAL)
        return entry.data if entry else b""

    @property
    def stored_error(self) -> bytes:
        entry = self._last(kinds.OK, kinds.ERROR, kinds.LATE_ERROR, kinds.RETRY)
        return entry.data if entry and entry.kind != kinds.OK else b""

    @property
    def attempts(self) -> int:
        """How many have ended."""
        return sum(entry.kind in (kinds.OK, kinds.ERROR, kinds.RETRY) for entry in self.entries)

    @property
    def created(self) -> datetime:
        first = self.entries[0]
        return _time(first.since or first.at)

    @property
    def started(self) -> datetime | None:
        """When a call's last attempt got a thread."""
        entry = self._last(kinds.OK, kinds.ERROR, kinds.SLOW)
        return _time(entry.time) if entry and entry.time else None

    @property
    def finished(self) -> datetime | None:
        return _time(self.entries[-1].at) if self.status in _SETTLED else None

    @property
    def due(self) -> datetime | None:
        """When a timer ends, or the next attempt starts."""
        entry = self._last(kinds.TIMER, kinds.RETRY)
        return _time(entry.time) if entry and self.status in ("waiting", "retrying") else None

    def _last(self, *wanted: int) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry.kind in wanted), None)

    def __str__(self) -> str:
        if not self.number:
            return f"{self.kind} {self.name}".rstrip()
        return describe(f"{self.kind} {self.name}".rstrip(), self.arguments)


class History:
    """A journal's records, in the order that they first reached it. Each is built only when it is asked for."""

    def __init__(self, pages: Iterable[tuple[int, bytes]]) -> None:
        """Raises Unreadable."""
        self._groups: list[list[Entry]] = []
        groups = self._groups
        current: dict[int, list[Entry]] = {}
        children: dict[bytes, list[Entry]] = {}
        for _, data in pages:
            for entry in unpack_page(data).entries:
                kind, op = entry.kind, entry.op
                if kind not in _APART:
                    group = current.get(op)
                    if group is not None:
                        group.append(entry)
                    elif op:
                        group = current[op] = [entry]
                        groups.append(group)
                    if kind == kinds.CHILD:
                        children[entry.data] = current[op]
                elif kind in _MARKS:
                    groups.append([entry])
                    if kind == kinds.REWIND:
                        # What is done again gets a new record, and the failure stays where it was.
                        ops = unpack_point(entry.data).ops
                        current = {n: group for n, group in current.items() if n <= ops and not _failed_call(group)}
                elif kind == kinds.DETACHED and (group := children.get(entry.text.encode())):
                    group.append(Entry(kinds.OK if entry.name == "succeeded" else kinds.ERROR, 0, entry.at, entry.data))

    def __len__(self) -> int:
        return len(self._groups)

    def records(self, start: int = 0, stop: int | None = None) -> list[Record]:
        return [_record(group) for group in self._groups[start:stop]]

    def unsettled(self) -> list[Record]:
        records = (_record(group) for group in self._groups if group[-1].kind not in _FINAL)
        return [record for record in records if record.status not in _SETTLED]


def _failed_call(group: list[Entry]) -> bool:
    return group[-1].kind != kinds.OK and (record := _record(group)).status == "failed" and not record.child


def _record(group: list[Entry]) -> Record:
    first = group[0]
    if first.kind in _MARKS:
        return Record(0, _MARKS[first.kind], first.name, "", "succeeded", entries=group)
    verb, _, name = first.name.partition(" ")
    record = Record(first.op, verb, name, first.text, "running")
    for entry in group:
        _update(record, entry)
    return record


def _update(record: Record, entry: Entry) -> None:
    kind = entry.kind
    record.entries.append(entry)
    if kind == kinds.CHILD:
        record.child = entry.data.decode()
    if kind in (kinds.LATE_OK, kinds.LATE_ERROR):
        record.late = True
        if record.status not in _SETTLED and len(record.entries) == 1:
            record.status = "cancelled"
    elif kind == kinds.CLOSED:
        # A cancelled child is still awaited, and its own ending settles the record.
        record.status = "succeeded" if entry.data else record.status if record.child else "cancelled"
    elif kind == kinds.SLOW and record.status not in _SETTLED:
        record.status = "running" if entry.time else "queued"
    elif kind in _STATUSES:
        record.status = "waiting" if kind == kinds.CLEAR and record.child else _STATUSES[kind]


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
