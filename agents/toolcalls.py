"""Running the tool calls of one reply, until each has exactly one result in the conversation."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal, cast

from ..engine import CallCancelled, Cancelled, Context, Future, Outcome, RunCancelled, WaitTimeout
from . import tracing
from .escalation import TOOL, Listener
from .hooks import Hooks
from .messages import ToolCall, ToolResult
from .redact import redact
from .schemas import SchemaError, parse_arguments
from .tools import Offer, find
from .transcripts import Conversation, as_text, unknown_outcome

PREVIEW_CHARS = 100
_in_order = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(eq=False)
class _Use:
    """One call on its way to a result. `asked` is the model's call, and `call` is that as a hook left it."""

    id: str
    asked: ToolCall
    call: ToolCall
    stage: Literal["approval", "tool_request", "running"] = "running"
    deadline: float | None = None
    result: ToolResult | None = None


class ToolRunner:
    """Serves one run. Every method may suspend."""

    def __init__(
        self,
        ctx: Context,
        offers: Mapping[str, Offer],
        hooks: Hooks,
        conversation: Conversation,
        listener: Listener,
        parallel: bool,
    ) -> None:
        self._ctx = ctx
        self._offers = offers
        self._hooks = hooks
        self._conversation = conversation
        self._listener = listener
        self._parallel = parallel
        self._open: dict[Future[Any], _Use] = {}
        self._uses: list[_Use] = []
        self._kept = 0
        self.errors: list[Exception] = []
        """What tools have raised."""

    def run(self, calls: Sequence[ToolCall]) -> None:
        self._uses = [_Use(_name(self._ctx.uuid().hex, call), call, call) for call in calls]
        self._kept = 0
        try:
            for use in self._uses:
                if self._listener.escalated():
                    break
                self._begin(use)
                if not self._parallel:
                    self._wait()
            self._wait()
            self._interrupt()
        except Cancelled:
            self._interrupt(run_stopping=True)
            raise
        finally:
            for use in self._uses[self._kept :]:
                self._conversation.append(use.result or unknown_outcome(use.asked))

    def _begin(self, use: _Use) -> None:
        self._ctx.publish({"id": use.id, "name": use.call.name, "arguments": _shown(use.call)}, kind="tool_call")
        use.call, stand_in = self._hooks.tool_asked(self._ctx, use.call)
        if stand_in is not None:
            self._finish(use, stand_in)
            return
        try:
            offer = find(self._offers, use.call)
            values = offer.parse(use.call.arguments)
        except SchemaError as error:
            self._fail(use, str(error))
            return
        approval = offer.tool.approval
        if approval(values) if callable(approval) else approval:
            self._ask(use, "approval", offer.tool.approval_seconds)
        else:
            self._start(use, values)

    def _start(self, use: _Use, values: dict[str, Any]) -> None:
        offer = self._offers[use.call.name]
        if offer.tool.external:
            self._ask(use, "tool_request", offer.tool.result_seconds)
        else:
            use.stage, use.deadline = "running", None
            token = TOOL.set((self._ctx.run_id, use.id))
            try:
                with tracing.tool_spans(use.call):
                    self._open[offer.start(self._ctx, values)] = use
            finally:
                TOOL.reset(token)

    def _ask(self, use: _Use, kind: Literal["approval", "tool_request"], seconds: float | None) -> None:
        ctx = self._ctx
        use.stage, use.deadline = kind, None if seconds is None else ctx.now().timestamp() + seconds
        id = _request_id(use)
        self._open[ctx.signal(id)] = use
        ctx.publish({"id": id, "signal": id, "tool": use.call.name, "arguments": _shown(use.call)}, kind=kind)

    def _wait(self) -> None:
        """Until every begun call has its result, or something escalates."""
        listener = self._listener
        while self._open and not listener.escalated():
            self._wait_for_change()
        if listener.heard and (own := [future for future, use in self._open.items() if use.id == listener.heard[0]]):
            # It escalated, and is about to return. Cancelling it now would lose its result.
            self._settle(next(self._ctx.combine(own).as_completed()))

    def _wait_for_change(self) -> None:
        """Settles what is open now, and returns early if more opens or there is an escalation."""
        ctx, awaited = self._ctx, len(self._open)
        deadline = min((use.deadline for use in self._open.values() if use.deadline is not None), default=None)
        seconds = None if deadline is None else max(0.0, deadline - ctx.now().timestamp())
        arrivals = ctx.combine([*self._open, *self._listener.signals]).as_completed(seconds)
        while awaited and awaited == len(self._open):
            try:
                future = next(arrivals)
            except WaitTimeout:
                self._expire(cast(float, deadline))
                return
            if future in self._open:
                self._settle(future)
                awaited -= 1
            if self._listener.escalated():
                return

    def _settle(self, future: Future[Any]) -> None:
        use = self._open.pop(future)
        if use.stage == "running":
            self._returned(use, future.wait())
            return
        self._close_request(use)
        answer: Any = future.result()
        fields = cast(dict[str, Any], answer) if isinstance(answer, dict) else {}
        if use.stage == "approval" and fields.get("approved") is True:
            self._start(use, self._offers[use.call.name].parse(use.call.arguments))
        elif use.stage == "approval":
            reason = fields.get("reason")
            self._fail(use, "The call was denied, and did not run." + (f" Reason: {reason}" if reason else ""))
        elif "result" in fields:
            self._finish(use, fields["result"])
        else:
            self._fail(use, as_text(fields.get("error", "The answer from outside had no result.")))

    def _expire(self, deadline: float) -> None:
        for future, use in list(self._open.items()):
            if use.deadline is not None and use.deadline <= deadline and future.cancel():
                del self._open[future]
                self._close_request(use)
                if use.stage == "approval":
                    self._fail(use, "The call was denied, and did not run: the wait for approval timed out.")
                else:
                    self._fail(use, "The wait for the tool's result timed out: outcome unknown.")

    def _interrupt(self, run_stopping: bool = False) -> None:
        """Stops what is open, and keeps the results of those that finish all the same, as a guarded step does."""
        stopped, self._open = self._open, {}
        for future in stopped:
            future.cancel()
        for future, use in stopped.items():
            if use.stage != "running":
                self._close_request(use, interrupted=run_stopping)
                continue
            with self._ctx.shield():
                outcome = future.wait()
            # A hook that needs a call can no longer make it, and a result that it has not passed is not kept.
            with contextlib.suppress(Cancelled):
                if not isinstance(outcome.error, CallCancelled | RunCancelled):
                    self._returned(use, outcome)

    def _close_request(self, use: _Use, interrupted: bool = False) -> None:
        event: dict[str, object] = {"id": _request_id(use)}
        if interrupted:
            event["interrupted"] = True
        self._ctx.publish(event, kind="answered")

    def _returned(self, use: _Use, outcome: Outcome[Any]) -> None:
        if outcome.error is None:
            self._finish(use, outcome.value)
        else:
            self.errors.append(outcome.error)
            self._fail(use, redact(f"{type(outcome.error).__name__}: {outcome.error}", ()))

    def _fail(self, use: _Use, why: str) -> None:
        self._finish(use, ToolResult(use.asked.name, why, is_error=True))

    def _finish(self, use: _Use, value: object) -> None:
        result = _as_result(use.asked, value)
        if (changed := self._hooks.tool_answered(self._ctx, use.call, result)) is not None:
            result = _as_result(use.asked, changed)
        use.result = result
        while self._kept < len(self._uses) and (ready := self._uses[self._kept].result) is not None:
            self._conversation.append(ready)
            self._kept += 1
        preview = result.content[:PREVIEW_CHARS]
        event = {"id": use.id, "name": result.name, "is_error": result.is_error, "preview": preview}
        self._ctx.publish(event, kind="tool_result")


def _name(seed: str, call: ToolCall) -> str:
    """It depends on what is asked, so that after a retry or a change of code no answer reaches another question."""
    arguments = call.arguments if isinstance(call.arguments, str) else dict(call.arguments)
    return blake2b(_in_order([seed, call.name, arguments]).encode(), digest_size=8).hexdigest()


def _request_id(use: _Use) -> str:
    id = use.id if use.call == use.asked else _name(use.id, use.call)
    # One call may need an approval and then a result, and an id is answered only once.
    return id if use.stage == "approval" else f"{id}-result"


def _as_result(call: ToolCall, value: object) -> ToolResult:
    if isinstance(value, ToolResult):
        return ToolResult(call.name, value.content, call.id, value.is_error)
    return ToolResult(call.name, as_text(value), call.id)


def _shown(call: ToolCall) -> object:
    try:
        return parse_arguments(call.arguments)
    except SchemaError:
        return call.arguments
