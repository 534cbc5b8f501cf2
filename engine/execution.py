"""A loaded run. It applies one step of its journal, lets its actions run until all wait, and repeats.

Replay and live execution are the same loop. They differ only in where the steps come from, and in
that operations are launched only once the stored steps are used up. Nothing here touches the store.
"""

import heapq
import math
import traceback
from contextvars import Context as Variables
from types import CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, cast

from ..durable import codec, failures
from ..durable.errors import Unreadable, Unstorable
from ..durable.keys import KeyState
from ..durable.records import (
    CANCEL,
    CONTINUED,
    DETACHED,
    SIGNAL,
    STOP,
    WITHDRAWN,
    Entry,
    Event,
    RunRow,
    Setup,
    pack,
)
from ..durable.replay import Replay
from ..mailbox import Timer
from . import reasons
from .children import Child, heritage_of
from .context import Context, Locals
from .definitions import Agent, Definition, Input, Job
from .errors import Cancelled, Continue, RunCancelled, Unwind, WaitTimeout, WrongType, is_fault
from .journal import Journal
from .keyed import Keyed
from .logs import logger
from .operations import Operation
from .suspects import Moment
from .tree import Tree
from .waits import NONE, Signals, Sleep

if TYPE_CHECKING:
    from .worker import Worker

_NO_FAILURES: "dict[int, Operation]" = {}


class Execution(Journal):
    __slots__ = (
        "_detached", "_locals", "_signals", "_timer", "begun", "busy", "cancel", "clock",
        "definition", "ending", "error", "heritage", "keyed", "loaded_children", "loaded_length", "now", "parent",
        "reconcile_after", "result", "row", "settled", "setup", "span", "stored", "successor", "token", "unseen",
        "winding_down", "working",
    )  # fmt: skip

    def __init__(
        self, worker: "Worker", row: RunRow, definition: Definition, setup: Setup, tree: Tree, context: Variables
    ) -> None:
        Journal.__init__(self, worker, row.id, context, tree)
        self.row = row
        self.definition = definition
        self.setup = setup
        self.clock = worker.clock
        self.parent: Execution | None = None
        self.loaded_children = 0
        self.loaded_length = 0
        self.stored: str | None = None
        """The status that the store has; None while it has no row."""
        self.working = False
        self.busy = 0
        """How many of its calls are running, or waiting for a thread or a limit."""
        self.reconcile_after = 0.0
        self.ending: tuple[str, bytes] | None = None
        self.keyed: Keyed | None = None
        self.span: Any = None
        self._timer: Timer | None = None
        self._begin_life(row.started or row.created)

    def _begin_life(self, now: float) -> None:
        self.token = self.row.token or self.id
        self.heritage = heritage_of(self.row, self.setup)
        self.now = now
        self._begin_journal()
        self.settled = 0
        self.unseen = _NO_FAILURES
        self.begun = self.winding_down = False
        self.result = NONE
        self.error: bytes | None = None
        self.cancel: Entry | None = None
        self.successor: bytes | None = None
        self._signals: Signals | None = None
        self._detached: dict[str, Child] | None = None
        self._locals: Locals | None = None

    def restore(self, replay: Replay) -> None:
        self.replay = replay
        self.live = False
        self.loaded_length = self.length
        self.now = replay.began or self.now
        self.row.started = replay.timed_from or self.row.started
        self.steps += replay.steps
        self.expect_cancels(sum(step.kind == CANCEL for step in replay.steps))
        replay.steps = []

    def hold_key(self, state: KeyState) -> None:
        self.keyed = Keyed(self, state)

    # The loop.

    def advance(self) -> None:
        """Runs until there is nothing to do, or the worker's budget is spent."""
        worker, ready, steps = self.worker, self.ready, self.steps
        while not self.unwinding and (ready or steps or not (self.tasks and self.live)):
            if worker.budget <= 0:
                worker.runnable.append(self)
                return
            worker.budget -= 1
            if steps and self.tasks and not ready:
                self._apply(steps.popleft())
            elif not ready and not self._move_on():
                break
            if ready and not self.unwinding:
                self.resume(ready.popleft())
        self.scheduled = False
        if self.halted is not None and self.ending is None:
            worker.block(self)

    def _move_on(self) -> bool:
        """Does what comes next when no action can. False if that is to wait for open operations."""
        if not self.begun:
            self._begin()
        elif not self.tasks and self._wind_down():
            return True
        elif self.steps:
            self._apply(self.steps.popleft())
        elif not self.live:
            self._go_live()
        elif self.open:
            return False
        else:
            self._end()
        return True

    def _begin(self) -> None:
        self.begun = True
        if self.span is None and self.worker.spans is not None:
            self.worker.spans.begin_run(self)
        if self.replay is None:
            if self.cancels:
                # It has done nothing, so it has nothing to undo.
                self.end_cancelled(self._cancel_or(next(step for step in self.steps if step.kind == CANCEL)))
                return
            self._start_deadline()
        self.spawn(self._run_input, self.context.copy())

    def _run_input(self) -> None:
        try:
            args, kwargs = codec.decode(self.row.input, strict=True)
        except (Unreadable, TypeError, ValueError) as error:
            raise self.halt(f"its input cannot be read. {error}") from None
        definition = self.definition
        if isinstance(definition, Job):
            fn = cast("Job[..., Any]", definition).fn
            value = fn(Context(self), *args, **kwargs)
            _check_returned(fn, value)
            if value is not None and not self.unwinding:
                self.result = codec.encode(value, f"the result of {definition.name}()")
        else:
            definition.check_input(tuple(args), kwargs, ())
            Context(self).emit(Input(*args))

    def run_action(self, fn: Any, event: object) -> None:
        task = self.enter()
        if not self.stopping or task.shields:
            _check_returned(fn, fn(Context(self), event))

    def _apply(self, step: Entry) -> None:
        kind = step.kind
        if (op := step.op) >= 0:
            self.applied += 1
            if step.at > self.now:
                self.now = step.at
        if kind <= WITHDRAWN:
            operation = self.open.get(op)
            if operation is not None:
                operation.settle(kind, step.data)
            elif self.replay is not None:
                if op < 0:
                    self.replay.add(step)
                elif op in self.replay.records:
                    self._halt_unreached("was waiting" if self.tasks else "had ended")
        elif kind == SIGNAL:
            self.signals().offer(step)
        elif kind == DETACHED:
            if child := self.detached().get(step.text):
                child.ended(step)
            elif self.replay is not None and self.replay.retries:
                self.replay.unclaimed[step.text] = step
        else:
            if self.cancel is None or not step.name:
                self.cancel = step
            self._stop(None, self.point())
            self.expect_cancels(-1)
            # A waiter has passed over blocked runs that this cancel might reach.
            self.worker.commits.news += (self.id, self.tree.top)

    def _go_live(self) -> None:
        assert self.replay is not None
        if self.replay.records:
            self._halt_unreached("was waiting" if self.tasks else "had ended")
            return
        if self._timer is None and not self.stopping:
            self._start_deadline()
            if self.steps:
                return
        self.live = True
        # Deadlines that passed meanwhile fire as they are launched, so the earliest go first.
        for operation in sorted(self.open.values(), key=lambda operation: operation.deadline or math.inf):
            if not operation.order:
                operation.launch()

    def deadline(self) -> float | None:
        seconds = self.definition.timeout_seconds if self.setup.timeout is None else self.setup.timeout
        if seconds is None or self.stopping:
            return None
        return (self.row.started or self.row.created) + seconds

    def _timeout(self) -> Entry | None:
        deadline = self.deadline()
        return None if deadline is None else Entry(CANCEL, 0, deadline, name="timeout")

    def _start_deadline(self) -> None:
        if self._timer is None and (timeout := self._timeout()):
            self._timer = self.worker.at(timeout.at, lambda: self.worker.receive(self, timeout))

    def overdue(self) -> Entry | None:
        """What it ends with if its timeout has passed."""
        timeout = self._timeout()
        if timeout is None or timeout.at > self.clock.now():
            return None
        return self._cancel_or(timeout)

    def _cancel_or(self, timeout: Entry) -> Entry:
        """A cancel among the steps outranks a timeout."""
        return next((step for step in self.steps if step.kind == CANCEL and not step.name), timeout)

    # Waiting.

    def wait_for(self, operation: Operation, seconds: float | None) -> bool:
        """Like `wait_until`, with a timer of its own. May suspend."""
        if seconds is None or operation.order:
            return self.wait_until(operation, None)
        timer = Sleep(self, "timeout", seconds)
        try:
            return self.wait_until(operation, timer)
        finally:
            if not self.unwinding:
                timer.request_stop()

    def timed_out(self, timer: Operation) -> None:
        self.locals().suspects.timed_out = timer

    def wait_timeout(self, message: str) -> WaitTimeout:
        error = WaitTimeout(message)
        if (timer := self.locals().suspects.timed_out) is not None:
            timer.value = error
        return error

    def signals(self) -> Signals:
        self._signals = self._signals or Signals()
        return self._signals

    def detached(self) -> dict[str, Child]:
        if self._detached is None:
            self._detached = {}
        return self._detached

    def locals(self) -> Locals:
        self._locals = self._locals or Locals(self)
        return self._locals

    def announce(self, kind: str, data: bytes = b"", op: int = 0) -> None:
        self.tree.add(Event("" if self.id == self.tree.top else self.id, self.row.agent, kind, data, op))

    # Stopping and ending.

    def point(self) -> Moment:
        """Just before the step that is being applied."""
        return self.applied - 1, self.ops

    def note_failure(self, operation: Operation, point: Moment | None) -> None:
        operation.point = point
        self.locals().suspects.failed.append(operation)
        if not operation.excused:
            if self.unseen is _NO_FAILURES:
                self.unseen = {}
            self.unseen[operation.op] = operation

    def task_raised(self, error: BaseException) -> None:
        if isinstance(error, Continue):
            return
        if isinstance(error, Cancelled):
            if not self.stopping:
                self.cancel = Entry(CANCEL, 0, self.now)
                self._stop(None, (self.applied, self.ops))
        elif is_fault(error):
            logger(run=self.id).error("an action raised a fault", exc_info=error)
            detail = "".join(traceback.format_exception(error, limit=-3))
            shown = reasons.show(error)
            self.halt(f"its action raised {shown}, which is not an outcome. Retry the run, or restart.\n{detail}")
        else:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        replay = self.replay
        if replay is not None and not self.stopping:
            stop = replay.stop
            if self.applied < stop.op if stop else self.replaying:
                self._halt_unreached(f"raised {reasons.show(error)} ({reasons.place_of(error)})")
                return
        if self.error is None:
            self.error = failures.encode_error(error)
        self._stop(error, (self.applied, self.ops))

    def _stop(self, error: BaseException | None, moment: Moment) -> None:
        if self.stopping:
            return
        self.stopping = True
        self.worker.timers.cancel(self._timer)
        if self.replay is None or self.replay.stop is None:
            point = self.locals().suspects.retry_point(error, self.unseen.values(), moment)
            self.record(Entry(STOP, self.applied, self.clock.now(), pack(point)))
        # First, so that their order does not depend on what each waits for, which replay may skip.
        for task in self.tasks:
            task.wake()
        for operation in list(self.open.values()):
            if not operation.shielded:
                operation.request_stop()

    def _wind_down(self) -> bool:
        """Deals with what the actions left behind. True if there was something."""
        if self.unseen and not self.stopping:
            operation = next(iter(self.unseen.values()))
            try:
                self._fail(operation.read())
            except Unwind:
                return True
            return True
        if self.winding_down or not self.open:
            return False
        self.winding_down = True
        for operation in list(self.open.values()):
            if isinstance(operation, Child) and operation.detached:
                operation.settle(WITHDRAWN, b"")
            elif operation.forsaken or not operation.lingers:
                operation.request_stop()
        return True

    def _end(self) -> None:
        if self.cancel is not None:
            self.end_cancelled(self.cancel)
            return
        if self.error is None:
            if self._locals and self._locals.unread_maps:
                logger(run=self.id).warning("a ctx.map did nothing, since the action never looped over it")
            try:
                if isinstance(self.definition, Agent):
                    self.result = codec.encode(self.locals().outputs, f"the outputs of {self.definition.name}")
                if self.keyed is not None:
                    self.keyed.save_memory(self.worker.batch.changes)
            except Unstorable as error:
                self._fail(error)
        if self.error is not None:
            self.worker.end(self, "failed", self.error)
        elif self.successor is not None:
            self._continue(self.successor)
        else:
            self.worker.end(self, "succeeded", self.result)

    def end_failed(self, error: Exception) -> None:
        self.worker.end(self, "failed", failures.encode_error(error))

    def end_cancelled(self, cancel: Entry) -> None:
        error = reasons.cancel_error(self.row, cancel)
        if self.error is not None:
            error.__cause__ = failures.decode_error(self.error)
            logger(run=self.id).warning(
                "a run raised while it was being cancelled", error=reasons.show(error.__cause__)
            )
        self.worker.end(
            self, "cancelled" if isinstance(error, RunCancelled) else "failed", failures.encode_error(error)
        )

    def _continue(self, input: bytes) -> None:
        worker, keyed = self.worker, self.keyed
        # Merged rather than sorted, so that those of one name keep their order whatever the clocks said.
        signals = list(heapq.merge(*self.signals().buffered.values(), key=lambda signal: signal.at))
        if keyed is not None:
            keyed.save_transcript(worker.batch.changes)
        self.row.token, self.row.input = worker.ids.new(), input
        worker.batch.restarts.append((self.id, self.row.token, input))
        self._begin_life(max(self.now, self.clock.now()))
        self.loaded_length = 0
        self.record(Entry(CONTINUED, 0, self.now, time=self.row.started or 0.0))
        if keyed is not None:
            self.hold_key(keyed.state)
        for signal in signals:
            self.deliver(signal)

    def wake_time(self) -> float | None:
        times = [operation.deadline for operation in self.open.values()]
        return min((time for time in (*times, self.deadline()) if time is not None), default=None)

    def release(self) -> None:
        """Lets go of timers and calls, as the run leaves memory."""
        self.unwinding = True
        if self._timer is not None:
            self.worker.timers.cancel(self._timer)
        if self.cancels:
            self.expect_cancels(-self.cancels)
        if self.open:
            for operation in list(self.open.values()):
                operation.release()

    def forget(self) -> None:
        """Ends what is left of the actions, and breaks the cycles that would wait for the collector."""
        if self.tasks:
            self.unwind_tasks()
        self.open.clear()
        self.unseen = _NO_FAILURES
        self.keyed = self.parent = self._locals = self._signals = None


def _check_returned(fn: object, value: object) -> None:
    if type(value) in (CoroutineType, GeneratorType):
        raise WrongType(f"{fn!r} returned {value!r}, and an action is a plain function that returns a value.")
