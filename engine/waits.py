"""Operations that only wait: for a time, or for a signal."""

from collections import deque
from typing import TYPE_CHECKING

from ..durable import codec
from ..durable.records import CLOSED, OK, TIMER, WAIT, WITHDRAWN, Entry
from ..durable.replay import has
from ..mailbox import Timer
from .errors import WrongPlace
from .operations import UNREAD, Operation

if TYPE_CHECKING:
    from .execution import Execution

NONE = codec.encode(None)


class Verdict(Operation):
    """It settles without an error and can still fail its run, so a retry may go back to just before it did."""

    __slots__ = ()

    def settle(self, kind: int, data: bytes) -> None:
        self.point = self.run.point()
        super().settle(kind, data)


class Sleep(Verdict):
    __slots__ = ("deadline", "timer")
    lingers = False

    def __init__(self, run: "Execution", name: str, seconds: float) -> None:
        super().__init__(run, name, 0, f"{seconds:g}")
        self.timer: Timer | None = None
        self.deadline = next((note.time for note in self.notes if note.kind == TIMER and note.time), None)
        if self.deadline is None:
            self.deadline = run.clock.now() + seconds
            self.note(TIMER, time=self.deadline)
        self.start()

    def launch(self) -> None:
        assert self.deadline is not None
        self.timer = self.run.worker.at(self.deadline, self._fire)

    def release(self) -> None:
        self.run.worker.timers.cancel(self.timer)

    def _fire(self) -> None:
        self.run.deliver(Entry(OK, self.op, max(self.run.clock.now(), self.deadline or 0.0), NONE))


class Signals:
    """A run's buffered signals, and the operations that wait for one, both in order."""

    def __init__(self) -> None:
        self.buffered: dict[str, deque[Entry]] = {}
        self.waiting: dict[str, dict[Receive, None]] = {}

    def offer(self, signal: Entry, first: bool = False) -> None:
        if waiting := self.waiting.get(signal.name):
            next(iter(waiting)).take(signal)
        elif first:
            self.buffered.setdefault(signal.name, deque()).appendleft(signal)
        else:
            self.buffered.setdefault(signal.name, deque()).append(signal)


class Receive(Operation):
    __slots__ = ("signal", "signal_name")
    lingers = False

    def __init__(self, run: "Execution", name: str) -> None:
        super().__init__(run, f"receive {name}")
        self.signal_name = name
        self.signal: Entry | None = None
        if self.op < 0:
            self.request_stop()
            raise WrongPlace("A marked callable cannot take a signal, since replay skips it. Take it in the action.")
        self.note_once(WAIT)
        signals = run.signals()
        if buffered := signals.buffered.get(name):
            signal = buffered.popleft()
            if not buffered:
                del signals.buffered[name]
            self.take(signal)
        else:
            signals.waiting.setdefault(name, {})[self] = None

    def take(self, signal: Entry) -> None:
        self.signal = signal
        if not has(self.notes, CLOSED):
            self.note(CLOSED, b"taken")
        self.settle(OK, signal.data)

    def release(self) -> None:
        waiting = self.run.signals().waiting
        if self in waiting.get(self.signal_name, ()):
            del waiting[self.signal_name][self]
            if not waiting[self.signal_name]:
                del waiting[self.signal_name]

    def cancel(self) -> bool:
        unfinished = super().cancel()
        if self.signal is not None and self.value is UNREAD:
            # Nobody has read it, as when it lost a race, so it goes to the next wait.
            signal, self.signal, self.kind = self.signal, None, WITHDRAWN
            self.run.signals().offer(signal, first=True)
            return True
        return unfinished
