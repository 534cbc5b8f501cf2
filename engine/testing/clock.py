"""Time that passes only when it is told to."""

from ...mailbox import Clock


class VirtualClock(Clock):
    """Both of its readings are one number, so a timer and the stored deadline that it stands for agree exactly."""

    def __init__(self, time: float) -> None:
        self._time = time
        super().__init__(self._read, self._read)

    def _read(self) -> float:
        return self._time

    def move_to(self, time: float) -> None:
        """Never backwards."""
        self._time = max(self._time, time)
