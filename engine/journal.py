"""A loaded run's journal: adding to it, and matching what the code does against what it holds."""

# Every Journal is an Execution, which is what the worker keeps.
# pyright: reportArgumentType=false

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING

from ..durable.records import DONE, UNKNOWN, Entry
from ..durable.replay import Replay, describe
from . import reasons
from .calls import Call
from .errors import Unwind
from .operations import Operation
from .tasks import Scheduler
from .tree import Tree
from .waits import NONE

if TYPE_CHECKING:
    from .worker import Worker


class Journal(Scheduler):
    """A part of `Execution`, which is what a method's `self` stands for."""

    __slots__ = (
        "applied", "cancels", "fresh", "halted", "length", "live", "open", "progressed", "replay",
        "scheduled", "steps", "stuck", "tree",
    )  # fmt: skip

    def __init__(self, worker: "Worker", id: str, context: Context, tree: Tree) -> None:
        Scheduler.__init__(self, worker, id, context)
        self.tree = tree
        self.steps: deque[Entry] = deque()
        """Those that the actions have yet to act on."""
        self.cancels = 0
        self.scheduled = self.progressed = False
        self.stuck: dict[Call, str] | None = None
        self.halted: str | None = None

    def _begin_journal(self) -> None:
        self.replay: Replay | None = None
        self.length = 0
        """How many entries the store and the batch have."""
        self.ops = 0
        self.applied: int = 0
        self.fresh: list[Entry] = []
        """Entries that the next commit stores."""
        self.open: dict[int, Operation] = {}
        self.live = True

    def record(self, entry: Entry) -> None:
        self.fresh.append(entry)
        self.worker.touched[self] = None

    def deliver(self, step: Entry) -> None:
        """Records a step, which fixes its place in every race. The actions act on it in their turn."""
        self.record(step)
        self.steps.append(step)
        self.progressed = True
        self.schedule()

    def expect_cancels(self, count: int) -> None:
        """Counts cancels among the steps, which hold back the tree's calls until the actions have heard them."""
        self.cancels += count
        self.tree.cancelling += count

    def schedule(self) -> None:
        if not self.scheduled:
            self.scheduled = True
            self.worker.runnable.append(self)

    def clear(self, answer: Entry) -> None:
        """A person says that a call in doubt did not run, or writes what it gave."""
        call = self.open.get(answer.op)
        replay = self.replay
        notes = call.notes if call else replay and (replay.records.get(answer.op) or replay.spares.get(answer.op))
        if notes and notes[-1].kind == UNKNOWN and not (self.live and call and not self.is_stuck(call)):
            notes.append(answer)
            self.record(answer)
            if isinstance(call, Call) and self.is_stuck(call):
                call.unstick()

    @property
    def replaying(self) -> bool:
        """Whether an earlier execution got further than this one has."""
        replay = self.replay
        return replay is not None and (bool(replay.records) or self.applied < replay.applied)

    @property
    def repeating(self) -> bool:
        """Whether the code that is running now has run before."""
        return self.replay is not None and self.applied <= max(self.replay.applied, 0)

    def match(
        self, op: int, name: str, digest: int, text: str, always_noted: bool, exact: bool = True
    ) -> list[Entry] | None:
        """The journal's entries for the operation that the code has just made. Halts on a mismatch."""
        replay = self.replay
        assert replay is not None
        if op < 0:
            return replay.spare(op, name, digest)
        entries = replay.records.pop(op, None)
        if entries is not None:
            first = entries[0]
            if first.name != name or (first.digest != digest and exact):
                raise self.halt(reasons.mismatch(first, name, text), op)
        elif always_noted and replay.records:
            raise self.halt(reasons.unexpected(name, text), op)
        if replay.retries:
            replay.recall(op, name, entries[0].digest if entries else digest)
        return entries

    def once(
        self, name: str, act: Callable[[int], bytes | None], digest: int, text: str = "", exact: bool = False
    ) -> bytes:
        """Does something that takes effect at once, unless the journal says that it has been done.

        After a retry it is done anew if the digest differs, or if it gave None, which means that it had no effect.
        Replay minds another digest only if it must be `exact`.
        """
        op = self.begin_operation(cancellable=False)
        replay = self.replay
        if replay is not None and (entries := self.match(op, name, digest, text, True, exact)):
            return entries[0].data
        spare = replay and replay.spare(op, name, digest)
        data = spare[0].data if spare and (op < 0 or spare[0].data != NONE) else act(op) or b""
        self.record(Entry(DONE, op, self.worker.clock.now(), data, name, digest, text))
        return data

    def halt(self, why: str, op: int = 0) -> Unwind:
        """Blocks the run. An action that finds out raises the result, and can do nothing more if it catches it."""
        if self.halted is None:
            self.halted = reasons.blocked(self.id, op, why)
            self.unwinding = True
            self.schedule()
        return Unwind()

    def stick(self, call: Call, why: str) -> None:
        self.stuck = self.stuck or {}
        self.stuck[call] = reasons.blocked(self.id, call.op, why)
        self.worker.touched[call.run] = None

    def is_stuck(self, call: Operation) -> bool:
        return self.stuck is not None and call in self.stuck

    def unstick(self, call: Call) -> None:
        if self.stuck and self.stuck.pop(call, None):
            self.worker.touched[call.run] = None

    def _halt_unreached(self, what: str) -> None:
        assert self.replay is not None
        op, (first, *_) = min(self.replay.records.items(), default=(0, [None]))
        has = describe(first.name, first.text) if first else "more that happened"
        self.halt(f"the journal has {has}, but the code {what} before that. {reasons.RESTORE}", op)
