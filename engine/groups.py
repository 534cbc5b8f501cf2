"""Waiting on many futures, in time linear in their number."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..durable.records import OK
from . import checks
from .checks import Duration
from .children import Child, park_for_child
from .errors import InvalidArgument, WrongPlace, WrongType
from .futures import Future, Outcome
from .operations import Operation
from .waits import Sleep

if TYPE_CHECKING:
    from .context import Locals
    from .execution import Execution
    from .tasks import Task

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Group(Generic[T_co]):
    """Futures of one run, from `ctx.combine`."""

    def __init__(self, run: "Execution", futures: Iterable[Future[T_co]]) -> None:
        self._run = run
        self._members: list[Operation] = []
        for future in futures:
            if not isinstance(future, Operation):
                raise WrongType(f"ctx.combine takes futures from ctx.start, ctx.submit or ctx.signal, not {future!r}.")
            if future.run is not run:
                raise WrongPlace(f"{future!r} belongs to another run. Have that run return the value.")
            self._members.append(future)

    def results(self, timeout: Duration | None = None) -> list[T_co]:
        """The values in input order, or raises the error of the first in that order to fail. May suspend."""
        values: list[T_co] = []
        if not self._wait_in_order(timeout, past_failures=False):
            raise self._timed_out()
        for member in self._members:
            if member.kind != OK:
                # The action has heard that the group failed. The others' failures are no news.
                for other in self._members:
                    other.excuse()
                raise member.read()
            values.append(member.read())
        return values

    def await_all(self, timeout: Duration | None = None) -> list[Outcome[T_co]]:
        """The outcomes in input order. After `timeout`, unfinished ones have WaitTimeout. May suspend."""
        self._wait_in_order(timeout, past_failures=True)
        return [member.outcome() for member in self._members]

    def first(self, timeout: Duration | None = None) -> Future[T_co]:
        """The first future to finish, be it by failing. Cancels the rest. May suspend."""
        if not self._members:
            raise InvalidArgument("first() needs at least one future, or it would wait for ever.")
        winner = next(self.as_completed(timeout))
        # Backwards, so that signals which lost go back to their buffer in the order that they came.
        for member in reversed(self._members):
            if member is not winner:
                member.cancel()
        return winner

    def as_completed(self, timeout: Duration | None = None) -> Iterator[Future[T_co]]:
        """The futures in the order that they finish. Each step may suspend."""
        run = self._run
        run.enter()
        arrivals = _Arrivals(run, self._members)
        deadline = self._deadline(timeout)
        # No `finally`: a generator that is dropped ends when the collector pleases, and replay could differ.
        for left in reversed(range(len(self._members))):
            if not deadline.wait_for(arrivals):
                raise self._timed_out()
            if not left:
                deadline.end()
            yield arrivals.pop()

    def cancel(self) -> None:
        """Cancels those that are unfinished. Never suspends."""
        for member in self._members:
            member.cancel()

    def _wait_in_order(self, timeout: Duration | None, past_failures: bool) -> bool:
        deadline = self._deadline(timeout)
        if not self._members:
            return True
        if timeout is None and self._run.heritage.under is not None:
            for member in self._members:
                if isinstance(member, Child):
                    member.refuse_endless_wait()
        wait = _InOrder(self._run, self._members, past_failures)
        try:
            return deadline.wait_for(wait)
        finally:
            wait.release()
            deadline.end()

    def _deadline(self, timeout: Duration | None) -> "_Deadline":
        self._run.enter()
        return _Deadline(self._run, checks.optional_seconds(timeout, "timeout"))

    def _timed_out(self) -> Exception:
        for member in self._members:
            member.forsaken = True
            member.excuse()
        unfinished = sum(not member.order for member in self._members)
        return self._run.wait_timeout(f"The wait timed out with {unfinished} of {len(self._members)} unfinished.")


class _Deadline:
    """One timeout over several waits. Its timer is made when a wait first needs it."""

    def __init__(self, run: "Execution", seconds: float | None) -> None:
        self._run = run
        self._seconds = seconds
        self._timer: Sleep | None = None

    def wait_for(self, operation: Operation) -> bool:
        if self._seconds is not None and self._timer is None and not operation.order:
            self._timer = Sleep(self._run, "timeout", self._seconds)
        return self._run.wait_until(operation, self._timer)

    def end(self) -> None:
        if self._timer is not None and not self._run.unwinding:
            self._timer.request_stop()


class _InOrder(Operation):
    """A wait on each member in turn, which wakes the action only at its end. It has no number and no record."""

    __slots__ = ("_at", "_members", "_past_failures")

    def __init__(self, run: "Execution", members: list[Operation], past_failures: bool) -> None:
        self.run = run
        self.watchers = []
        self.shielded = run.enter().shields > 0
        self.order = self._at = 0
        self._members = members
        self._past_failures = past_failures
        self.wake(self)

    def wake(self, operation: Operation) -> None:
        members, cancelled = self._members, self.run.stopping and not self.shielded
        while not cancelled or self.holds_off_cancel():
            member = members[self._at]
            if not member.order:
                member.watchers.append(self)
                return
            if member.kind != OK:
                member.notice()
            if self._at + 1 == len(members) or not (member.kind == OK or self._past_failures):
                self.order = 1
                break
            self._at += 1
        for watcher in self.watchers:
            watcher.wake(self)

    def holds_off_cancel(self) -> bool:
        return self._members[self._at].holds_off_cancel()

    def park(self, task: "Task", timer: Operation | None) -> None:
        park = park_for_child if isinstance(self._members[self._at], Child) else Operation.park
        park(self, task, timer)

    def release(self) -> None:
        if self in (watchers := self._members[self._at].watchers):
            watchers.remove(self)


class _Arrivals(Operation):
    """Looks settled while some member has finished that was not yet taken. It has no number and no record."""

    __slots__ = ("_finished",)

    def __init__(self, run: "Execution", members: list[Operation]) -> None:
        self.run = run
        self.watchers = []
        self._finished = deque(sorted((member for member in members if member.order), key=lambda m: m.order))
        self.order = len(self._finished)
        for member in members:
            if member.order:
                member.notice()
            else:
                member.watchers.append(self)

    def wake(self, operation: Operation) -> None:
        self._finished.append(operation)
        self.order += 1
        for watcher in self.watchers:
            watcher.wake(self)

    def pop(self) -> Operation:
        self.order -= 1
        return self._finished.popleft()


def lazy_map(
    own: "Locals", start: Callable[[T], Operation], items: Iterator[T], limit: int
) -> Iterator[tuple[T, Outcome[Any]]]:
    own.unread_maps -= 1
    window: deque[tuple[T, Operation]] = deque()
    for item in items:
        operation = start(item)
        # A failure is the consumer's to read, and one who stops early does not want it.
        operation.excuse()
        window.append((item, operation))
        if len(window) == limit:
            item, operation = window.popleft()
            yield item, operation.wait()
    while window:
        item, operation = window.popleft()
        yield item, operation.wait()
