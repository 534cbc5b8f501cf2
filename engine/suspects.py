"""What may turn out to have failed a run, and so where a retry of it goes on from."""

from collections import deque
from collections.abc import Iterable

from ..durable.records import ERROR, Point
from .operations import UNREAD, Operation
from .reasons import chain_of

Moment = tuple[int, int]
"""How many steps have been applied, and how many operations begun."""

MOST_FAILURES = 1000


class Suspects:
    def __init__(self) -> None:
        self.failed: deque[Operation] = deque(maxlen=MOST_FAILURES)
        self.timed_out: Operation | None = None
        """The timer of the last wait that timed out."""
        self.refusal: tuple[Moment, Moment] | None = None
        """When the last refused tally was asked, and the moment at which a failure is its doing."""

    def retry_point(self, error: BaseException | None, unseen: Iterable[Operation], now: Moment) -> Point:
        """A retry goes back to the failures that led to this, and to any that were neither read nor cancelled."""
        causes = set[int]() if error is None else chain_of(error)
        suspects = {*self.failed, *unseen, *([self.timed_out] if self.timed_out else ())}
        again = [op for op in suspects if id(op.value) in causes or _is_overlooked(op)]
        moments = [op.point for op in again if op.point is not None]
        if self.refusal is not None and self.refusal[1] == now:
            moments.append(self.refusal[0])
        return Point(*min(moments, default=now), sorted(op.op for op in again if op.kind == ERROR))


def _is_overlooked(operation: Operation) -> bool:
    return operation.kind == ERROR and operation.value is UNREAD and not operation.cancelling
