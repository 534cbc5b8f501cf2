"""Time, and callbacks that wait for it."""

import heapq
import math
import time
from collections.abc import Callable


class Clock:
    """By default the real one. Stored deadlines use `now`; timers in memory use `monotonic`, which never jumps."""

    def __init__(self, now: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self.monotonic = monotonic


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback


class Timers:
    """A heap of timers. Only the mailbox thread touches it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._heap: list[tuple[float, int, Timer]] = []
        self._made = 0
        self._cancelled = 0

    def after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        self._made += 1
        heapq.heappush(self._heap, (self._clock.monotonic() + seconds, self._made, timer))
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is None or timer.callback is None:
            return
        timer.callback = None
        self._cancelled += 1
        if self._cancelled > 64 + len(self._heap) // 2:
            self._heap[:] = [item for item in self._heap if item[2].callback is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def clear(self) -> None:
        self._heap.clear()
        self._cancelled = 0

    def seconds_to_next(self) -> float:
        heap = self._heap
        while heap and heap[0][2].callback is None:
            heapq.heappop(heap)
            self._cancelled -= 1
        return heap[0][0] - self._clock.monotonic() if heap else math.inf

    def fire_due(self) -> None:
        while self._heap and self.seconds_to_next() <= 0:
            timer = heapq.heappop(self._heap)[2]
            callback, timer.callback = timer.callback, None
            assert callback is not None
            callback()
