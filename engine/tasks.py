"""The actions of one run, each in its continuation, and the one way in which they wait."""

import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, NoReturn

from ..mailbox import Continuation, current_continuation, current_role
from .attempts import CURRENT
from .errors import Cancelled, Unwind, WrongPlace
from .operations import Operation

if TYPE_CHECKING:
    from .worker import Worker

MOST_REFUSALS = 100_000
"""How often an action may catch Cancelled or Unwind and try again without waiting, before it is dropped."""

SPARE_FRAMES = 60
"""The stack that making an operation may need."""

_dropped: list[Continuation] = []


class Task:
    __slots__ = ("continuation", "errand", "fn", "made", "parked", "refusals", "scheduler", "scope", "shields")

    def __init__(self, scheduler: "Scheduler", fn: Callable[[], object], shields: int) -> None:
        self.continuation: Continuation
        self.scheduler = scheduler
        self.fn = fn
        self.shields = shields
        self.parked: Operation | None = None
        self.errand: Callable[[], None] | None = None
        self.scope: tuple[int, ...] | None = None
        """Set inside a marked callable, whose operations are numbered apart because replay may skip it."""
        self.made = 0
        self.refusals = 0

    def number_apart(self) -> int:
        self.made += 1
        return -1 - hash((*(self.scope or ()), self.made)) % (1 << 61)

    def wake(self, operation: Operation | None = None) -> None:
        if self.parked is not None:
            self.parked = None
            self.scheduler.ready.append(self)

    def run(self) -> None:
        # Methods without arguments add nothing to the C stack, which every switch copies.
        scheduler = self.scheduler
        try:
            if not scheduler.unwinding:
                self.fn()
        except BaseException as error:
            if not scheduler.unwinding:
                try:
                    scheduler.task_raised(error)
                except BaseException as fault:
                    scheduler.worker.loop.post(_raise, fault)
        del scheduler.tasks[self]


class Scheduler:
    """The part of an execution that switches between its actions."""

    __slots__ = ("context", "id", "ops", "ready", "stopping", "task", "tasks", "unwinding", "worker")
    ops: int
    """How many operations its actions have begun."""

    def __init__(self, worker: "Worker", id: str, context: Context) -> None:
        self.worker = worker
        self.id = id
        self.context = context
        self.tasks: dict[Task, None] = {}
        self.ready: deque[Task] = deque()
        self.task: Task | None = None
        self.stopping = False
        self.unwinding = False

    def spawn(self, fn: Callable[[], object], context: Context, shields: int = 0) -> None:
        task = Task(self, fn, shields)
        task.continuation = self.worker.continuations.make(task.run, context)
        self.tasks[task] = None
        self.ready.append(task)

    def task_raised(self, error: BaseException) -> None:
        raise NotImplementedError

    def resume(self, task: Task) -> None:
        loop = self.worker.loop
        self.task = task
        loop.activity = self
        task.continuation.resume()
        self.task = loop.activity = None

    def is_current(self) -> bool:
        task = self.task
        return task is not None and task.continuation is current_continuation()

    def enter(self) -> Task:
        """The calling task. Every use of the run by its actions starts here. Never suspends."""
        task = self.task
        if task is None or task.continuation is not current_continuation():
            raise self._misuse()
        if self.unwinding:
            self.refuse(task, Unwind)
        return task

    def _misuse(self) -> BaseException:
        if current_role() == "mailbox":
            # With no action running, this is the collector closing a generator that the run left behind.
            if self.unwinding and self.worker.loop.activity in (None, self):
                return Unwind()
            return WrongPlace(
                f"This context or future belongs to the run {self.id}, and only that run's actions can use it. "
                "Pass values between runs as arguments and results."
            )
        place = "inside a call" if CURRENT.get() is not None else "from another thread"
        return WrongPlace(
            f"The ctx of run {self.id}, or one of its futures, was used {place}. Only its actions can use "
            "them. Return a value to the action, or start a job with ctx.submit; a call has current_call()."
        )

    def refuse(self, task: Task, signal: type[BaseException]) -> NoReturn:
        """Takes the class, since an instance here would tie the action's frames into a cycle."""
        task.refusals += 1
        if task.refusals > MOST_REFUSALS:
            # It would spin for ever, and take every other run with it.
            _dropped.append(task.continuation)
            del self.tasks[task]
            task.continuation.suspend()
        raise signal()

    def begin_operation(self, cancellable: bool = True) -> int:
        """Like `enter`, and gives the operation's number. Other runs go first if this one has had long. May suspend."""
        task = self.enter()
        worker = self.worker
        worker.budget -= 1
        if worker.budget < 0:
            # The run cannot tell, since nothing of it runs before this task does again.
            self.ready.appendleft(task)
            task.continuation.suspend()
            self.enter()
        if self.stopping and cancellable and not task.shields:
            self.refuse(task, Cancelled)
        try:
            sys._getframe(SPARE_FRAMES)  # pyright: ignore[reportPrivateUsage]
        except ValueError:
            pass
        else:
            # A deep action runs out of stack here. Halfway would leave an operation that nothing settles.
            _descend(SPARE_FRAMES)
        if task.scope is not None:
            return task.number_apart()
        self.ops = number = self.ops + 1
        return number

    def wait_until(self, operation: Operation, timer: Operation | None) -> bool:
        """Waits for the operation, and says whether it settled before the timer. May suspend."""
        task = self.enter()
        while True:
            if self.stopping and not task.shields and not operation.holds_off_cancel():
                self.refuse(task, Cancelled)
            if operation.order:
                return True
            if timer is not None and timer.order:
                if not timer.cancelling:
                    self.timed_out(timer)
                    return False
                timer = None
            operation.park(task, timer)

    def timed_out(self, timer: Operation) -> None:
        raise NotImplementedError

    def run_errand(
        self, task: Task | None, call: Operation, body: Callable[[], None], scope: tuple[int, ...], shield: bool
    ) -> None:
        """Runs a marked callable in the task that is parked on its call, or else in a new one."""

        def errand() -> None:
            host = self.task
            assert host is not None
            outer = host.scope, host.made, host.shields
            host.scope, host.made, host.shields = scope, 0, int(shield)
            try:
                body()
            finally:
                host.scope, host.made, host.shields = outer

        if task is not None and task.parked is call:
            task.errand = errand
            task.wake()
        else:
            self.spawn(errand, self.context.copy())
        self.schedule()

    def schedule(self) -> None:
        raise NotImplementedError

    def unwind_tasks(self) -> None:
        """Ends every action by raising Unwind at its wait."""
        self.unwinding = True
        self.ready.clear()
        for task in list(self.tasks):
            task.errand = None
            self.resume(task)


def _raise(error: BaseException) -> None:
    raise error


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)
