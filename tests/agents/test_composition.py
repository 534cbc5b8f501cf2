import asyncio
import threading

import pytest

from bide.agents import (
    LlmAgent,
    LlmCallsLimitExceeded,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    ToolCall,
    approvals,
    conversation,
    escalate,
    tool,
    usage,
)
from bide.agents.testing import ScriptedModel
from bide.engine import BideError, Engine, Retry, WrongPlace, job, step
from bide.engine.testing import TestEngine

from support.processes import until


def result(store, agent, *args, **options):
    with Engine(store, [agent], num_async_threads=1) as engine:
        return engine.submit(agent, *args, **options).result()


@job
def increment(ctx, n):
    return n + 1


@job
def for_ever(ctx):
    ctx.receive("never")


@job
def never(ctx):
    raise AssertionError("this stage must not begin")


def test_results_flow_through_stages_and_none_passes_the_input_on(store):
    writer = LlmAgent("writer", ScriptedModel(lambda request: f"got {request.messages[-1].text}"))
    scan = ParallelAgent("scan", [increment, LoopAgent("thrice", [increment], max_iterations=3)])
    pipeline = SequentialAgent("pipeline", [increment, job(lambda ctx: None, name="check"), scan, writer])
    assert result(store, pipeline, 0) == "got [2,4]"


def test_stages_share_a_script_or_have_their_own_and_continue_the_key_s_conversation(store):
    shared = ScriptedModel(["one", "two"])
    counter = LlmAgent("c", ScriptedModel(lambda request: f"{request.messages[-1].text} {len(request.messages)}"))
    stages = [LlmAgent("a", shared), LlmAgent("own", ScriptedModel(["mine"])), LlmAgent("b", shared), counter]
    pipeline = SequentialAgent("pipeline", stages)
    assert [result(store, pipeline, "go", key="k") for _ in range(2)] == ["two 1", "two 3"]


def test_a_failed_branch_fails_the_whole_and_cancels_the_others(store):
    with pytest.raises(TypeError):
        result(store, ParallelAgent("both", [for_ever, increment]), "text")


def test_a_limit_on_a_composite_covers_its_agents(store):
    model = ScriptedModel(lambda _: "again")
    with pytest.raises(LlmCallsLimitExceeded):
        result(store, LoopAgent("loop", [LlmAgent("a", model)], max_llm_calls=7), "go")
    assert model.requests == 7


def test_an_inner_loop_s_escalation_leaves_the_outer_loop_going(store):
    @job
    def body(ctx, n):
        if n % 5 == 4:
            escalate()
        return n + 1

    outer = LoopAgent("outer", [LoopAgent("inner", [body], max_iterations=5)], max_iterations=5)
    assert (
        result(store, SequentialAgent("all", [outer, job(lambda ctx, n: f"{n} bodies", name="next")]), 0) == "25 bodies"
    )


def test_no_later_stage_begins_however_deep_the_escalation(store):
    stage = job(lambda ctx: escalate("found"), name="stop")
    for depth in range(3):
        stage = SequentialAgent(f"level{depth}", [stage, never])
    with Engine(store, [loop := LoopAgent("loop", [stage, never])]) as engine:
        assert engine.submit(loop).result() == "found"
        assert not engine.runs(agent="never")


@step(retry=Retry(3))
def accept():
    escalate()
    return "accepted"


async def accept_async():
    return accept()


@pytest.mark.parametrize("how", [accept, accept_async, job(lambda ctx: accept(), name="in_action")])
def test_a_tool_ends_the_loop_with_its_result_kept_and_no_further_model_call(store, how):
    writer = LlmAgent("writer", ScriptedModel(["draft 1", "draft 2"]))
    critic = LlmAgent("critic", ScriptedModel(["redo", ToolCall(getattr(how, "name", how.__name__))]), tools=[how])
    with Engine(store, [loop := LoopAgent("polish", [writer, critic])], num_async_threads=1) as engine:
        run = engine.submit(loop, "write", key="k")
        assert run.result() == "draft 2"
        assert usage(run).llm_calls == 4
        assert conversation(engine, critic, "k")[-1].content == "accepted"


def test_a_plain_job_s_call_can_escalate_and_the_job_is_cancelled_if_it_goes_on(store):
    @job
    def finder(ctx):
        ctx.call(escalate)
        ctx.receive("never")

    assert result(store, ParallelAgent("race", [for_ever, finder])) == [None, None]


@pytest.mark.parametrize("reply", ["good", ToolCall("never")])
def test_a_hook_can_escalate(store, reply):
    judge = LlmAgent("judge", ScriptedModel([reply]), tools=[never], after_model=lambda ctx, reply: escalate("enough"))
    with Engine(store, [loop := LoopAgent("loop", [judge, never])]) as engine:
        assert engine.submit(loop, "go").result() == "enough"
        assert not engine.runs(agent="never")


def test_an_escalation_cancels_the_agent_s_other_tools(store):
    began, stopped = asyncio.Event(), threading.Event()

    async def hang():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async def found():
        await began.wait()
        escalate(42)

    seeker = LlmAgent("seeker", ScriptedModel([[ToolCall("hang"), ToolCall("found")]]), tools=[hang, found])
    with Engine(store, [race := ParallelAgent("race", [seeker, for_ever])]) as engine:
        assert engine.submit(race, "go").result() == 42
        assert stopped.wait(20)


def test_an_escalation_reaches_a_loop_that_has_been_unloaded_and_restarted(store):
    @job
    def late(ctx, n):
        ctx.sleep(86_400)
        if n == 1:
            escalate()
        return n + 1

    with TestEngine([loop := LoopAgent("loop", [SequentialAgent("s", [late, increment])])], store=store) as engine:
        run = engine.submit(loop, -1)
        engine.advance(100_000)
        engine.crash()
        assert run.result() == 2


def test_escalate_says_where_it_works(store):
    with pytest.raises(WrongPlace, match="only in a tool"):
        escalate()
    with pytest.raises(WrongPlace, match="under neither"):
        result(store, SequentialAgent("s", [job(lambda ctx: escalate(), name="stop")]))


@pytest.mark.parametrize(
    ("agents", "complaint"), [([], "at least one"), (increment, "list of agents"), ([print], "not an agent")]
)
def test_bad_members_are_refused(agents, complaint):
    with pytest.raises(BideError, match=complaint):
        ParallelAgent("p", agents)


def test_a_failed_pipeline_goes_on_from_the_model_call_that_failed(store):
    writer_model = ScriptedModel(["draft"])
    writer = LlmAgent("writer", writer_model)
    critic = LlmAgent("critic", ScriptedModel([KeyError("once"), ToolCall("accept")]), tools=[accept])
    with Engine(store, [loop := LoopAgent("loop", [SequentialAgent("pass", [writer, critic])])]) as engine:
        run = engine.submit(loop, "go", key="k")
        with pytest.raises(KeyError):
            run.result()
        assert (run.retry().result(20), writer_model.requests, usage(run).llm_calls) == ("draft", 1, 2)


def test_an_escalation_from_a_hooks_call_cancels_the_tools_that_are_open():
    asks = tool(lambda: None, name="asks", approval=True)
    sub = LlmAgent("sub", ScriptedModel([ToolCall("asks")]), tools=[asks])
    agent = LlmAgent(
        "agent",
        ScriptedModel([[ToolCall("sub", {"prompt": "go"}), ToolCall("quick")]]),
        tools=[sub, tool(lambda: None, name="quick")],
        after_tool=lambda ctx, *_: ctx.call(escalate, "enough"),
    )
    with TestEngine([loop := LoopAgent("loop", [agent])]) as engine:
        run = engine.submit(loop, "go")
        assert (run.result(), approvals(run)) == ("enough", [])


def test_a_tool_that_escalates_keeps_its_result_though_a_sibling_ends_first():
    escalated, sibling_heard = threading.Event(), threading.Event()

    def stop():
        escalate()
        escalated.set()
        return sibling_heard.wait(30) and "stopped"

    def sibling():
        return escalated.wait(30)

    model = ScriptedModel([[ToolCall("stop"), ToolCall("sibling")]])
    agent = LlmAgent("agent", model, tools=[stop, sibling])
    with Engine(":memory:", [loop := LoopAgent("loop", [agent])]) as engine:
        run = engine.submit(loop, "go", key="k")
        [child] = until(run.children)
        until(lambda: any(record.name == "sibling" and record.finished for record in child.history()))
        sibling_heard.set()
        run.result()
        assert conversation(engine, agent, "k")[2].content == "stopped"


def test_an_escalation_before_the_model_spares_the_call():
    model = ScriptedModel(["never"])
    agent = LlmAgent("agent", model, before_model=lambda *_: escalate("enough"))
    assert (result(":memory:", LoopAgent("loop", [agent]), "go"), model.requests) == ("enough", 0)
