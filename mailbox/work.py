"""One execution of a callable, wherever it runs."""

from collections.abc import Callable
from contextvars import Context
from typing import Any


class Work:
    """Subclasses say what happens around the callable. It either begins or is withdrawn, never both."""

    __slots__ = ("_ticket", "args", "context", "fn", "interrupt", "kwargs")

    isolated = False
    """Whether it asks for a process of its own."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Context) -> None:
        self.fn = fn
        self.args = args
        self.kwargs = kwargs
        self.context = context
        self.interrupt: Callable[[], object] | None = None
        """Set where the work can be stopped from outside: on the lane and in a process."""
        self._ticket = True

    def take(self) -> bool:
        """True for the first caller alone, be that the thread that begins it or one that withdraws it."""
        try:
            del self._ticket
        except AttributeError:
            return False
        return True

    def begin(self) -> bool:
        """Called where the callable is about to run. False skips it."""
        return self.take()

    def finish(self, value: Any, error: BaseException | None) -> None:
        """Called where the callable ran. Must not raise."""
        raise NotImplementedError

    def host(self, body: Callable[[], None]) -> None:
        """Runs `body` in the continuation that waits for this work."""
        body()

    def unwanted(self) -> bool:
        """Whether it was told to stop, perhaps before `interrupt` was set."""
        return False
