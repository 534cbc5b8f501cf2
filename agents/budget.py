"""What a tree of runs may spend on models, and what it has spent."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..engine import Context, Run
from .errors import LlmCallsLimitExceeded, TokenBudgetExceeded, check_count
from .messages import Usage

DEFAULT_LLM_CALLS = 500
_SHARED = "bide.budget"


@dataclass(frozen=True)
class Spent:
    """A tree's totals. `llm_calls` counts a retried call once, and tokens are those of finished replies."""

    llm_calls: int
    input_tokens: int
    output_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def usage(run: Run[Any]) -> Spent:
    """What the run's whole tree has spent so far."""
    tallies = run.tallies()
    return Spent(*(tallies.get(name, 0) for name in ("llm_calls", "input_tokens", "output_tokens")))


class Limits:
    """One agent's options. None leaves a limit to the agents above it."""

    def __init__(self, agent: str, max_llm_calls: int | None, token_budget: int | None) -> None:
        check_count(max_llm_calls, f"The max_llm_calls of {agent}", least=0)
        check_count(token_budget, f"The token_budget of {agent}", least=0)
        self._agent = agent
        self._own = (max_llm_calls, token_budget)

    @contextmanager
    def apply(self, ctx: Context) -> "Generator[Budget]":
        """Tightens the limits from above by these, for this run and the sub-agents that it starts inside."""
        above = ctx.shared.get(_SHARED)
        outermost, *inherited = above or (ctx.run_id, None, None)
        calls, tokens = (
            min((limit for limit in pair if limit is not None), default=None)
            for pair in zip(self._own, inherited, strict=True)
        )
        if (outermost, calls, tokens) != above:
            ctx.share(_SHARED, (outermost, calls, tokens))
        try:
            yield Budget(ctx, self._agent, outermost, DEFAULT_LLM_CALLS if calls is None else calls, tokens)
        finally:
            # A job may have called the agent as a function, and go on.
            ctx.share(_SHARED, above)


@dataclass(frozen=True)
class Budget:
    ctx: Context
    agent: str
    outermost: str
    """The id of the highest run above this one, or this one, that is an agent of this package."""
    max_llm_calls: int
    token_budget: int | None

    def take_call(self, counter: str | None, errors: Sequence[Exception]) -> int:
        """Counts a model call before it starts, so that concurrent runs cannot pass the limit together.

        Returns how many came before it: in the tree, or else those that named the same `counter`. `errors` are those
        of the last reply's tools. May suspend.
        """
        place = "llm_calls" if counter is None else f"llm_calls:{counter}:{self.outermost}"
        limits = {"llm_calls": self.max_llm_calls}
        if self.token_budget is not None:
            limits["total_tokens"] = self.token_budget - 1
        totals = self.ctx.tally({"llm_calls": 1, place: 1}, limits)
        if totals is None:
            # As its causes, so that a retry goes on in the sub-agents that met the limit first.
            below = [error for error in errors if isinstance(error, LlmCallsLimitExceeded | TokenBudgetExceeded)]
            raise self._exceeded() from (ExceptionGroup("Sub-agents met a limit.", below) if below else None)
        # A replayed tally lacks the counter if the model has been swapped since.
        return totals.get(place, totals["llm_calls"]) - 1

    def _exceeded(self) -> Exception:
        spent = self.ctx.tally({"llm_calls": 0, "total_tokens": 0}) or {}
        calls, tokens = spent.get("llm_calls", 0), spent.get("total_tokens", 0)
        needs = f"{self.agent} needs another model call, and its tree of runs has"
        if self.token_budget is not None and tokens >= self.token_budget and calls < self.max_llm_calls:
            return TokenBudgetExceeded(
                f"{needs} spent {tokens} tokens of {self.token_budget}. Raise token_budget and retry the run, or "
                "send less with max_messages."
            )
        return LlmCallsLimitExceeded(
            f"{needs} made all {self.max_llm_calls} that it may. Raise max_llm_calls and retry the run, or set "
            "max_steps to end the loop without an error."
        )

    def spend(self, usage: Usage) -> None:
        """May suspend."""
        if usage.total_tokens:
            self.ctx.tally({name: getattr(usage, name) for name in ("input_tokens", "output_tokens", "total_tokens")})
