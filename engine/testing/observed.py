"""A worker that says when it has run out of work, and that can be crashed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ...durable import claims
from ...mailbox import is_async, is_native
from ..attempts import Attempt, Living
from ..calls import Call
from ..stepcalls import StepCall
from ..steps import Step
from ..worker import Worker
from .mocks import Mocks, stand_in


@dataclass(frozen=True)
class Lull:
    """A moment at which the mailbox had nothing to do."""

    next_time: float
    """Of the next timer, stored deadline or tick."""
    starting: bool
    """Whether a call is about to begin."""
    running: dict[Attempt | Call, float]
    """The calls that someone waits for, each with the real seconds that it has taken so far."""


class ObservedWorker(Worker):
    def observe(self, mocks: Mocks, living: Living) -> None:
        self.crashed = False
        self.living = living
        self._mocks = mocks
        self._askers: list[SimpleQueue[Lull]] = []
        self._first_seen: dict[Attempt | Call, float] = {}

    def stand_in(self, fn: Callable[..., Any], step: "Step[..., Any] | None") -> Callable[..., Any]:
        return stand_in(self._mocks, fn, step)

    def lull(self) -> Lull | None:
        """Waits until all that has been posted or stored so far is dealt with. None if the worker stops first."""
        answer: SimpleQueue[Lull] = SimpleQueue()
        if self.shared:
            # Word of another process's commit may still be on its way.
            self.nudge()
        self.loop.post(self._askers.append, answer)
        while self.stopped is None:
            try:
                return answer.get(timeout=0.05)
            except Empty:
                continue
        return None

    def has_work(self) -> bool:
        return bool(self._askers) or super().has_work()

    def turn(self, wait_seconds: float) -> None:
        super().turn(wait_seconds)
        if self._askers and not super().has_work() and self.timers.seconds_to_next() > 0:
            lull = self._take_stock()
            while self._askers:
                self._askers.pop().put(lull)

    def _take_stock(self) -> Lull:
        real, pool = time.monotonic(), self.boundary.pool
        starting = False
        running: list[Attempt | Call] = [call for call in self.calls() if _follows(call)]
        for attempt in self.attempts():
            if is_native(attempt.fn):
                continue
            if not attempt.began:
                starting |= is_async(attempt.fn) or pool.busy < pool.size
            elif _timer_is_on_its_way(attempt):
                starting = True
            else:
                running.append(attempt)
        self._first_seen = seen = {each: self._first_seen.get(each, real) for each in running}
        quiet_until = self.admission._quiet_until or math.inf  # pyright: ignore[reportPrivateUsage]
        times = (self.clock.now() + self.timers.seconds_to_next(), self.admission.next_wake, quiet_until)
        return Lull(min(times), starting, {each: real - since for each, since in seen.items()})

    def finish_calls(self, by: float) -> None:
        if not self.crashed:
            super().finish_calls(by)

    def shut_down(self, fault: BaseException | None, resign: bool = True) -> None:
        if self.crashed:
            self.holding[self] = None
            self._outwait_threads()
            if self.shared:
                # The others would wait out its lease, since its process lives.
                self.db.write(partial(claims.bury, self.db, self.id))
        super().shut_down(fault, resign and not self.crashed)

    def _outwait_threads(self) -> None:
        """A thread cannot be killed, so each gets to end unheard, rather than act behind the next worker's back."""
        while any(each.began and not is_native(each.fn) and not _has_ended(each) for each in self.attempts()):
            if time.monotonic() >= (self.close_by or 0):
                return
            self.loop.collect(0)
            time.sleep(0.001)


def _timer_is_on_its_way(attempt: Attempt) -> bool:
    call = attempt.call
    if not isinstance(call, StepCall) or call.step.timeout_seconds is None or attempt.given_up:
        return False
    return call.timer is None or call.timer.callback is None


def _follows(call: Call) -> bool:
    """A busy call with no attempt and no limit to wait for follows a thread that an earlier worker left running."""
    return call.attempt is None and not (isinstance(call, StepCall) and call.passes)


def _has_ended(attempt: Attempt) -> bool:
    return bool(attempt.data) or attempt.error is not None or attempt.interrupt is not None
