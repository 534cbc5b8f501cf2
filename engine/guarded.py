"""Calls that must not happen twice, and finding out what became of one that was cut short."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ..durable import failures
from ..durable.records import CLEAR, ERROR, OK, PENDING, RETRY, WITHDRAWN
from ..mailbox import is_async, is_native
from .attempts import Attempt
from .errors import Failed, NotExecuted, is_fault
from .gates import Gate, leave
from .reasons import SETTLE_IT, show
from .stepcalls import StepAttempt, StepCall
from .steps import Step

if TYPE_CHECKING:
    from .execution import Execution

RECONCILER_ATTEMPTS = 4
RECONCILER_BACKOFF_SECONDS = 0.25


class GuardedCall(StepCall):
    """A call that is recorded as pending first, and is never started again while its effect is in doubt."""

    __slots__ = ("asked", "last_error", "tried")

    def __init__(self, step: "Step[..., Any]", run: "Execution", *call: Any) -> None:
        self.asked = 0
        self.tried = False
        self.last_error = b""
        """Set when the final attempt was interrupted: what the call fails with, if that had no effect."""
        super().__init__(step, run, *call)

    def holds_off_cancel(self) -> bool:
        return not self.order or self.kind != WITHDRAWN

    def stop(self) -> None:
        # Whether it had begun is a race, so an entry has to say.
        attempt = self.attempt
        if not self.run.live or self.run.is_stuck(self):
            return
        if attempt is not None:
            if attempt.reconciling or not attempt.take():
                return
            self.attempt = None
            self.withdrew(attempt)
        elif self.busy and not self.passes:
            # Its outcome is on its way, or it follows an attempt of an earlier engine.
            return
        self.give_up()
        self.unpause()

    def withdrew(self, attempt: Attempt) -> None:
        super().withdrew(attempt)
        self.run.worker.living.end(attempt)
        if not attempt.reconciling:
            self.note(CLEAR)

    def seek_attempt(self) -> None:
        if self.cancelling:
            self.conclude(WITHDRAWN, b"")
        else:
            super().seek_attempt()

    def clear_doubt(self) -> None:
        worker = self.run.worker
        self.set_busy(True)
        if worker.living.follow(self.idempotency_key, partial(worker.loop.post, self._outlived)):
            return
        if self.step.reconciler is None:
            self.stick(f"{self} runs at most once, and was cut short with its outcome unknown. {SETTLE_IT}")
        elif self.run.reconcile_after > self.run.clock.now() and self._inherited():
            self.pause(self.run.reconcile_after)
        else:
            self.dispatch(StepAttempt(self, worker.stand_in(self.step.reconciler, None), reconciling=True))

    def _inherited(self) -> bool:
        """Whether an earlier worker began the attempt in doubt and never saw it end, so that it may still live."""
        last = next(note for note in reversed(self.notes) if note.kind in (PENDING, RETRY))
        return last.kind == PENDING and not self.tried

    def _outlived(self, attempt: Attempt) -> None:
        if self.order or self.run.unwinding:
            return
        if attempt.began and attempt.error is None:
            self.conclude(OK, attempt.data, attempt.began)
        else:
            self.proceed()

    def gates(self) -> list[Gate]:
        # No more are pending than the pool can run, so that a crash puts few in doubt.
        pooled = not is_async(self.fn) and not is_native(self.fn)
        return super().gates() + ([self.run.worker.guarded_gate] if pooled else [])

    def begin_attempt(self) -> None:
        self.tried = True
        self.note(PENDING)
        super().begin_attempt()

    def expired(self) -> None:
        attempt = self.attempt
        assert attempt is not None
        if attempt.reconciling:
            self.give_up()
            self._reconciler_erred(self.timeout_error())
            return
        # It stays the current attempt: only its end can tell what it did.
        attempt.given_up = True
        self.run.worker.boundary.abandon(attempt)
        leave(tuple(ticket for ticket in attempt.passes if ticket.gate is self.run.worker.guarded_gate))

    def raised(self, attempt: Attempt, error: BaseException) -> None:
        if attempt.reconciling:
            self._answered(attempt, error)
        elif attempt.isolated and isinstance(error, ChildProcessError):
            self._interrupted(self.timeout_error() if attempt.given_up else error)
        elif attempt.given_up and is_fault(error):
            self._interrupted(self.timeout_error())
        elif attempt.given_up:
            self.time_out()
        else:
            super().raised(attempt, error)

    def _interrupted(self, error: Exception) -> None:
        """The attempt was killed or cancelled, so its error says nothing of its effect."""
        data = failures.encode_error(error)
        if self.pause_after(error) is None:
            self.last_error = data
            self.proceed()
        else:
            self.failed(error, data)

    def pause(self, until: float) -> None:
        backing_off = bool(self.notes) and self.notes[-1].kind == RETRY and self.notes[-1].time == until
        if self.cancelling and backing_off:
            self.proceed()
        else:
            super().pause(until)

    def _answered(self, attempt: Attempt, answer: BaseException) -> None:
        if isinstance(answer, NotExecuted):
            self.asked = 0
            self.note(CLEAR)
            if self.last_error:
                self.conclude(ERROR, self.last_error)
            else:
                self.proceed()
        elif isinstance(answer, Failed):
            self.conclude(ERROR, failures.encode_error(answer.error), attempt.began)
        else:
            self._reconciler_erred(answer)

    def _reconciler_erred(self, error: BaseException) -> None:
        self.asked += 1
        if self.asked < RECONCILER_ATTEMPTS and not is_fault(error):
            self.pause(self.run.clock.now() + RECONCILER_BACKOFF_SECONDS * 2 ** (self.asked - 1))
        else:
            self.asked = 0
            self.stick(f"the reconciler of {self} keeps raising {show(error)}. {SETTLE_IT}")
