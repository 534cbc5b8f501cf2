"""A stored journal, sorted for matching against what the code does this time."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from .errors import Unreadable
from .records import (
    CANCEL,
    CHILD,
    CLOSED,
    CONTINUED,
    DETACHED,
    DONE,
    ERROR,
    KEY,
    OK,
    PATCH,
    PENDING,
    PUBLISHED,
    REWIND,
    STOP,
    TIMER,
    UNKNOWN,
    WAIT,
    WITHDRAWN,
    Entry,
    unpack_page,
    unpack_point,
)

Origin = tuple[int, int]
"""What names an operation across retries: the number that it first had, and how many had that number before it."""


class Replay:
    def __init__(self, pages: Iterable[tuple[int, bytes]] = ()) -> None:
        """Sorts pages of (length so far, data). Raises Unreadable."""
        self.steps: list[Entry] = []
        self.records: dict[int, list[Entry]] = {}
        """The entries of each operation that the code has yet to reach."""
        self.spares: dict[int, list[Entry]] = {}
        """Entries that the code need not reach, and reuses if it does: those that an operation had before
        a retry, and those made inside marked callables."""
        self.unclaimed: dict[str, Entry] = {}
        """By id, the endings of detached children that the code has yet to submit again after a retry."""
        self._known: dict[int, tuple[tuple[str, int], Origin]] = {}
        """The name, digest and origin of each operation from before a retry, by the number that it has now."""
        self._undone: defaultdict[tuple[str, int], deque[tuple[list[Entry], Origin]]] = defaultdict(deque)
        """The entries and origin of each that has no number now, by name and digest."""
        self._uses: Counter[int] = Counter()
        self.patches: set[str] = set()
        self.applied = -1
        self.stop: Entry | None = None
        self.key: Entry | None = None
        self.began: float | None = None
        self.timed_from: float | None = None
        """When the run's timeout began to count, which a retry moves."""
        self.retries = 0
        length = 0
        for end, data in pages:
            page = unpack_page(data)
            length += len(page.entries)
            if length != end:
                raise Unreadable(f"The journal has {length} entries where it should have {end}.")
            self.applied = max(self.applied, page.applied)
            for entry in page.entries:
                self.add(entry)

    def add(self, entry: Entry) -> None:
        kind, op = entry.kind, entry.op
        if kind <= DONE:
            if op < 0:
                self.spares.setdefault(op, []).append(entry)
                return
            if kind <= DETACHED:
                self.steps.append(entry)
            if op:
                self.records.setdefault(op, []).append(entry)
        elif kind == PATCH:
            self.patches.add(entry.name)
        elif kind == STOP:
            self.stop = entry
        elif kind == KEY:
            self.key = entry
        elif kind == CONTINUED:
            self.began, self.timed_from = entry.at, entry.time
        elif kind == REWIND:
            self.rewind(entry)

    def rewind(self, entry: Entry) -> None:
        point = unpack_point(entry.data)
        steps, ops, failed = point.steps, point.ops, set(point.failed)
        for op, (first, *_) in sorted(self.records.items()):
            self.recall(op, first.name, first.digest)
            if op not in self._known:
                self._known[op] = (first.name, first.digest), self.origin_of(op)
                self._uses[op] += 1
        for op in sorted((op for op in self._known if op > ops), reverse=True):
            self._set_aside(op, self.records.pop(op, []))
        # Successes first, or a loop that tried twice would do again what its second try had done.
        for what, queue in self._undone.items():
            self._undone[what] = deque(sorted(queue, key=lambda earlier: not has(earlier[0], OK)))
        for op in [op for op, entries in self.spares.items() if op < 0 and _is_plain_failure(entries)]:
            del self.spares[op]
        undone = self.steps[steps:]
        self.steps[steps:] = [step for step in undone if not step.op and step.kind != CANCEL]
        # A step for no operation takes each one's place, so that the run's clock moves as it did.
        self.steps = [Entry(OK, 0, step.at) if step.op in failed else step for step in self.steps]
        reopened = failed | {step.op for step in undone}
        settled = {step.op for step in self.steps}
        for op, entries in list(self.records.items()):
            if op not in settled and (op in reopened or entries[-1].kind == CLOSED):
                self._reopen(op, entries)
        self.applied, self.stop, self.timed_from = -1, None, entry.at
        self.retries += 1

    def _reopen(self, op: int, entries: list[Entry]) -> None:
        first = entries[0]
        kept = [entry for entry in entries if entry.kind in (CHILD, TIMER, WAIT, PUBLISHED, DONE)]
        if first.kind == TIMER:
            if first.name == "timeout":
                # The wait starts over, which the missing deadline says.
                kept = [Entry(TIMER, op, first.at, b"", first.name)]
        elif outcome_of(entries) is not None:
            self.spares[op] = entries
        elif first.kind != CHILD:
            kept = [entry for entry in entries if entry.kind != CLOSED]
        if kept:
            self.records[op] = kept
        else:
            del self.records[op]

    def _set_aside(self, op: int, entries: list[Entry]) -> None:
        what, origin = self._known.pop(op)
        spare = self.spares.pop(op, [])
        # One that was stopped before it got anywhere must not hide what it came to in an earlier try.
        telling = any(entry.kind in (OK, ERROR, PENDING, CHILD, DONE) for entry in entries)
        self._undone[what].appendleft((entries if telling else spare or entries, origin))

    def recall(self, op: int, name: str, digest: int) -> None:
        """Pairs an operation with the first of those that a retry went back over and that is the same.

        It need not have the same number, since the code may do more or less once nothing fails.
        """
        what = name, digest
        if op in self._known:
            if self._known[op][0] == what:
                return
            self._set_aside(op, [])
        if self._undone.get(what):
            self.spares[op], origin = self._undone[what].popleft()
            self._known[op] = what, origin

    def origin_of(self, op: int) -> Origin:
        return self._known[op][1] if op in self._known else (op, self._uses[op])

    def spare(self, op: int, name: str, digest: int) -> list[Entry]:
        entries = self.spares.get(op, [])
        return entries if entries and (entries[0].name, entries[0].digest) == (name, digest) else []

    def timers(self) -> list[tuple[float, int]]:
        """The deadline and number of each open timer, the latest first."""
        lasts = (entries[-1] for entries in self.records.values())
        return sorted(((last.time, last.op) for last in lasts if last.kind == TIMER and last.time), reverse=True)

    def unknown(self) -> dict[int, Entry]:
        """The guarded calls whose outcome somebody must supply, each with the entry that says why."""
        found = {op: entries[-1] for op, entries in (self.spares | self.records).items()}
        return {op: entry for op, entry in found.items() if entry.kind == UNKNOWN}


def has(entries: list[Entry], kind: int) -> bool:
    for entry in entries:  # noqa: SIM110 - a generator costs several times as much, for each record of a replay
        if entry.kind == kind:
            return True
    return False


def _is_plain_failure(entries: list[Entry]) -> bool:
    return has(entries, ERROR) and not has(entries, PENDING) and not has(entries, CHILD)


def outcome_of(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.kind <= WITHDRAWN), None)


def describe(name: str, text: str) -> str:
    """An operation as a person would write it: download('a.txt'), or ctx.receive('approval')."""
    verb, _, subject = name.partition(" ")
    if verb == "call":
        return f"{subject}({text})"
    if verb == "submit":
        return f"ctx.submit({subject}{', ' if text else ''}{text})"
    if verb == "timeout":
        return "a wait with a timeout"
    return f"ctx.{verb}({repr(subject) if subject else text})"
