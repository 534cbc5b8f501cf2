"""One try at a call, on whichever thread runs it, and what the callable can see of it."""

import os
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ..durable import codec, failures
from ..durable.errors import Unstorable
from ..durable.packing import SCALARS
from ..durable.records import SIGNAL, Entry
from ..mailbox import Work
from . import checks
from .errors import WrongPlace, is_fault
from .gates import Pass
from .operations import UNREAD
from .tree import check_event_kind

if TYPE_CHECKING:
    from .calls import Call

CURRENT: ContextVar["Attempt | None"] = ContextVar("bide_call", default=None)


class Attempt(Work):
    __slots__ = ("began", "call", "data", "error", "given_up", "span", "value")
    number = 1
    reconciling = False
    passes: tuple[Pass, ...] = ()
    value: Any
    """Set with its `data`: the result if that is a scalar, which needs no copy, and otherwise UNREAD."""
    span: Any
    """Set as it begins, if the worker makes spans."""

    def __init__(self, call: "Call", fn: Callable[..., Any]) -> None:
        Work.__init__(self, fn, call.args, call.kwargs, call.context.copy())
        self.context.run(CURRENT.set, self)
        self.call = call
        self.given_up = False
        self.began = 0.0
        self.data = b""
        self.error: BaseException | None = None

    def begin(self) -> bool:
        run = self.call.run
        worker = run.worker
        if (worker.holding or run.tree.cancelling or worker.shared) and worker.holds_back(run.tree):
            worker.loop.post(worker.hold, self)
            return False
        if not self.take():
            return False
        self.began = run.clock.now()
        if worker.spans is not None:
            self.span = worker.spans.begin_attempt(self)
        return True

    def finish(self, value: Any, error: BaseException | None) -> None:
        # Encoded here, so that the record is the value as it was returned, and the mailbox is spared the work.
        call = self.call
        if error is None:
            try:
                self.data = codec.encode(value, f"the result of {call.name[5:]}()")
                self.value = value if type(value) in SCALARS else UNREAD
            except Unstorable as unstorable:
                error = unstorable
            except BaseException as fault:
                error = fault
        if error is not None:
            self.error = error
            if not is_fault(error):
                self.data = failures.encode_error(error)
        # The context holds this attempt, and a cycle would leave the arguments to the collector.
        self.context = call.context
        worker = call.run.worker
        if call.step is not None and call.step.guarded:
            worker.living.end(self)
        if worker.spans is not None:
            worker.spans.end_attempt(self.span, self)
        if worker.shared:
            worker.admission.note_call(call.run.row.agent, worker.clock.now() - self.began)
        worker.loop.post(call.finished, self)

    def host(self, body: Callable[[], None]) -> None:
        def errand() -> None:
            token = CURRENT.set(self)
            try:
                body()
            finally:
                CURRENT.reset(token)

        self.call.host(errand, self)

    def unwanted(self) -> bool:
        return self.given_up


class Living:
    """The guarded attempts that may still be running in this process, whichever engine started them.

    An engine that takes their runs over waits for them, since no reconciler can know what they will do.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._attempts: dict[str, tuple[Attempt, list[Callable[[Attempt], object]]]] = {}

    def add(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts[attempt.call.idempotency_key] = (attempt, [])

    def follow(self, key: str, ended: Callable[[Attempt], object]) -> bool:
        """Has `ended` called, from any thread, if an attempt with this key lives."""
        with self._lock:
            if key in self._attempts:
                self._attempts[key][1].append(ended)
            return key in self._attempts

    def end(self, attempt: Attempt) -> None:
        key = attempt.call.idempotency_key
        with self._lock:
            if key not in self._attempts or self._attempts[key][0] is not attempt:
                return
            _, followers = self._attempts.pop(key)
        for ended in followers:
            ended(attempt)


LIVING = Living()
# A forked child has none of their threads, and would wait for them for ever.
os.register_at_fork(after_in_child=LIVING.__init__)


class CurrentCall:
    """What a callable can learn of the durable call that it runs in."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def idempotency_key(self) -> str:
        """The same across this call's retries and crashes, and different for every other call."""
        return self._attempt.call.idempotency_key

    @property
    def attempt(self) -> int:
        """From 1. An attempt that a crash cut short is repeated under the same number."""
        return self._attempt.number

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the result any more, so that long work can stop early."""
        return self._attempt.given_up

    @property
    def run_id(self) -> str:
        return self._attempt.call.run.id

    @property
    def key(self) -> str | None:
        return self._attempt.call.run.row.key

    @property
    def root_key(self) -> str | None:
        """The key of the top-level run."""
        return self._attempt.call.run.heritage.root_key

    @property
    def deps(self) -> Any:
        """The value of the engine's `lifespan`."""
        return self._attempt.call.run.worker.deps

    @property
    def shared(self) -> Mapping[str, Any]:
        """The run's `ctx.shared`."""
        data = self._attempt.call.run.heritage.shared
        return codec.decode(data) if data else {}

    def send(self, run_id: str, name: str, value: Any = None) -> None:
        """Signals a run, no later than this call's outcome is stored. Each attempt sends anew. Safe from any thread."""
        attempt = self._attempt
        run = attempt.call.run
        checks.identifier(run_id, "A run's id")
        data = codec.encode(value, f"the signal {checks.name(name, 'A name')}")

        def deliver() -> None:
            if attempt is attempt.call.attempt:
                run.worker.send(run_id, Entry(SIGNAL, 0, run.clock.now(), data, name))

        run.worker.loop.post(deliver)

    def publish(self, value: Any, *, kind: str = "published") -> None:
        """Adds an event to the run's log, without waiting for it to be stored. Safe from any thread."""
        attempt = self._attempt
        check_event_kind(checks.name(kind, "An event's kind"))
        data = codec.encode(value, "the published value")
        attempt.call.run.worker.loop.post(attempt.call.published, attempt, kind, data)


def current_call() -> CurrentCall:
    attempt = CURRENT.get()
    if attempt is None:
        raise WrongPlace(
            "current_call() works only inside a function that ctx.call or ctx.start is running, and not with "
            "executor='process'. In an action, use ctx."
        )
    return CurrentCall(attempt)
