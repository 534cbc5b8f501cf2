"""The numbered things that a run does, each settled by one entry of its journal."""

from typing import TYPE_CHECKING, Any, Protocol

from ..durable import codec, failures
from ..durable.errors import Unreadable
from ..durable.records import CLOSED, ERROR, OK, SEEN, WITHDRAWN, Entry
from ..durable.replay import describe, has, outcome_of
from . import checks
from .checks import Duration
from .errors import CallCancelled, Unwind, WaitTimeout, WrongPlace
from .futures import Future, Outcome

if TYPE_CHECKING:
    from .execution import Execution
    from .tasks import Task

UNREAD: Any = object()
NO_NOTES: list[Entry] = []
MOST_POLLS = 1_000_000


class Watcher(Protocol):
    def wake(self, operation: "Operation") -> None: ...


class Operation(Future[Any]):
    __slots__ = (
        "cancelling",
        "data",
        "digest",
        "excused",
        "forsaken",
        "kind",
        "name",
        "notes",
        "op",
        "order",
        "point",
        "polls",
        "run",
        "shielded",
        "text",
        "value",
        "watchers",
    )

    deadline: float | None = None
    """When it next needs its run loaded, if nothing else happens."""
    always_noted = True
    """Whether it leaves an entry as soon as it is made."""
    lingers = True
    """Whether its run's end waits for it."""
    point: tuple[int, int] | None
    """Set on a failure or a timeout: where a retry of the run goes on from, if this is what failed it.

    That is where an action first noticed, and None until one has.
    """

    def __init__(self, run: "Execution", name: str, digest: int = 0, text: str = "") -> None:
        """Numbers the operation and matches it against the journal. May suspend."""
        self.op = op = run.begin_operation()
        self.run = run
        self.name = name
        self.digest = digest
        self.text = text
        self.shielded = run.task.shields > 0  # pyright: ignore[reportOptionalMemberAccess]
        self.order = 0
        """Its place among the run's settled operations; 0 until it settles."""
        self.kind = OK
        self.data: bytes = b""
        self.value = UNREAD
        """What `data` holds. Both may be set before it settles, by whoever makes the entry."""
        self.watchers: list[Watcher] = []
        self.cancelling = self.excused = self.forsaken = False
        self.notes = NO_NOTES
        if run.replay is not None and (notes := run.match(op, name, digest, text, self.always_noted)):
            self.notes, self.excused = notes, has(notes, SEEN)
        run.open[op] = self

    def start(self) -> None:
        """Launches it, unless the journal is still being replayed or has its outcome."""
        if self.op < 0 and (outcome := outcome_of(self.notes)) is not None:
            self.settle(outcome.kind, outcome.data)
        elif self.run.live:
            self.launch()

    def launch(self) -> None:
        """Sets in motion whatever will settle it."""

    def release(self) -> None:
        """Undoes `launch`, since it has settled or its run is leaving memory."""

    def stop(self) -> None:
        """Acts on a cancel. Replay does the same at the same point, so no entry has to settle it."""
        self.note_once(CLOSED)
        self.settle(WITHDRAWN, b"")

    def holds_off_cancel(self) -> bool:
        """Whether a wait for it returns even though the run is stopping."""
        return False

    def park(self, task: "Task", timer: "Operation | None") -> None:
        """Suspends the running task until this or the timer settles, or the run stops. Raises Unwind."""
        task.parked = self
        task.refusals = 0
        watchers = self.watchers
        watchers.append(task)
        if timer is None:
            task.continuation.suspend()
        else:
            timer.watchers.append(task)
            task.continuation.suspend()
            if task in timer.watchers:
                timer.watchers.remove(task)
        if watchers and task in watchers:
            watchers.remove(task)
        if task.errand is not None:
            errand, task.errand = task.errand, None
            errand()
        if self.run.unwinding:
            self.run.refuse(task, Unwind)

    def note(self, kind: int, data: bytes = b"", time: float = 0, since: float = 0) -> None:
        run = self.run
        entry = Entry(kind, self.op, run.clock.now(), data, self.name, self.digest, self.text, time, since)
        if self.notes is NO_NOTES:
            self.notes = [entry]
        else:
            self.notes.append(entry)
        run.record(entry)

    def note_once(self, kind: int) -> bool:
        """Notes something that replay does again, unless the journal has it or may yet prove not to fit."""
        replay = self.run.replay
        if has(self.notes, kind) or (replay and replay.records and not self.notes):
            return False
        self.note(kind)
        return True

    def spare(self) -> list[Entry]:
        """What the same operation came to before its run was retried."""
        replay = self.run.replay
        return NO_NOTES if replay is None else replay.spare(self.op, self.name, self.digest)

    def settle(self, kind: int, data: bytes) -> None:
        run = self.run
        del run.open[self.op]
        self.order = run.settled = run.settled + 1
        if data is not self.data:
            self.data, self.value = data, UNREAD
        self.release()
        if kind:
            self.kind = kind
            if kind == ERROR and self.op > 0:
                run.note_failure(self, run.point() if self.watchers or has(self.notes, SEEN) else None)
        for watcher in self.watchers:
            watcher.wake(self)
        self.watchers.clear()

    def read(self) -> Any:
        """The value or the error that it settled with."""
        if self.value is UNREAD:
            try:
                if self.kind == OK:
                    self.value = codec.decode(self.data, strict=True)
                elif self.kind == ERROR:
                    self.notice()
                    self.value = failures.decode_error(self.data, strict=True)
                    self.excuse()
                else:
                    self.value = CallCancelled(f"{self} was cancelled.")
            except Unreadable as error:
                raise self.run.halt(f"the outcome of {self} cannot be read. {error}", self.op) from None
        return self.value

    def notice(self) -> None:
        """Says that what an action does from here on may depend on how this settled."""
        if self.kind == ERROR and self.op > 0 and self.point is None:
            self.run.note_failure(self, (self.run.applied, self.run.ops))

    def excuse(self) -> None:
        """Keeps its failure from failing the run, since the action has seen it or does not want it."""
        task = self.run.task
        if self.kind == ERROR and self.op > 0 and task is not None and task.scope is not None:
            self.note_once(SEEN)
        self.excused = True
        self.run.unseen.pop(self.op, None)

    def request_stop(self) -> None:
        if not self.order and not self.cancelling:
            self.cancelling = self.excused = True
            self.stop()

    def result(self, timeout: Duration | None = None) -> Any:
        if timeout is None:
            self.run.wait_until(self, None)
        elif not self.run.wait_for(self, checks.seconds(timeout, "timeout")):
            raise self.timed_out()
        value = self.read() if self.value is UNREAD else self.value
        if self.kind != OK:
            raise value
        return value

    def wait(self, timeout: Duration | None = None) -> Outcome[Any]:
        self.run.wait_for(self, None if timeout is None else checks.seconds(timeout, "timeout"))
        return self.outcome()

    def outcome(self) -> Outcome[Any]:
        if not self.order:
            return Outcome(None, self.timed_out())
        value = self.read()
        return Outcome(value) if self.kind == OK else Outcome(None, value)

    def timed_out(self) -> WaitTimeout:
        self.forsaken = self.excused = True
        return self.run.wait_timeout(f"The wait for {self} timed out.")

    def cancel(self) -> bool:
        self.run.enter()
        self.notice()
        unfinished = not self.order
        self.request_stop()
        self.cancelling = True
        self.excuse()
        return unfinished

    def done(self) -> bool:
        run = self.run
        run.enter()
        self.notice()
        if not self.order:
            # Nothing settles while the action runs, so such a loop would hold the mailbox for ever.
            since, count = getattr(self, "polls", (0, 0))
            self.polls = run.settled, (count := count + 1 if since == run.settled else 1)
            if count > MOST_POLLS:
                raise WrongPlace(f"A loop on done() never ends: {self} finishes only during a wait. Use wait().")
        return self.order > 0

    def __str__(self) -> str:
        return describe(self.name, self.text)

    def __repr__(self) -> str:
        return f"<Future of {self}>"
