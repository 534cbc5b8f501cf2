"""The threads that run blocking callables."""

from collections.abc import Callable
from heapq import heappop, heappush
from queue import SimpleQueue

from .threads import start_thread
from .work import Work


class Share:
    """One party's place in the pool's rotation, so that a large job cannot starve a small one."""

    __slots__ = ("rank",)

    def __init__(self) -> None:
        self.rank = 0


class Pool:
    """At most `size` threads, started as needed. Higher priorities go first, and equal ones take turns."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.dispatched = 0
        self._queue: list[tuple[int, int, Work, Callable[[Work], None]]] = []
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._ringing = False
        """Whether a thread has yet to answer the bell, after which it looks at the queue."""
        self._open: dict[Work, bool] = {}
        """What is queued or running. Its thread and `abandon` race to pop the work from here."""
        self._threads = 0
        self._rank = 0

    @property
    def busy(self) -> int:
        return max(0, len(self._open) - len(self._queue))

    @property
    def queued(self) -> int:
        return len(self._queue)

    def submit(self, run: Callable[[Work], None], work: Work, priority: int, share: Share) -> None:
        """Has a thread call `run(work)`. Mailbox only."""
        self.dispatched += 1
        share.rank = rank = (share.rank if share.rank > self._rank else self._rank) + 1
        self._open[work] = True
        # Priority, rank and arrival in one number, which compares faster than three.
        place = (rank << 50) + self.dispatched
        heappush(self._queue, (place - (priority << 100) if priority else place, rank, work, run))
        if not self._ringing:
            self._ring()
        if self._threads < self.size:
            self._grow()

    def holds(self, work: Work) -> bool:
        """Whether it is queued or running, and so must not be submitted again."""
        return work in self._open

    def abandon(self, work: Work) -> None:
        """Stops counting the thread that runs `work`, which has begun. The thread ends with it. Mailbox only."""
        if self._open.pop(work, False):
            self._threads -= 1
            self._grow()

    def close(self) -> None:
        for _ in range(self._threads):
            self._bell.put(False)

    def _grow(self) -> None:
        if len(self._open) > self._threads:
            self._threads += 1
            start_thread("pool", self._serve)

    def _ring(self) -> None:
        self._ringing = True
        self._bell.put(True)

    def _serve(self) -> None:
        while self._bell.get():
            self._ringing = False
            if not self._drain():
                return

    def _drain(self) -> bool:
        """Runs work until none is queued. False if this thread has been abandoned."""
        queue = self._queue
        while queue:
            try:
                _, self._rank, work, run = heappop(queue)
            except IndexError:
                break
            # Each thread wakes the next, in case its own work blocks. Woken together, they would fight over the GIL.
            if queue and not self._ringing:
                self._ring()
            run(work)
            if not self._open.pop(work, False):
                return False
        return True
