"""The mailbox: other threads post to it, and one thread works through the posts in turns."""

import sys
import threading
import traceback
from collections.abc import Callable
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from .threads import start_thread
from .timers import Clock, Timers

Post = tuple[Callable[..., object], tuple[Any, ...]]


class Loop:
    def __init__(self, clock: Clock) -> None:
        self.timers = Timers(clock)
        self.activity: object = None
        """What the mailbox is running for a user. Whoever sets it clears it."""
        self._turns = 0
        self._posts: SimpleQueue[Post] = SimpleQueue()

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """Has the mailbox call `fn(*args)`. Safe from any thread."""
        self._posts.put((fn, args))

    def collect(self, seconds: float) -> list[Post]:
        """Takes all the posts. With none, waits for one, for the next timer, or for `seconds`."""
        posts = self._posts
        taken: list[Post] = []
        if posts.empty() and seconds > 0:
            try:
                taken.append(posts.get(timeout=max(0.0, min(seconds, self.timers.seconds_to_next()))))
            except Empty:
                return taken
        taken += islice(iter(posts.get_nowait, None), posts.qsize())
        return taken

    def dispatch(self, posts: list[Post]) -> None:
        self._turns += 1
        for fn, args in posts:
            fn(*args)
        self.timers.fire_due()

    def start(
        self, main: Callable[[], object], stalled: Callable[[object, str], object], stall_seconds: float = 1.0
    ) -> threading.Thread:
        """Runs `main` as the mailbox thread, and tells `stalled` of an activity that hogs it, with its stack."""
        ended = threading.Event()

        def run() -> None:
            try:
                main()
            finally:
                ended.set()

        def watch() -> None:
            seen = reported = (0, 0)
            while not ended.wait(stall_seconds / 2):
                activity = self.activity
                now = self._turns, id(activity)
                if activity is not None and now == seen != reported:
                    frame = sys._current_frames().get(thread.ident or 0)  # pyright: ignore[reportPrivateUsage]
                    reported = now
                    stalled(activity, "".join(traceback.format_stack(frame)))
                seen = now

        thread = start_thread("mailbox", run)
        start_thread("watchdog", watch)
        return thread
