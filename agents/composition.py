"""Agents made of other agents: in order, at once, or over and over."""

from collections.abc import Iterable
from itertools import count
from typing import Any, TypedDict, Unpack, cast

from ..engine import Context, Definition, Duration, InvalidArgument, Job, RunFuture, WrongType
from .budget import Limits
from .errors import check_count
from .escalation import Listener, listen


class RunOptions(TypedDict, total=False):
    """The options of `@job`."""

    concurrency: int | None
    timeout: Duration | None
    spread: bool


class Composite(Job[..., Any]):
    def __init__(
        self,
        name: str,
        agents: Iterable[Definition],
        *,
        description: str = "",
        max_llm_calls: int | None = None,
        token_budget: int | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if not isinstance(cast(object, agents), Iterable):
            raise WrongType(f"{name} takes a list of agents, not {agents!r}.")
        self.agents = list(agents)
        if not self.agents:
            raise InvalidArgument(f"{name} needs at least one agent.")
        for agent in cast(list[object], self.agents):
            if not isinstance(agent, Definition):
                raise WrongType(f"{name} was given {agent!r}, which is not an agent. Decorate a function with @job.")
        super().__init__(self._start, name=name, uses=self.agents, **options)
        self.description = description
        self._limits = Limits(name, max_llm_calls, token_budget)

    def _start(self, ctx: Context, prompt: Any = None) -> Any:
        with self._limits.apply(ctx):
            return self._run(ctx, prompt)

    def _run(self, ctx: Context, value: Any) -> Any:
        raise NotImplementedError

    def _run_in_order(self, ctx: Context, value: Any, listener: Listener) -> Any:
        for agent in self.agents:
            [result] = _gather(ctx, [_submit(ctx, agent, value)], listener)
            if result is not None:
                value = result
            if listener.escalated():
                break
        return value


class SequentialAgent(Composite):
    """Runs agents in order. Each gets the latest result that was not None, and so does the caller."""

    def _run(self, ctx: Context, value: Any) -> Any:
        with listen(ctx, ends_here=False) as listener:
            return listener.result_or(self._run_in_order(ctx, value, listener))


class ParallelAgent(Composite):
    """Runs agents at once on one input. The result is a list, with None for each that an escalation cancelled."""

    def _run(self, ctx: Context, value: Any) -> Any:
        with listen(ctx, ends_here=True) as listener:
            return listener.result_or(_gather(ctx, [_submit(ctx, agent, value) for agent in self.agents], listener))


class LoopAgent(Composite):
    """Runs agents in order, as SequentialAgent does, again and again until one escalates or `max_iterations`."""

    def __init__(
        self,
        name: str,
        agents: Iterable[Definition],
        *,
        max_iterations: int | None = None,
        description: str = "",
        max_llm_calls: int | None = None,
        token_budget: int | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(
            name, agents, description=description, max_llm_calls=max_llm_calls, token_budget=token_budget, **options
        )
        check_count(max_iterations, f"The max_iterations of {name}", least=0)
        self.max_iterations = max_iterations

    def _run(self, ctx: Context, value: Any) -> Any:
        with listen(ctx, ends_here=True) as listener:
            for _ in count() if self.max_iterations is None else range(self.max_iterations):
                value = self._run_in_order(ctx, value, listener)
                if listener.escalated():
                    break
            return listener.result_or(value)


def _submit(ctx: Context, agent: Definition, value: Any) -> RunFuture[Any]:
    args = (value,)
    if isinstance(agent, Job):
        parameters = list(agent.signature.parameters.values())[1:]
        if not parameters or (value is None and parameters[0].default is not parameters[0].empty):
            args = ()
    if ctx.key is None:
        return ctx.submit(agent.name, *args)
    return ctx.submit(agent.name, *args, key=ctx.key)


def _gather(ctx: Context, children: list[RunFuture[Any]], listener: Listener) -> list[Any]:
    """The children's results. Raises the first failure, and cancels them on an escalation. May suspend."""
    arrivals = ctx.combine([*children, *listener.signals]).as_completed()
    for _ in children:
        arrival = next(arrivals)
        if listener.escalated():
            ctx.combine(children).cancel()
            break
        arrival.result()
    return [child.wait().value for child in children]
