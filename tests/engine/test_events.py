import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest.mock import Mock

import pytest

from bide.engine import (
    Client,
    Engine,
    EngineClosed,
    InvalidArgument,
    Retry,
    RunBlocked,
    RunCancelled,
    Unstorable,
    WrongPlace,
    current_call,
    job,
    step,
)
from bide.engine.testing import TestEngine

from support.processes import running, script, until, until_status


@job
def talk(ctx, words):
    """Publishes its words. "wait" waits for a signal, "fail" raises, and a list is a sub-agent's words."""
    for word in words:
        if word == "wait":
            ctx.receive("go")
        elif word == "fail":
            raise ValueError("failed")
        elif isinstance(word, list):
            ctx.submit(talk, word).wait()
        else:
            ctx.publish(word)
    return "done"


def calling(fn):
    return job(lambda ctx: ctx.call(fn), name="calling")


def told(events):
    return [event.data if event.kind == "published" else event.kind for event in events]


def shown(events):
    """What a reader that honours resets ends up with."""
    kept = []
    for event in events:
        if event.kind == "reset":
            kept = [old for old in kept if (old.run_id, old.record) != (event.run_id, event.record)]
        elif event.kind == "published":
            kept.append(event)
    return [event.data for event in kept]


@pytest.fixture
def engine(store):
    with Engine(store, [talk]) as engine:
        yield engine


def test_a_trees_events_come_in_order_with_their_runs_and_values(store):
    @job
    def top(ctx):
        ctx.output((1, {2}))
        ctx.submit(talk, ["fail"]).wait()
        ctx.publish(None, kind="progress")
        return ctx.submit(talk, []).result()

    with Engine(store, [top, talk]) as engine:
        run = engine.submit(top)
        events = list(run.events())
        first, second = run.children()
    assert [(event.offset, event.run_id, event.agent, event.kind) for event in events] == [
        (1, run.id, "top", "started"),
        (2, run.id, "top", "output"),
        (3, first.id, "talk", "started"),
        (4, first.id, "talk", "failed"),
        (5, run.id, "top", "progress"),
        (6, second.id, "talk", "started"),
        (7, second.id, "talk", "succeeded"),
        (8, run.id, "top", "succeeded"),
    ]
    assert (events[1].data, repr(events[3].data), events[-1].data) == ((1, {2}), "ValueError('failed')", "done")


def test_a_reader_resumes_from_every_offset(engine):
    run = engine.submit(talk, ["a", ["b", "c"], "d"])
    events = list(run.events())
    for count, event in enumerate(events, 1):
        assert list(run.events(after=event.offset)) == events[count:]
    assert list(run.events(after=1000)) == []


def test_a_sub_agents_events_are_its_own_and_its_descendants(engine):
    run = engine.submit(talk, ["a", ["b", ["c"]], ["d"], "wait"])
    assert told(islice(run.events(), 11))[-2:] == ["d", "succeeded"]
    assert told(run.children()[0].events()) == ["started", "b", "started", "c", "succeeded", "succeeded"]


def test_a_detached_childs_events_are_in_a_log_of_its_own(store):
    parent = job(lambda ctx: ctx.submit(talk, ["a"], detach=True).id, name="parent")
    with Engine(store, [parent, talk]) as engine:
        run = engine.submit(parent)
        assert told(engine.get(run.result()).events()) == ["started", "a", "succeeded"]
        assert told(run.events()) == ["started", "succeeded"]


def test_a_reader_gets_events_as_they_happen_and_may_stop_at_the_present(engine):
    run = engine.submit(talk, ["a", "wait", "b"])
    events = run.events()
    assert told(islice(events, 2)) == told(run.events(follow=False)) == ["started", "a"]
    run.send("go")
    assert told(events) == ["b", "succeeded"]


def test_an_async_reader_may_stop_at_the_present_too(engine):
    async def read(run):
        async with asyncio.timeout(20):
            return [event async for event in run.events(follow=False)]

    assert told(asyncio.run(read(until_status(engine.submit(talk, ["a", "wait"]), "waiting")))) == ["started", "a"]


def test_a_reader_hears_that_a_queued_run_has_started(engine):
    holder, run = engine.submit_many(talk, [["wait"], ["wait"]], key="k")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(next, run.events())
        holder.send("go")
        try:
            assert first.result(20).kind == "started"
        finally:
            run.cancel()


def test_a_run_cancelled_before_its_start_has_one_event(engine):
    run = engine.submit(talk, ["a"], delay=3600)
    run.cancel()
    assert told(run.events())[-1:] == ["cancelled"]
    assert "a" not in told(run.events())


def test_replay_repeats_no_event_and_offsets_go_on(store):
    with TestEngine([talk], store=store) as engine:
        run = engine.submit(talk, ["a", ["b"], "wait", "c", "wait", "d"])
        engine.settle()
        engine.crash()
        run.send("go")
        engine.advance(3600)
        run.send("go")
        events = list(run.events())
    assert told(events) == ["started", "a", "started", "b", "succeeded", "c", "d", "succeeded"]
    assert [event.offset for event in events] == list(range(1, 9))


def test_a_retried_run_adds_to_its_log(store):
    answers = [1, 0]

    @job
    def flaky(ctx):
        ctx.publish("before")
        ctx.call(lambda: 1 / answers.pop())
        ctx.publish("after")

    with Engine(store, [flaky]) as engine:
        run = engine.submit(flaky)
        last = list(run.events())[-1]
        assert told(run.retry().events(after=last.offset)) == ["after", "succeeded"]
        assert told(run.events()) == ["started", "before", "failed", "after", "succeeded"]


def test_a_slow_reader_gets_everything_and_does_not_slow_the_run(store):
    def chatter():
        for number in range(3000):
            current_call().publish(number)
        raise OSError("hoarse")

    with Engine(store, [calling(chatter)]) as engine, engine.stream("calling") as events:
        until_status(events.run, "failed")
        assert told(islice(events, 3002)) == ["started", *range(3000), "failed"]
        with pytest.raises(OSError, match="hoarse"):
            next(events)


def test_a_stream_that_fails_and_is_retried_leaves_the_reader_one_copy(store):
    @step(retry=Retry(attempts=3, backoff=0))
    async def chunks():
        for chunk in "abc":
            if chunk == "c" and current_call().attempt < 3:
                raise ConnectionError
            current_call().publish(chunk)

    @job
    def both(ctx):
        ctx.publish("action")
        ctx.call(lambda: current_call().publish("other call"))
        ctx.call(chunks)

    with Engine(store, [both]) as engine:
        events = list(engine.submit(both).events())
    assert shown(events) == ["action", "other call", "a", "b", "c"]
    assert told(events).count("reset") == 2


def test_a_stream_cut_short_by_sigkill_leaves_a_reader_in_another_process_one_copy(tmp_path, store):
    source = """
        import sys
        from bide.engine import Engine, current_call, job

        def chunks():
            for chunk in sys.argv[2]:
                input() if chunk == "." else current_call().publish(chunk)

        Engine(sys.argv[1], [job(lambda ctx: ctx.call(chunks), name="speak")]).serve()
    """
    with Client(store) as client:
        events = client.submit("speak").events()
        with running(script(tmp_path, source), store, "ab."):
            before = list(islice(events, 3))
        with running(script(tmp_path, source), store, "abc"):
            assert (shown(before), shown([*before, *events])) == (["a", "b"], ["a", "b", "c"])


def test_a_stream_that_fails_its_run_leaves_one_copy_once_the_run_is_retried(store):
    answers = [1, 0]

    def chunks():
        current_call().publish("a")
        return 1 / answers.pop()

    with Engine(store, [calling(chunks)]) as engine:
        run = until_status(engine.submit("calling"), "failed")
        assert shown(run.retry().events()) == ["a"]


def test_an_attempt_that_timed_out_publishes_no_more(store):
    began, second, spoke = (threading.Event() for _ in range(3))

    @step(timeout=10, retry=Retry(attempts=2, backoff=0))
    def chunks():
        if current_call().attempt == 1:
            began.set()
            assert second.wait(30)
            current_call().publish("stale")
            spoke.set()
        else:
            second.set()
            assert spoke.wait(30)
            current_call().publish("fresh")

    with TestEngine([calling(chunks)], store=store) as engine:
        run = engine.submit("calling")
        assert began.wait(30)
        engine.advance(10, patience=0)
        assert shown(run.events()) == ["fresh"]


@pytest.mark.parametrize("leave", ["break", "raise"])
def test_leaving_a_stream_early_cancels_the_tree(engine, leave):
    with (
        pytest.raises(KeyError) if leave == "raise" else contextlib.nullcontext(),
        engine.stream(talk, [["a", "wait"]]) as events,
    ):
        assert told(islice(events, 3))[-1] == "a"
        if leave == "raise":
            raise KeyError
    with pytest.raises(RunCancelled):
        events.run.result()
    assert [child.status for child in events.run.children()] == ["cancelled"]


def test_a_stream_read_to_its_end_leaves_the_result(engine):
    with engine.stream(talk, ["a"], id="r", key="k") as events:
        assert told(events) == ["started", "a", "succeeded"]
    assert (events.run.id, events.run.key, events.run.result()) == ("r", "k", "done")


@pytest.mark.parametrize("turns", [0, 1, 5, None])
def test_cancelling_an_async_reader_at_any_point_leaves_no_run_going(engine, turns):
    async def read(heard):
        async with engine.stream(talk, ["a", "wait"], id="r") as events:
            async for _ in events:
                heard.set()

    async def main():
        task = asyncio.create_task(read(heard := asyncio.Event()))
        for _ in range(1 + (turns or 0)):
            await asyncio.sleep(0)
        if turns is None:
            await heard.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    until(lambda: engine.runs(status="cancelled"))


def test_an_async_wait_that_times_out_loses_no_event(engine):
    async def main():
        run = await engine.asubmit(talk, ["a", "wait", "b"])
        events = run.events()
        got = [await anext(events), await anext(events)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        await run.asend("go")
        return got + [event async for event in events]

    assert told(asyncio.run(main())) == ["started", "a", "b", "succeeded"]


def test_closing_the_engine_tells_a_reader_and_is_no_cancel(store, engine):
    with pytest.raises(EngineClosed), engine.stream(talk, ["a", "wait"], id="r") as events:
        for event in events:
            if event.data == "a":
                engine.close()
    with Engine(store, [talk]) as engine:
        engine.send("r", "go")
        assert engine.get("r").result() == "done"


def test_a_reader_is_told_of_a_blocked_run_after_its_events(store):
    with TestEngine([talk], store=store) as engine:
        run = engine.submit(talk, ["a", "wait"])
        engine.settle()
        engine.restart([job(lambda ctx, words: ctx.sleep(1), name="talk")])
        events = run.events()
        assert told(islice(events, 2)) == ["started", "a"]
        with pytest.raises(RunBlocked):
            next(events)


@pytest.mark.parametrize("inside", ["action", "call"])
@pytest.mark.parametrize(
    ("value", "kind", "error", "cause"),
    [
        (threading.Lock(), "text", Unstorable, "published value"),
        (1, "succeeded", InvalidArgument, "Only the engine"),
        (1, "two\nlines", InvalidArgument, "control characters"),
    ],
)
def test_a_bad_event_is_refused_where_it_is_published(inside, value, kind, error, cause):
    def publish(publisher=None):
        (publisher or current_call()).publish(value, kind=kind)

    bad = job(publish) if inside == "action" else calling(publish)
    with Engine(":memory:", [bad]) as engine, pytest.raises(error, match=cause):
        engine.submit(bad).result()


def test_bad_reading_is_refused(engine):
    with pytest.raises(InvalidArgument, match="after"):
        engine.submit(talk, []).events(after=-1)
    with pytest.raises(WrongPlace, match=r"with engine\.stream"):
        list(engine.stream(talk, []))


def test_events_do_not_make_a_wait_for_the_result_read_the_store(sqlite_store, monkeypatch):
    talker = job(lambda ctx: [ctx.publish(ctx.call(time.sleep, 0.001)) for _ in range(50)], name="talker")
    with Engine(sqlite_store, [talker]) as engine:
        monkeypatch.setattr(engine._access, "read", reads := Mock(wraps=engine._access.read))
        engine.submit(talker, key="k").result()
        assert reads.call_count <= 3
