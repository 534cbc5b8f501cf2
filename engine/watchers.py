"""How threads and event loops outside the mailbox hear that something happened."""

import threading
from collections.abc import Callable, Iterable
from contextvars import Context


class Cell:
    """Where a worker leaves the result of a run that its process submitted, which spares the waiter a read."""

    __slots__ = ("__weakref__", "result", "tracked")

    def __init__(self, tracked: bool) -> None:
        self.result: bytes | None = None
        self.tracked = tracked
        """Whether the store has nothing to add: no other ending, and no blocked run."""


class Ticket:
    """A submission on its way to the disk."""

    __slots__ = ("answer", "cells", "conflicts", "context", "error")

    def __init__(self, answer: Callable[[], object]) -> None:
        self.answer = answer
        """Called once, on any thread."""
        self.cells: dict[str, Cell] = {}
        self.context: Context
        self.conflicts: dict[str, str] = {}
        self.error: BaseException | None = None


class Watchers:
    """Bells by run id. A ring says only "look again"."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bells: dict[str, dict[Callable[[], object], bool]] = {}

    def add(self, run: str, bell: Callable[[], object], events: bool = False) -> None:
        """With `events`, it rings for each addition to the run's log too."""
        with self._lock:
            self._bells.setdefault(run, {})[bell] = events

    def remove(self, run: str, bell: Callable[[], object]) -> None:
        with self._lock:
            del self._bells[run][bell]
            if not self._bells[run]:
                del self._bells[run]

    def runs(self) -> list[str]:
        with self._lock:
            return [run for run in self._bells if run]

    def ring(self, runs: Iterable[str] | None = None, logs: Iterable[str] = ()) -> None:
        """Rings for these runs, or for all, and for the readers of these runs' events."""
        if self._bells:
            with self._lock:
                found = self._bells
                bells = [bell for run in (found if runs is None else filter(found.get, runs)) for bell in found[run]]
                bells += [bell for run in filter(found.get, logs) for bell, events in found[run].items() if events]
            for bell in bells:
                bell()
