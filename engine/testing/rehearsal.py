"""Replaying one stored run with nothing attached: no call starts, and no store is there to write to."""

import inspect
import os
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import msgspec

from ...durable import codec, failures, fingerprint, keys, queries
from ...durable.database import Database, Row
from ...durable.display import preview
from ...durable.errors import BideError, Unreadable
from ...durable.queues import gate_of
from ...durable.records import FINISHED, Entry, RunRow, unpack_setup
from ...durable.replay import Replay
from ...mailbox import Boundary, Clock, Lane, Pool
from ...mailbox.threads import start_thread
from .. import reasons
from ..definitions import Agent, Definition, Job
from ..execution import Execution
from ..ids import Ids
from ..tree import Tree
from ..watchers import Watchers
from ..worker import RUN_BUDGET, Worker, running
from .findings import Finding, Kind, from_reason, place_from

T = TypeVar("T")


class StoredRun(msgspec.Struct):
    row: RunRow
    pages: list[Row]
    result: bytes | None
    key: keys.KeyState | None

    def replayable(self) -> bool:
        """A finished run is not, if it ended without its code or its key may have changed since it began."""
        if self.row.status not in FINISHED:
            return True
        try:
            replay = Replay(self.pages)
        except Unreadable:
            return True
        return (self.row.status == "succeeded" or replay.stop is not None) and (not replay.key or bool(self.key))


def read_run(db: Database, id: str) -> StoredRun | None:
    found = db.one(f"SELECT result, {', '.join(RunRow.__struct_fields__)} FROM runs WHERE id = ?", id)
    if found is None:
        return None
    row = RunRow(*found[1:])
    holds_key = row.key is not None and row.status not in FINISHED
    key = keys.load(db, gate_of(row.agent, row.key or ""), {}) if holds_key else None
    return StoredRun(row, queries.pages(db, id), found[0], key)


def as_mailbox(work: Callable[[], T]) -> T:
    """Runs `work` on a thread where actions are refused what they are refused in an engine."""
    answer: SimpleQueue[Callable[[], T]] = SimpleQueue()

    def run() -> None:
        try:
            value = work()
            answer.put(lambda: value)
        except BaseException as error:
            answer.put(lambda fault=error: _raise(fault))

    start_thread("mailbox", run)
    return answer.get()()


def _raise(error: BaseException) -> Any:
    raise error


def rehearse(stored: StoredRun, agents: dict[str, Definition], kind: Kind) -> Finding | None:
    """What keeps the code from fitting the run, if anything. Call it through `as_mailbox`."""
    row = stored.row
    definition = agents.get(row.agent)
    if definition is None:
        return Finding(kind, f"the code has no agent {row.agent}.", row.id)
    try:
        args, kwargs = codec.decode(row.input, strict=True)
        definition.check_input(tuple(args), kwargs, ())
        replay, setup = Replay(stored.pages), unpack_setup(row.setup)
    except (BideError, msgspec.DecodeError) as error:
        return Finding(kind, str(error), row.id, line=_first_line(definition))
    if row.started is None:
        return None
    clock = Clock()
    nowhere = cast(Database, SimpleNamespace(shared=False))
    worker = running.worker = _Stage(nowhere, agents, Boundary(Pool(1), Lane()), clock, Ids(clock), Watchers(), 1)
    run = _Rehearsed(worker, row, definition, setup, Tree(row.root, row.top, Context(), {}), Context())
    run.restore(replay)
    if stored.key is not None:
        run.hold_key(msgspec.structs.replace(stored.key, transcript=list(stored.key.transcript)))
    try:
        # Its new children are put in line too, and are never run.
        while run in worker.runnable or not run.begun:
            worker.runnable.clear()
            worker.budget = RUN_BUDGET
            run.advance()
        return _verdict(run, replay, stored, kind)
    finally:
        run.release()
        run.forget()
        worker.continuations.close()


def _verdict(run: "_Rehearsed", replay: Replay, stored: StoredRun, kind: Kind) -> Finding | None:
    line = run.waits_at() or _first_line(run.definition)
    if run.halted is not None:
        return from_reason(kind, run.id, run.halted, line)
    if stored.row.status in FINISHED:
        then, now = _ending(stored.row.status, stored.result), run.ending and _ending(*run.ending)
        if now is None or now[0] != then[0]:
            does = now[1] if now else "does not end"
            return Finding(kind, f"the run {then[1]}, but on the same records the code {does}.", run.id, line=line)
    elif run.raised is not None and run.raised[0] <= replay.applied and replay.stop is None:
        error = run.raised[1]
        message = f"the code raises {error!r} where the run had gone on, which would fail it."
        return Finding(kind, message, run.id, line=reasons.place_of(error))
    return None


def _ending(status: str, result: bytes | None) -> tuple[object, str]:
    """What to compare, and what to say."""
    if status == "succeeded":
        value = codec.decode(result or b"")
        return fingerprint.digest(value), f"returned {preview(value)}"
    if status not in FINISHED:
        return status, "called continue_as"
    error = failures.decode_error(result or b"")
    return (status, type(error).__name__), f"raised {type(error).__name__}"


def _first_line(definition: Definition) -> str | None:
    actions = definition.actions if isinstance(definition, Agent) else [cast("Job[..., Any]", definition)]
    code = getattr(inspect.unwrap(actions[0].fn), "__code__", None) if actions else None
    return code and f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"


class _Stage(Worker):
    """A worker that never takes a turn, so that whatever a run asks for stays in its batch."""

    observed = False

    def send(self, run: str, entry: Entry) -> None:
        pass

    def block(self, run: Execution) -> None:
        pass

    def end(self, run: Execution, status: str, result: bytes) -> None:
        run.ending, run.unwinding = (status, result), True


class _Rehearsed(Execution):
    raised: tuple[int, BaseException] | None = None
    """The first error out of an action, after how many steps."""

    def task_raised(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.raised = self.raised or (self.applied, error)
        super().task_raised(error)

    def waits_at(self) -> str | None:
        frames = (task.continuation.gr_frame for task in self.tasks if task.parked is not None)
        return next((place_from(frame) for frame in frames if frame is not None), None)

    def _go_live(self) -> None:
        assert self.replay is not None
        if self.replay.records:
            super()._go_live()
        else:
            self.live = True

    def _continue(self, input: bytes) -> None:
        self.ending, self.unwinding = ("continued", b""), True
