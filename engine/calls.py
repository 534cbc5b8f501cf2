"""A durable call of a callable that has no options."""

import traceback
from collections.abc import Callable
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, cast

from ..durable import codec, failures
from ..durable.errors import Unstorable
from ..durable.records import (
    CLEAR,
    ERROR,
    LATE_ERROR,
    LATE_OK,
    OK,
    PENDING,
    PUBLISHED,
    SLOW,
    UNKNOWN,
    WRITTEN,
    Entry,
)
from ..durable.replay import has, outcome_of
from .attempts import Attempt
from .errors import InvalidArgument, is_fault
from .logs import logger
from .operations import Operation
from .reasons import SETTLE_IT, show
from .steps import Step
from .written import Written

if TYPE_CHECKING:
    from .execution import Execution
    from .tasks import Task


class Call(Operation):
    __slots__ = ("args", "attempt", "busy", "caller", "context", "fn", "kwargs", "origin", "since", "token")
    always_noted = False
    step: "Step[..., Any] | None" = None
    failures = 0
    """How many of its attempts have been followed by a retry."""
    since: float
    """When it was launched."""

    def __init__(
        self,
        run: "Execution",
        name: str,
        digest: int,
        text: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        Operation.__init__(self, run, name, digest, text)
        self.fn = fn
        self.args = args
        self.kwargs = kwargs
        self.context = copy_context()
        self.token = run.token
        self.attempt: Attempt | None = None
        self.busy = False
        """Whether it is running, or waiting for a thread or a limit."""
        self.caller: Task | None = None
        """The task that is parked in `ctx.call`, in whose continuation a marked callable runs."""
        if run.replay is None:
            self.origin = self.op, 0
            self.since = run.clock.now()
            self.proceed()
        else:
            self.origin = run.replay.origin_of(self.op)
            self.start()

    @property
    def idempotency_key(self) -> str:
        op, others = self.origin
        return f"{self.token}r{others}.{op}" if others else f"{self.token}.{op}"

    def launch(self) -> None:
        """Takes up where the journal leaves off."""
        run = self.run
        assert run.replay is not None
        self.since = run.clock.now()
        if self.op > 0 and (spare := self.spare()):
            outcome = outcome_of(spare)
            if outcome and outcome.kind == OK:
                self.conclude(OK, outcome.data)
                return
            elif outcome and not (self.step and self.step.reconciler):
                pass  # With no reconciler to ask, a person's retry of a known failure is leave to run it again.
            elif has(spare, PENDING) and not has(self.notes, PENDING):
                self.note(PENDING)
        self.resume()

    def resume(self) -> None:
        self.proceed()

    def proceed(self) -> None:
        """Starts the next attempt, unless the notes say that a person must settle the call, or has."""
        notes = self.notes
        if notes and notes[-1].kind == WRITTEN:
            self._take_written()
        elif notes and self.in_doubt():
            self.clear_doubt()
        else:
            self.set_busy(True)
            self.seek_attempt()

    def in_doubt(self) -> bool:
        return next((note.kind == PENDING for note in reversed(self.notes) if note.kind in (PENDING, CLEAR)), False)

    def clear_doubt(self) -> None:
        self.stick(f"{self} was guarded when it was cut short, and its outcome is unknown. {SETTLE_IT}")

    def _take_written(self) -> None:
        """Settles with the result that a person wrote, or stays blocked if the action could not use it."""
        try:
            value = Written(*codec.decode(self.notes[-1].data)).as_result_of(self.fn)
            data = codec.encode(value, "the resolved result")
        except Exception as error:
            # The user's class may raise anything, and here that would stop the engine.
            why = str(error) if isinstance(error, InvalidArgument | Unstorable) else f"It raised {show(error)}."
            self.stick(f"the answer for {self} was refused. {why} Resolve it again.")
        else:
            self.set_busy(True)
            self.conclude(OK, data)

    def seek_attempt(self) -> None:
        self.dispatch(Attempt(self, self.fn))

    def dispatch(self, attempt: Attempt) -> None:
        """Has the attempt start once the batch is on disk."""
        self.attempt = attempt
        self.run.worker.releases.append(attempt)
        if self.notes and has(self.notes, PUBLISHED) and not attempt.reconciling:
            self.run.announce("reset", b"", self.op)

    def host(self, body: Callable[[], None], attempt: Attempt) -> None:
        scope = (*self.origin, attempt.number, attempt.reconciling)
        self.run.run_errand(self.caller, self, body, scope, shield=self.shielded or self.holds_off_cancel())

    def finished(self, attempt: Attempt) -> None:
        """An attempt has returned or raised."""
        if attempt is not self.attempt:
            self._came_late(attempt)
            return
        self.attempt = None
        if attempt.error is None:
            self.value, self.data = attempt.value, attempt.data
            self.conclude(OK, attempt.data, attempt.began)
        elif not self.run.worker.closing:
            # An error during a shutdown is as likely its doing as the call's, so it costs no attempt.
            self.raised(attempt, attempt.error)

    def raised(self, attempt: Attempt, error: BaseException) -> None:
        if is_fault(error):
            logger(run=self.run.id).error("a call raised a fault", call=str(self), exc_info=error)
            detail = "".join(traceback.format_exception(error, limit=-3))
            self.stick(f"{self} raised {show(error)}, which is not an outcome. Retry the run, or restart.\n{detail}")
        else:
            self.failed(cast("Exception", error), attempt.data or failures.encode_error(error), attempt.began)

    def failed(self, error: Exception, data: bytes, began: float = 0.0) -> None:
        self.conclude(ERROR, data, began)

    def conclude(self, kind: int, data: bytes, began: float = 0.0) -> None:
        run = self.run
        run.deliver(Entry(kind, self.op, run.clock.now(), data, self.name, self.digest, self.text, began, self.since))

    def stick(self, why: str) -> None:
        """Blocks the run until somebody settles this call."""
        self.set_busy(False)
        if not self.notes or self.notes[-1].kind != UNKNOWN:
            self.note(UNKNOWN, why.encode(errors="backslashreplace"), len(self.notes))
        self.run.stick(self, why)

    def unstick(self) -> None:
        self.run.unstick(self)
        self.proceed()

    def set_busy(self, busy: bool) -> None:
        self.run.busy += busy - self.busy
        self.busy = busy

    def give_up(self) -> None:
        """Withdraws the current attempt, or abandons it if it has begun."""
        attempt, self.attempt = self.attempt, None
        if attempt is not None:
            attempt.given_up = True
            if attempt.take():
                self.withdrew(attempt)
            else:
                self.run.worker.boundary.abandon(attempt)

    def withdrew(self, attempt: Attempt) -> None:
        """The attempt will never begin."""

    def release(self) -> None:
        if self.attempt is not None:
            self.give_up()
        run = self.run
        run.busy -= self.busy
        self.busy = False
        self.caller = None
        # A close settles nothing, so the store goes on saying why the run is blocked.
        if run.stuck and not run.worker.closing:
            run.unstick(self)

    def _came_late(self, attempt: Attempt) -> None:
        error = attempt.error
        if attempt.reconciling or (error is not None and is_fault(error)):
            return
        run = self.run
        if error is not None:
            logger(run=run.id).info("a call failed after it was given up", call=str(self), error=show(error))
        kind = LATE_OK if error is None else LATE_ERROR
        # An attempt that was dropped along with its run is made again, and so is not late.
        superseded = self.order or attempt.number <= self.failures or not run.unwinding
        if superseded and self.token == run.token:
            run.worker.send(run.id, Entry(kind, self.op, run.clock.now(), attempt.data, self.name, 0, self.text))

    def note_slow(self) -> None:
        """Shows readers of the store a call that has no record yet."""
        began = self.attempt.began if self.attempt is not None else 0.0
        run = self.run
        run.record(Entry(SLOW, self.op, run.clock.now(), b"", self.name, 0, self.text, began, self.since))

    def published(self, attempt: Attempt, kind: str, data: bytes) -> None:
        if attempt is self.attempt:
            self.note_once(PUBLISHED)
            self.run.announce(kind, data, self.op)
