"""The agent loop: model, tools, again."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from msgspec.structs import replace

from ..engine import CallTimeout, Context, Definition, Duration, Job, Retry, WrongType, current_call, step
from . import tracing
from .adapter import as_model
from .budget import Budget, Limits
from .composition import RunOptions
from .errors import InvalidOutput, check_count
from .escalation import Listener, listen
from .hooks import AfterModel, AfterTool, BeforeModel, BeforeTool, Hooks, check_plain
from .messages import Reply, UserMessage, from_stored, to_stored
from .models import Model, ModelError, Request
from .schemas import OutputSchema, SchemaError
from .toolcalls import ToolRunner
from .tools import Target, Tool, Toolbox, tool
from .transcripts import Conversation, as_text

if TYPE_CHECKING:
    from pydantic_ai.models import Model as ForeignModel

T = TypeVar("T")

DEFAULT_RETRY = Retry(attempts=6, max_backoff=60)


class LlmAgent(Job[..., T]):
    """A model that calls tools until it has an answer. A run takes a prompt, and its key names the conversation.

    The result is the answer's text, or an `output_type`. docs/agents.md describes each option.
    """

    def __init__(
        self,
        name: str,
        model: "Model | ForeignModel | str",
        *,
        instruction: str | Callable[[Context], str] = "",
        description: str = "",
        tools: Iterable[Tool | Target] = (),
        parallel_tools: bool = True,
        output_type: type[T] = str,
        output_retries: int = 2,
        max_steps: int | None = None,
        max_messages: int | None = None,
        max_llm_calls: int | None = None,
        token_budget: int | None = None,
        settings: Mapping[str, Any] | None = None,
        retry: Retry = DEFAULT_RETRY,
        model_timeout: Duration | None = None,
        model_concurrency: int | None = None,
        model_rate: float | tuple[int, Duration] | None = None,
        before_model: BeforeModel | None = None,
        after_model: AfterModel | None = None,
        before_tool: BeforeTool | None = None,
        after_tool: AfterTool | None = None,
        uses: Iterable[Definition] = (),
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(self._run, name=name, uses=uses, **options)
        check_count(output_retries, f"The output_retries of {name}", least=0)
        check_count(max_steps, f"The max_steps of {name}")
        check_count(max_messages, f"The max_messages of {name}")
        if not isinstance(instruction, str):
            check_plain(instruction, f"The instruction of {name}, unless it is text,")
        if not isinstance(cast(object, tools), Iterable) or isinstance(tools, str):
            raise WrongType(f"The tools of {name} must be a list, not {tools!r}.")
        self.model = as_model(model)
        self.instruction = instruction
        self.description = description
        self._parallel_tools = parallel_tools
        self._output = None if output_type in (str, None) else OutputSchema(output_type)
        self._output_retries = output_retries or 0
        self._max_steps = max_steps
        self._max_messages = max_messages
        self._limits = Limits(name, max_llm_calls, token_budget)
        self._settings = None if settings is None else dict(settings)
        self._hooks = Hooks(before_model, after_model, before_tool, after_tool)
        counter: Callable[[str], str | None] | None = getattr(self.model, "counter_for", None)
        self._counter = counter and counter(name)
        if isinstance(cast(object, retry), Retry) and retry.on is Exception:
            retry = dataclasses.replace(retry, on=_is_transient)
        # Matched by position, so that the request is never hashed, and an instruction can change under live runs.
        self._respond = step(
            partial(_respond, self.model),
            name="model",
            check_arguments=False,
            retry=retry,
            timeout=model_timeout,
            concurrency=model_concurrency,
            rate=model_rate,
        )
        self._toolbox = Toolbox(name)
        for each in tools:
            self.add_tool(each)

    def add_tool(self, given: Tool | Target) -> None:
        """Adds a tool before an engine is made. This is how agents get each other, or themselves, as tools."""
        given = given if isinstance(given, Tool) else tool(given)
        self._toolbox.add(given)
        if isinstance(given.target, Definition):
            self.uses.append(given.target)

    def _run(self, ctx: Context, prompt: str | object) -> T:
        # With `str` in its annotation, a command line's prompt stays text even if it looks like JSON.
        tracing.describe_agent(self.name)
        text = as_text(prompt)
        conversation = Conversation(ctx.transcript, text)
        ctx.publish({"text": text}, kind="prompt")
        with listen(ctx, ends_here=False) as listener, self._limits.apply(ctx) as budget:
            return listener.result_or(self._loop(ctx, conversation, listener, budget))

    def _loop(self, ctx: Context, conversation: Conversation, listener: Listener, budget: Budget) -> Any:
        offers = self._toolbox.open(ctx)
        tools = ToolRunner(ctx, offers, self._hooks, conversation, listener, self._parallel_tools)
        specs = [offer.spec for offer in offers.values()]
        schema = self._output and self._output.schema
        repairs = 0
        for steps in count(1):
            instruction = self.instruction(ctx) if callable(self.instruction) else self.instruction
            request = Request(conversation.window(self._max_messages), instruction, specs, schema, self._settings)
            asked = self._hooks.model_asked(ctx, request)
            if isinstance(asked, Reply):
                reply = asked
                if reply.text:
                    ctx.publish(reply.text, kind="text")
            elif listener.escalated():
                return None
            else:
                reply = self._ask(ctx, asked, budget, tools.errors)
            tools.errors = []
            conversation.append(reply)
            problem = None
            if reply.tool_calls:
                tools.run(reply.tool_calls)
            elif self._output is None:
                return reply.text
            else:
                try:
                    return self._output.parse(reply.text)
                except SchemaError as error:
                    problem = str(error)
            if listener.escalated():
                return None
            if steps == self._max_steps:
                return reply.text if self._output is None else None
            if problem is not None:
                if repairs == self._output_retries:
                    raise InvalidOutput(
                        f"{self.name} got no answer that fits its output_type in {repairs + 1} tries. The last was "
                        f"{reply.text[:200]!r}, and the model would be told: {problem} To go on, raise output_retries "
                        "and retry the run."
                    )
                repairs += 1
                conversation.append(UserMessage(problem, is_repair=True))

    def _ask(self, ctx: Context, request: Request, budget: Budget, tool_errors: list[Exception]) -> Reply:
        position = budget.take_call(self._counter, tool_errors)
        stored = ctx.call(self._respond, replace(request, run_id=budget.outermost, position=position))
        reply = cast(Reply, from_stored(stored))
        budget.spend(reply.usage)
        if reply.finish_reason in ("length", "content_filter"):
            ctx.log.warning("the model's reply was cut short", reason=reply.finish_reason)
        return self._hooks.model_answered(ctx, reply)


async def _respond(model: Model, request: Request) -> dict[str, Any]:
    call = current_call()
    name = str(getattr(model, "name", type(model).__name__))
    tracing.describe_request(name, getattr(model, "provider", None))
    reply = await model.respond(request, partial(call.publish, kind="text"))
    if not isinstance(cast(object, reply), Reply):
        raise WrongType(f"{type(model).__name__}.respond returned a {type(reply).__name__}, and must return a Reply.")
    tracing.describe_reply(reply)
    spent = {"model": name, "input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
    call.publish(spent, kind="usage")
    return to_stored(reply)


def _is_transient(error: Exception) -> bool:
    return error.retryable if isinstance(error, ModelError) else isinstance(error, CallTimeout | ConnectionError)
