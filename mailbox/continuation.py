"""Functions that can stop halfway and go on later."""

from collections.abc import Callable
from contextvars import Context

from greenlet import getcurrent, greenlet

current_continuation: Callable[[], object] = getcurrent

# A new greenlet maps fresh memory for its frames, which costs more than a short action does.
_MOST_SPARE = 1024


class Continuation(greenlet):
    """Runs one function after another. Only the loop resumes one, so all stacks start equally shallow."""

    __slots__ = ("body", "spare", "suspend")
    body: Callable[[], object] | None
    spare: "list[Continuation]"
    suspend: Callable[[], object]
    """Returns to the loop, until it resumes this."""

    def run(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride, reportIncompatibleVariableOverride]
        while self.body is not None:
            self.body()
            self.body = self.gr_context = None
            if len(self.spare) < _MOST_SPARE:
                self.spare.append(self)
                self.suspend()

    resume = greenlet.switch


class Continuations:
    """Makes the continuations of one thread, and reuses finished ones."""

    def __init__(self) -> None:
        self._spare: list[Continuation] = []

    def make(self, body: Callable[[], object], context: Context) -> Continuation:
        """A continuation for `body`, which must not raise. Hold it: the collector would unwind it."""
        if self._spare:
            continuation = self._spare.pop()
        else:
            # An action makes one when it emits, and the default parent would be that action.
            maker = getcurrent()
            loop = (maker.parent or maker) if isinstance(maker, Continuation) else maker
            continuation = Continuation(parent=loop)
            continuation.spare, continuation.suspend = self._spare, loop.switch
        continuation.body = body
        continuation.gr_context = context
        return continuation

    def close(self) -> None:
        while self._spare:
            self._spare.pop().resume()
