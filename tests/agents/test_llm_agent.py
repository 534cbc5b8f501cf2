import asyncio
import contextlib
import sys
import threading
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from bide.agents import (
    InvalidOutput,
    LlmAgent,
    LlmCallsLimitExceeded,
    ModelError,
    Reply,
    SequentialAgent,
    Spent,
    TokenBudgetExceeded,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    conversation,
    usage,
)
from bide.agents.testing import ScriptedModel
from bide.engine import BideError, Engine, Retry, job
from bide.engine.testing import TestEngine

ADD = ToolCall("add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def answer(store, agent, prompt="go", **options):
    with Engine(store, [agent], num_async_threads=1) as engine:
        return engine.submit(agent, prompt, **options).result()


def add_then_echo(request):
    last = request.messages[-1]
    return last.content if isinstance(last, ToolResult) else ADD


def test_a_tool_s_result_goes_back_to_the_model_and_readers_see_each_step(store):
    model = ScriptedModel([["Adding.", ADD], Reply("It is 3.", usage=Usage(20, 4))])
    agent = LlmAgent("calc", model=model, instruction="Be exact.", tools=[add])
    with Engine(store, [agent]) as engine:
        run = engine.submit(agent, "1 + 2?", key="k")
        assert run.result() == "It is 3."
        events = [(event.kind, event.data) for event in run.events()]
        assert conversation(engine, agent, "k")[2] == ToolResult("add", "3")
        assert usage(run) == Spent(2, 20, 4)
    id = events[4][1]["id"]
    assert events == [
        ("started", None),
        ("prompt", {"text": "1 + 2?"}),
        ("text", "Adding."),
        ("usage", {"model": "scripted", "input_tokens": 0, "output_tokens": 0}),
        ("tool_call", {"id": id, "name": "add", "arguments": {"a": 1, "b": 2}}),
        ("tool_result", {"id": id, "name": "add", "is_error": False, "preview": "3"}),
        ("text", "It is 3."),
        ("usage", {"model": "scripted", "input_tokens": 20, "output_tokens": 4}),
        ("succeeded", "It is 3."),
    ]


def test_an_endless_model_stops_at_exactly_the_limit_on_a_flat_stack(store):
    depths = set()

    def note_depth(*_):
        frame, depth = sys._getframe(), 0
        while frame := frame.f_back:
            depth += 1
        depths.add(depth)

    model = ScriptedModel(lambda _: ADD)
    agent = LlmAgent("endless", model, tools=[add], max_llm_calls=2000, before_model=note_depth)
    with pytest.raises(LlmCallsLimitExceeded, match="all 2000"):
        answer(store, agent)
    assert model.requests == 2000
    assert len(depths) == 1


def test_the_default_limit_is_500():
    model = ScriptedModel(lambda _: ToolCall("nothing"))
    with pytest.raises(LlmCallsLimitExceeded):
        answer(":memory:", LlmAgent("endless", model))
    assert model.requests == 500


def test_an_answer_on_the_last_allowed_call_succeeds(store):
    assert answer(store, LlmAgent("a", ScriptedModel([ADD, "3"]), tools=[add], max_llm_calls=2)) == "3"


def test_endless_delegation_makes_ten_calls_across_a_restart(store):
    def delegate(request):
        if request.position == 4 and model.requests == 5:
            raise ModelError("busy", retryable=True)
        return ToolCall("deep", {"prompt": "again"})

    model = ScriptedModel(delegate)
    agent = LlmAgent("deep", model, max_llm_calls=10)
    agent.add_tool(agent)
    with TestEngine([agent], store=store, num_async_threads=1) as engine:
        run = engine.submit(agent, "go")
        engine.settle()
        assert model.requests == 5
        engine.crash()
        with pytest.raises(LlmCallsLimitExceeded):
            run.result()
        assert (usage(run).llm_calls, model.requests) == (10, 11)


def test_concurrent_sub_agents_cannot_pass_the_limit_together(store):
    model = ScriptedModel(lambda _: ADD)
    worker = LlmAgent("worker", model, tools=[add])
    boss = LlmAgent(
        "boss", ScriptedModel([[ToolCall("worker", {"prompt": "go"})] * 8]), tools=[worker], max_llm_calls=21
    )
    with pytest.raises(LlmCallsLimitExceeded, match="boss"):
        answer(store, boss)
    assert model.requests == 20


def test_a_sub_agent_inherits_a_limit_above_the_default():
    model = ScriptedModel(lambda request: "done" if request.position == 510 else ToolCall("nothing"))
    boss_model = ScriptedModel([ToolCall("worker", {"prompt": "go"}), "ok"])
    boss = LlmAgent("boss", boss_model, tools=[LlmAgent("worker", model)], max_llm_calls=600)
    assert (answer(":memory:", boss), model.requests) == ("ok", 510)


def test_the_token_budget_covers_the_tree(store):
    model = ScriptedModel(lambda _: Reply(tool_calls=(ADD,), usage=Usage(30, 10)))
    first = Reply(tool_calls=(ToolCall("worker", {"prompt": "go"}),), usage=Usage(15, 5))
    boss = LlmAgent("boss", ScriptedModel([first]), tools=[LlmAgent("worker", model, tools=[add])], token_budget=100)
    with Engine(store, [boss]) as engine:
        run = engine.submit(boss, "go")
        with pytest.raises(TokenBudgetExceeded, match="100 tokens of 100"):
            run.result()
        assert usage(run) == Spent(3, 75, 25)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(
    ("limit", "error"), [("max_llm_calls", LlmCallsLimitExceeded), ("token_budget", TokenBudgetExceeded)]
)
def test_a_retry_goes_past_a_limit_only_once_it_has_been_raised(store, limit, error, spread):
    model = ScriptedModel(
        lambda request: Reply(tool_calls=(ADD,), usage=Usage(1, 0)) if len(request.messages) < 9 else "ok"
    )
    top = job(lambda ctx: ctx.submit("a", "go", key="k").result(), name="top")

    def agents(most):
        return [top, LlmAgent("a", model, tools=[add], spread=spread, **{limit: most})]

    with TestEngine(agents(2), store=store) as engine:
        run = engine.submit(top)
        for most, later in ((2, 2), (2, 3), (3, 5)):
            with pytest.raises(error, match=f"all {most} |{most} tokens of {most}"):
                run.result(30)
            assert model.requests == most
            engine.restart(agents(later))
            run.retry()
        assert (run.result(30), model.requests, usage(run)) == ("ok", 5, Spent(5, 4, 0))
        assert len(conversation(engine, "a", "k")) == 10


@pytest.mark.parametrize("above", ["composite", "agent"])
def test_a_limit_that_is_raised_above_a_sub_agent_lets_it_go_on(store, above):
    model = ScriptedModel(lambda request: ADD if len(request.messages) < 7 else "found")
    boss = ScriptedModel(lambda request: getattr(request.messages[-1], "content", ToolCall("worker", {"prompt": "go"})))

    def agents(most):
        worker = LlmAgent("worker", model, tools=[add])
        if above == "composite":
            return [SequentialAgent("top", [worker], max_llm_calls=most)]
        return [LlmAgent("top", boss, tools=[worker], max_llm_calls=most)]

    with TestEngine(agents(2), store=store) as engine:
        run = engine.submit("top", "go", key="k")
        with pytest.raises(LlmCallsLimitExceeded):
            run.result()
        engine.restart(agents(100))
        assert (run.retry().result(), model.requests) == ("found", 4)


def test_an_agent_that_is_called_as_a_function_leaves_no_limit_behind():
    first, second = (LlmAgent(name, ScriptedModel([name]), max_llm_calls=most) for name, most in (("a", 1), ("b", 9)))
    both = job(lambda ctx: first(ctx, "go") + ctx.submit(second, "go").result(), name="both")
    with Engine(":memory:", [both, second]) as engine:
        assert engine.submit(both).result() == "ab"


def test_a_window_does_not_begin_at_a_repair():
    seen = []

    def reply(request):
        seen.append(request.messages[0])
        return "no number" if len(seen) == 1 else '{"value": 1}'

    agent = LlmAgent("a", ScriptedModel(reply), output_type=int, max_messages=3)
    with Engine(":memory:", [agent]) as engine:
        assert [engine.submit(agent, prompt, key="k").result() for prompt in ("one", "two")] == [1, 1]
    assert seen[-1] == UserMessage("two")


def test_max_steps_ends_the_loop_without_an_error(store):
    model = ScriptedModel(lambda _: ["Still going.", ADD])
    assert answer(store, LlmAgent("a", model, tools=[add], max_steps=3)) == "Still going."
    assert model.requests == 3


@dataclass
class Report:
    title: str
    score: int


def test_a_typed_answer_is_repaired(store):
    def reply(request):
        assert request.output_schema["required"] == ["title", "score"]
        return '{"title": "t", "score": 3}' if "score" in request.messages[-1].text else '{"title": "t"}'

    model = ScriptedModel(reply)
    assert answer(store, LlmAgent("a", model, output_type=Report)) == Report("t", 3)
    assert model.requests == 2


def test_repair_is_bounded(store):
    model = ScriptedModel(lambda _: "no JSON here")
    with pytest.raises(InvalidOutput, match=r"2 tries.*no JSON here"):
        answer(store, LlmAgent("a", model, output_type=Report, output_retries=1))
    assert model.requests == 2


def test_an_instruction_may_be_a_function_and_a_prompt_any_value(store):
    model = ScriptedModel(lambda request: f"{request.instruction} {request.messages[0].text} {request.settings}")
    agent = LlmAgent("a", model, instruction=lambda ctx: f"For {ctx.key}:", settings={"seed": 1})
    assert answer(store, agent, Report("t", 3), key="u7") == 'For u7: {"title":"t","score":3} {\'seed\': 1}'


def test_retries_honour_retry_after_and_survive_a_crash(store):
    model = ScriptedModel([ModelError("slow down", status=429, retryable=True, retry_after=90), "ok"])
    agent = LlmAgent("a", model)
    with TestEngine([agent], store=store) as engine:
        run = engine.submit(agent, "go")
        engine.advance(60)
        engine.crash()
        engine.advance(29)
        assert model.requests == 1
        engine.advance(1)
        assert (run.status, model.requests, usage(run).llm_calls) == ("succeeded", 2, 1)


@pytest.mark.parametrize(("retryable", "requests"), [(True, 3), (False, 1)])
def test_only_passing_faults_are_retried_and_a_failed_run_can_go_on(store, retryable, requests):
    down = [ModelError("down", retryable=retryable)]
    model = ScriptedModel(lambda request: down[0] if down and request.position else add_then_echo(request))
    agent = LlmAgent("a", model, tools=[add], retry=Retry(3, backoff=0))
    with Engine(store, [agent]) as engine:
        run = engine.submit(agent, "go", key="k")
        with pytest.raises(ModelError, match="down"):
            run.result()
        down.clear()
        assert run.retry().result() == "3"
        assert model.requests == 2 + requests
        assert [type(each) for each in conversation(engine, agent, "k")] == [UserMessage, Reply, ToolResult, Reply]


def test_editing_the_instruction_or_swapping_the_model_blocks_no_live_run(store):
    old = LlmAgent("a", ScriptedModel([ADD, ModelError("busy", retryable=True)]), instruction="old", tools=[add])
    new = LlmAgent("a", ScriptedModel(lambda request: request.instruction), instruction="new", tools=[add])
    with TestEngine([old], store=store) as engine:
        run = engine.submit(old, "go")
        engine.settle()
        engine.restart([new])
        assert run.result() == "new"


def test_model_hooks_change_the_request_and_the_reply(store):
    agent = LlmAgent(
        "a",
        ScriptedModel(lambda request: request.instruction),
        before_model=lambda ctx, request: replace(request, instruction=ctx.call(str.upper, "quiet")),
        after_model=lambda ctx, reply: reply.text + "!",
    )
    assert answer(store, agent) == "QUIET!"


def test_a_hook_can_stand_in_for_the_model(store):
    model = ScriptedModel([])
    assert answer(store, LlmAgent("a", model, before_model=lambda ctx, request: "cached")) == "cached"
    assert model.requests == 0


@pytest.mark.parametrize(
    ("hooks", "seen"),
    [
        ({"before_tool": lambda ctx, call: ToolCall("add", {"a": 10, "b": 20})}, "30"),
        ({"before_tool": lambda ctx, call: {"refused": call.name}}, '{"refused":"add"}'),
        ({"before_tool": lambda ctx, call: 0}, "0"),
        ({"after_tool": lambda ctx, call, result: f"{call.name} gave {result.content}"}, "add gave 3"),
    ],
)
def test_tool_hooks_change_or_replace_the_call(store, hooks, seen):
    assert answer(store, LlmAgent("a", ScriptedModel(add_then_echo), tools=[add], **hooks)) == seen


def test_a_hook_that_raises_fails_the_run_and_leaves_no_call_unanswered(store):
    agent = LlmAgent("a", ScriptedModel([ADD]), tools=[add], after_tool=lambda *_: 1 / 0)
    with Engine(store, [agent]) as engine:
        with pytest.raises(ZeroDivisionError):
            engine.submit(agent, "go", key="k").result()
        assert "outcome unknown" in conversation(engine, agent, "k")[-1].content


def test_a_job_can_start_an_agent_or_call_it_in_place(store):
    agent = LlmAgent("a", ScriptedModel(lambda request: request.messages[-1].text * 2))

    @job(uses=[agent])
    def both(ctx, text):
        return ctx.submit(agent, text).result(), agent(ctx, text + "!")

    assert answer(store, both, "x") == ("xx", "x!x!")


async def async_hook(ctx, request):
    pass


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_llm_calls": -1}, "max_llm_calls of a must be at least 0"),
        ({"max_steps": "3"}, "max_steps of a must be a whole number"),
        ({"tools": add}, "must be a list"),
        ({"before_model": async_hook}, "plain function"),
        ({"instruction": 3}, "instruction"),
        ({"retry": 3}, "must be a Retry"),
        ({"temperature": 0}, "no option 'temperature'"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(options, complaint):
    with pytest.raises(BideError, match=complaint):
        LlmAgent("a", ScriptedModel([]), **options)


@pytest.mark.parametrize("late", [ADD, ModelError("reset by peer", retryable=True)])
def test_what_a_model_does_after_a_cancel_harms_nothing(store, late):
    began, ended, ran = threading.Event(), threading.Event(), []

    async def stubborn(request):
        if len(request.messages) > 1:
            return "next turn"
        began.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        ended.set()
        return late

    model = ScriptedModel(stubborn)
    agent = LlmAgent("a", model, tools=[add], before_tool=lambda ctx, call: ran.append(call))
    with Engine(store, [agent]) as engine:
        run = engine.submit(agent, "go", key="k")
        assert began.wait(20) and run.cancel() and ended.wait(20)
        assert engine.submit(agent, "again", key="k").result() == "next turn"
        assert (run.status, ran, model.requests) == ("cancelled", [], 2)


def test_a_reader_who_falls_behind_holds_nothing_up_and_gets_every_event_and_then_the_error(store):
    agent = LlmAgent("a", ScriptedModel([["word " * 500, ADD], ModelError("gone")]), tools=[add])
    with Engine(store, [agent]) as engine, engine.stream(agent, "go") as events:
        with pytest.raises(ModelError):
            events.run.result()
        text = ""
        with pytest.raises(ModelError, match="gone"):
            for event in events:
                text += event.data if event.kind == "text" else ""
        assert text == "word " * 500
