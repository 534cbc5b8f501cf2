from unittest.mock import Mock

import pytest

from bide.agents import LlmAgent, ToolCall, ToolResult, approvals, tool, tool_requests
from bide.agents.testing import ScriptedModel
from bide.engine import Client, RunCancelled, step
from bide.engine.requests import Questions
from bide.engine.testing import TestEngine


def reporter(name, calls, tools, **options):
    """Makes the calls, and answers with their results."""

    def reply(request):
        results = [each.content for each in request.messages if isinstance(each, ToolResult)]
        return " | ".join(results) or calls

    return LlmAgent(name, ScriptedModel(reply), tools=tools, **options)


def refunds(*amounts):
    return [ToolCall("refund", {"amount": amount}, "one-id") for amount in amounts]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(amount: int):
        paid.append(amount)
        return f"paid {amount}"

    return refund


def started(engine, agent):
    run = engine.submit(agent, "go", key="k")
    engine.settle()
    return run


def test_three_approvals_in_a_grandchild_are_answered_in_reverse_across_crashes(store, refund, paid):
    agent = reporter("clerk", refunds(1, 2, 3), [tool(refund, approval=True)])
    for name in ("manager", "director"):
        agent = reporter(name, ToolCall(agent.name, {"prompt": "go"}), [agent])
    with TestEngine([agent], store=store, num_async_threads=1) as engine, Client(store) as client:
        run = started(engine, agent)
        for amount in (3, 2, 1):
            waiting = approvals(client.get(run.id))
            assert [each.arguments["amount"] for each in waiting] == list(range(1, amount + 1))
            assert waiting[-1].deny("too small") if amount == 2 else waiting[-1].approve()
            assert not waiting[-1].approve()
            engine.settle()
            engine.crash()
        assert run.result() == "paid 1 | The call was denied, and did not run. Reason: too small | paid 3"
        assert (paid, approvals(run)) == ([3, 1], [])


def test_a_success_a_failure_and_an_approval_are_all_kept_in_call_order(store, refund, paid):
    calls = [*refunds(500, 5), ToolCall("broken")]
    tools = [tool(refund, approval=lambda arguments: arguments["amount"] > 100), tool(lambda: 1 / 0, name="broken")]
    agent = reporter("a", calls, tools)
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        assert (run.status, paid) == ("waiting", [5])
        engine.crash()
        [approval] = approvals(run)
        assert (approval.tool, approval.arguments, approval.run_id) == ("refund", {"amount": 500}, run.id)
        approval.approve()
        assert run.result() == "paid 500 | paid 5 | ZeroDivisionError: division by zero"


def test_each_approval_times_out_at_its_own_deadline(store, refund, paid):
    tools = [
        tool(refund, approval=True, approval_timeout=60),
        tool(refund, name="slow", approval=True, approval_timeout=90),
    ]
    agent = reporter("a", [*refunds(1, 2), ToolCall("slow", {"amount": 3})], tools)
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        first, second, _ = approvals(run)
        engine.advance(40)
        first.approve()
        engine.crash(down=19)
        engine.settle()
        assert len(approvals(run)) == 2
        engine.advance(1)
        assert [each.tool for each in approvals(run)] == ["slow"]
        assert not second.approve()
        engine.advance(30)
        assert run.status == "succeeded"
        assert run.result().count("approval timed out") == 2 and paid == [1]


@pytest.mark.parametrize("answer", [None, "no", {"approved": "false"}, {"result": 1}])
def test_only_a_plain_yes_approves(refund, paid, answer):
    agent = reporter("a", refunds(1), [tool(refund, approval=True)])
    with TestEngine([agent]) as engine:
        run = started(engine, agent)
        asked = next(event.data for event in run.events() if event.kind == "approval")
        run.send(asked["signal"], answer, id=asked["id"])
        assert "denied" in run.result() and not paid


def test_what_is_approved_is_the_call_as_the_hook_left_it(refund, paid):
    agent = reporter("a", refunds(1), [tool(refund, approval=True)], before_tool=lambda ctx, call: refunds(7)[0])
    with TestEngine([agent]) as engine:
        run = started(engine, agent)
        [approval] = approvals(run)
        assert approval.arguments == {"amount": 7} and approval.approve()
        assert run.result() == "paid 7"


def test_a_cancel_withdraws_an_approval(store, refund, paid):
    agent = reporter("a", refunds(1), [tool(refund, approval=True)])
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        [approval] = approvals(run)
        run.cancel()
        with pytest.raises(RunCancelled):
            run.result()
        assert not approval.approve() and not approvals(run) and not paid


def test_results_come_from_outside_or_time_out(store, refund, paid):
    agent = reporter("a", refunds(1, 2, 3), [tool(refund, external=True, result_timeout=3600)])
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        engine.crash()
        first, second, _ = tool_requests(run)
        assert not approvals(run)
        assert second.fail("no such order") and first.resolve({"ok": True}) and not first.resolve("again")
        assert (
            run.result() == '{"ok":true} | no such order | The wait for the tool\'s result timed out: outcome unknown.'
        )
        assert not paid


def test_an_external_tool_can_need_approval_first(store, refund):
    agent = reporter("a", refunds(1), [tool(refund, approval=True, external=True)])
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        assert not tool_requests(run) and approvals(run)[0].approve()
        engine.settle()
        assert tool_requests(run)[0].resolve("sent")
        assert run.result() == "sent"


@pytest.mark.parametrize("delegated", [False, True])
def test_an_approval_that_a_runs_timeout_closed_is_open_again_after_each_retry(store, refund, paid, delegated):
    agent = reporter("clerk", refunds(5), [tool(refund, approval=True)])
    if delegated:
        agent = reporter("manager", ToolCall("clerk", {"prompt": "go"}), [agent])
    with TestEngine([agent], store=store) as engine:
        run = engine.submit(agent, "go", key="k", timeout=60)
        engine.settle()
        [approval] = approvals(run)
        for _ in range(2):
            engine.advance(60)
            assert (run.status, approvals(run), approval.approve()) == ("failed", [], False)
            run.retry()
            engine.settle()
            assert [each.id for each in approvals(run)] == [approval.id]
        assert approval.approve()
        assert (run.result(), paid) == ("paid 5", [5])


def test_an_approval_gets_its_time_anew_from_a_retry_and_is_then_closed(store, refund, paid):
    tools = [tool(refund, approval=True, approval_timeout=40), tool(lambda: None, name="hold", external=True)]
    calls = [*refunds(5), ToolCall("hold")]
    with TestEngine([reporter("clerk", calls, tools, timeout=30)], store=store) as engine:
        run = engine.submit("clerk", "go")
        engine.advance(30)
        engine.restart([reporter("clerk", calls, tools)], down=3600)
        run.retry()
        engine.advance(39)
        [approval] = approvals(run)
        engine.advance(1)
        assert (approvals(run), approval.approve(), paid) == ([], False, [])
        assert len(tool_requests(run)) == 1


def test_an_approval_does_not_cover_another_call_that_a_retry_puts_in_its_place(store, refund, paid):
    rate = Mock(side_effect=[ConnectionError(), 1000])

    def scaled(ctx, call):
        outcome = ctx.state["rate"] = ctx.start(step(rate, name="rate")).wait()
        return ToolCall(call.name, {"amount": outcome.value or 1})

    def insist(ctx, call, result):
        if error := ctx.state["rate"].error:
            raise error

    agent = reporter("clerk", refunds(1), [tool(refund, approval=True)], before_tool=scaled, after_tool=insist)
    with TestEngine([agent], store=store) as engine:
        run = started(engine, agent)
        approvals(run)[0].approve()
        engine.settle()
        run.retry()
        engine.settle()
        assert ([each.arguments for each in approvals(run)], paid) == ([{"amount": 1000}], [1])


def test_answering_many_approvals_reads_each_question_once(refund, monkeypatch):
    agent = reporter("clerk", refunds(*range(50)), [tool(refund, approval=True)])
    with TestEngine([agent]) as engine:
        waiting = approvals(started(engine, agent))
        heard, hear = [], Questions._hear
        monkeypatch.setattr(Questions, "_hear", lambda self, event: (heard.append(event.kind), hear(self, event)))
        assert all(each.approve() for each in waiting)
        assert "approval" not in heard
        assert heard.count("answered") < 50
