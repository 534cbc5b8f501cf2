"""A durable call of a step, with its limits, timeout and retries."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..durable import failures, fingerprint
from ..durable.errors import Unstorable
from ..durable.records import ERROR, RETRY
from ..mailbox import Timer
from .attempts import Attempt
from .calls import Call
from .errors import CallTimeout
from .gates import Gate, Pass, leave
from .logs import logger
from .steps import Step

if TYPE_CHECKING:
    from .execution import Execution


class StepAttempt(Attempt):
    __slots__ = ("isolated", "number", "passes", "reconciling")
    call: "StepCall"

    def __init__(self, call: "StepCall", fn: Callable[..., Any], reconciling: bool = False) -> None:
        Attempt.__init__(self, call, fn)
        self.number = call.failures + 1
        self.reconciling = reconciling
        self.isolated = False
        self.passes = ()
        step = call.step
        if step.check_arguments and (step.retry or step.reconciler):
            # Each try gets the arguments as they were given, whatever the last did to its own.
            _, self.args, self.kwargs = fingerprint.capture(fn, call.args, call.kwargs)

    def begin(self) -> bool:
        call, begun = self.call, Attempt.begin(self)
        if begun and (call.step.timeout_seconds is not None or call.step.rate is not None):
            call.run.worker.loop.post(call.began, self)
        return begun


class StepCall(Call):
    __slots__ = ("deadline", "failures", "passes", "step", "timer")
    step: "Step[..., Any]"

    def __init__(self, step: "Step[..., Any]", run: "Execution", *call: Any) -> None:
        self.step = step  # pyright: ignore[reportIncompatibleVariableOverride]
        self.failures = 0
        self.passes: tuple[Pass, ...] = ()
        self.timer: Timer | None = None
        self.deadline = None
        Call.__init__(self, run, *call)

    def resume(self) -> None:
        retries = [note for note in self.notes if note.kind == RETRY]
        self.failures = len(retries)
        if retries and retries[-1].time > self.since and not self.cancelling:
            self.pause(retries[-1].time)
        else:
            self.proceed()

    def seek_attempt(self) -> None:
        self._pass_gates(self.gates())

    def gates(self) -> list[Gate]:
        step = self.step
        return [] if step.concurrency is None and step.rate is None else [self.run.worker.gate(step)]

    def _pass_gates(self, gates: list[Gate]) -> None:
        if not gates:
            self.begin_attempt()
            return
        self.passes += (gates[0].ask(partial(self._pass_gates, gates[1:])),)
        gates[0].admit()

    def begin_attempt(self) -> None:
        attempt, step = StepAttempt(self, self.fn), self.step
        attempt.passes, self.passes = self.passes, ()
        if step.isolated and self.fn is step.fn:
            attempt.isolated, attempt.fn = True, step
        self.dispatch(attempt)

    def began(self, attempt: Attempt) -> None:
        for ticket in attempt.passes:
            ticket.gate.started(ticket)
        if attempt is self.attempt and self.step.timeout_seconds is not None:
            self.timer = self.run.worker.timers.after(self.step.timeout_seconds, self.expired)

    def expired(self) -> None:
        self.give_up()
        self.time_out()

    def timeout_error(self) -> CallTimeout:
        return CallTimeout(f"{self} took longer than its timeout of {self.step.timeout_seconds:g} s.")

    def time_out(self) -> None:
        error = self.timeout_error()
        self.failed(error, failures.encode_error(error))

    def finished(self, attempt: Attempt) -> None:
        leave(attempt.passes)
        if attempt is self.attempt:
            self.run.worker.timers.cancel(self.timer)
        Call.finished(self, attempt)

    def failed(self, error: Exception, data: bytes, began: float = 0.0) -> None:
        pause = self.pause_after(error)
        if pause is None:
            self.conclude(ERROR, data, began)
            return
        self.failures += 1
        due = self.run.clock.now() + pause
        self.note(RETRY, data, due, began)
        self.run.progressed = True
        self.pause(due)

    def pause_after(self, error: Exception) -> float | None:
        retry = self.step.retry
        # Another attempt would repeat the effect, and return a value that is no more storable.
        if not retry or isinstance(error, Unstorable):
            return None
        try:
            return retry.pause_seconds(error, self.failures + 1, self.run.worker.ids.chance())
        except Exception:
            logger(run=self.run.id).exception("a Retry's test raised, so the call is not retried", call=str(self))
            return None

    def pause(self, until: float) -> None:
        self.set_busy(False)
        self.deadline = until
        self.timer = self.run.worker.at(until, self.unpause)

    def unpause(self) -> None:
        self.deadline = None
        self.proceed()

    def set_busy(self, busy: bool) -> None:
        # A timer may be what changes this, and the run's status with it.
        self.run.worker.touched[self.run] = None
        Call.set_busy(self, busy)

    def give_up(self) -> None:
        self.run.worker.timers.cancel(self.timer)
        passes, self.passes = self.passes, ()
        leave(passes)
        Call.give_up(self)

    def withdrew(self, attempt: Attempt) -> None:
        leave(attempt.passes)

    def release(self) -> None:
        if self.timer is not None or self.passes:
            self.give_up()
        Call.release(self)
