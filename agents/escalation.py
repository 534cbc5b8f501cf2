"""Ending a LoopAgent or ParallelAgent from below.

An escalation is a signal, passed up one listener at a time. A SequentialAgent or LlmAgent on the way hears it
before the result of whatever escalated, so it never starts its next stage or step while a cancel comes back down.
"""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..engine import Context, Future, WrongPlace, current_call, current_context

_NAME = "bide.escalate"

TOOL: ContextVar[tuple[str, str] | None] = ContextVar("bide_tool", default=None)
"""The run and the id of the tool call that a call is for."""


def escalate(result: Any = None) -> None:
    """Ends the nearest LoopAgent or ParallelAgent above the caller, and cancels what is still running under it.

    Call it in a tool, hook, call or action. It returns, and the caller should return too. A `result` other than
    None becomes the result of the agent that ends.
    """
    try:
        place = current_context()
    except WrongPlace:
        try:
            place = current_call()
        except WrongPlace:
            raise WrongPlace("escalate() works only in a tool, hook, call or action that an engine runs.") from None
    listener = place.shared.get(_NAME)
    if listener is None:
        raise WrongPlace(f"escalate() ends a LoopAgent or ParallelAgent, and the run {place.run_id} is under neither.")
    if isinstance(place, Context) and listener == place.run_id:
        # A hook. A signal would come only after the agent had gone on, or ended.
        place.state[_NAME].heard = (None, result)
    else:
        run, tool = TOOL.get() or (None, None)
        place.send(listener, _NAME, (tool if run == place.run_id else None, result))


class Listener:
    def __init__(self, signals: list[Future[Any]]) -> None:
        self.signals = signals
        """What to wait on beside other futures. Empty where nothing can escalate."""
        self.heard: tuple[str | None, Any] | None = None
        """The id of the tool call that signalled, if one did, and the result that it gave."""

    def escalated(self) -> bool:
        """Never suspends."""
        if self.heard is None and self.signals and self.signals[0].done():
            self.heard = self.signals[0].result()
        return self.heard is not None

    def result_or(self, usual: Any) -> Any:
        return usual if self.heard is None or self.heard[1] is None else self.heard[1]


@contextmanager
def listen(ctx: Context, *, ends_here: bool) -> Generator[Listener]:
    """Hears escalations from below. Unless they end here, leaving the block passes one on to the next listener."""
    above = ctx.shared.get(_NAME)
    if above is None and not ends_here:
        yield Listener([])
        return
    # A job may call an agent as a function, so there can be several listeners in one run.
    enclosing = ctx.state.get(_NAME)
    listener = ctx.state[_NAME] = Listener([ctx.signal(_NAME)])
    ctx.share(_NAME, ctx.run_id)
    try:
        yield listener
    finally:
        listener.signals[0].cancel()
        ctx.state[_NAME] = enclosing
        ctx.share(_NAME, above)
    if listener.heard is not None and not ends_here:
        escalate(listener.heard[1])
