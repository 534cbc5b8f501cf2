"""`run.retry()`: a failed run goes on from what failed it."""

from unittest.mock import Mock

import pytest

from bide.engine import (
    InvalidArgument,
    KeyChanged,
    NotExecuted,
    Retry,
    RunTimeout,
    WaitTimeout,
    current_call,
    job,
    step,
)
from bide.engine.testing import TestEngine

from support.timing import DAY, HOUR, disturbed, seconds_since


class Service:
    """Logs what it is asked, and fails for what is `down`."""

    def __init__(self, *down):
        self.down, self.asked = set(down), []

    def ask(self, name):
        self.asked.append(name)
        if name in self.down:
            raise ConnectionError(name)
        return name


def fails(run, error=ConnectionError):
    with pytest.raises(error):
        run.result()
    assert run.status == "failed"
    return run


@disturbed
def test_a_retry_goes_on_from_the_failed_call_as_often_as_it_takes(store, disturb):
    service = Service("b", "c")
    steps = job(lambda ctx: [(ctx.call(service.ask, name), ctx.sleep(1))[0] for name in "abcd"], name="steps")
    with TestEngine([steps], store=store) as engine:
        run = fails(engine.submit(steps))
        fails(run.retry())
        service.down.remove("b")
        run.retry()
        disturb(engine)
        fails(run)
        service.down.clear()
        run.retry()
        disturb(engine)
        assert run.result() == list("abcd")
        assert "".join(service.asked) == "abbbccd"
        assert [record.kind for record in run.history()].count("retry") == 3
        assert [event.kind for event in run.events()][-1] == "succeeded"


@disturbed
def test_a_retried_call_gets_its_attempts_anew_under_the_same_key(store, disturb):
    seen = []

    @step(retry=Retry(2, backoff=10))
    def work():
        seen.append((current_call().attempt, current_call().idempotency_key))
        raise ConnectionError

    task = job(lambda ctx: ctx.call(work), name="task")
    with TestEngine([task], store=store) as engine:
        run = fails(engine.submit(task)).retry()
        disturb(engine)
        fails(run)
    assert [attempt for attempt, _ in seen] == [1, 2, 1, 2]
    assert len({key for _, key in seen}) == 1


def test_a_failure_that_the_action_dealt_with_stays_a_failure(store):
    service = Service("optional", "needed")

    @job
    def task(ctx):
        return ctx.start(service.ask, "optional").wait().ok, ctx.call(service.ask, "needed")

    with TestEngine([task], store=store) as engine:
        run = fails(engine.submit(task))
        service.down.clear()
        assert run.retry().result() == (False, "needed")


def test_a_retry_finds_the_failure_behind_a_wrapped_error(store):
    service = Service("a")

    @job
    def task(ctx):
        try:
            return ctx.call(service.ask, "a")
        except ConnectionError as error:
            ctx.call(service.ask, "alert")
            raise RuntimeError("wrapped") from error

    with TestEngine([task], store=store) as engine:
        run = fails(engine.submit(task), RuntimeError)
        service.down.clear()
        assert run.retry().result() == "a"
    assert service.asked == ["a", "alert", "a"]


def test_a_retry_repeats_a_failure_that_nobody_looked_at(store):
    service = Service("a")
    careless = job(lambda ctx: (ctx.start(service.ask, "a"), ctx.sleep(1))[1], name="careless")
    with TestEngine([careless], store=store) as engine:
        run = fails(engine.submit(careless))
        service.down.clear()
        run.retry().result()
    assert service.asked == ["a", "a"]


@disturbed
def test_a_retry_revives_failed_and_cancelled_children_and_leaves_finished_ones(store, disturb):
    service = Service("broken")

    @job
    def leaf(ctx, name, seconds):
        ctx.call(service.ask, f"{name} begins")
        ctx.sleep(seconds)
        return ctx.call(service.ask, name)

    @job
    def fan(ctx):
        plan = [("broken", 2), ("quick", 1), ("slow", HOUR)]
        return ctx.combine([ctx.submit(leaf, name, seconds) for name, seconds in plan]).results()

    root = job(lambda ctx: ctx.submit(fan).result(), name="root")
    with TestEngine([root, fan, leaf], store=store) as engine:
        start, run = engine.now(), fails(engine.submit(root))
        service.down.clear()
        service.asked.clear()
        run.retry()
        disturb(engine)
        assert run.result() == ["broken", "quick", "slow"]
        assert (service.asked, seconds_since(start, engine.now())) == (["broken", "slow"], HOUR)
        assert [each.status for each in engine.runs()] == ["succeeded"] * 5


def test_a_retry_with_fixed_code_goes_past_the_actions_own_error(store):
    service = Service()
    broken = job(lambda ctx: ctx.call(service.ask, "a") + 1, name="app")
    fixed = job(lambda ctx: ctx.call(service.ask, "a") + ctx.call(service.ask, "b"), name="app")
    with TestEngine([broken], store=store) as engine:
        run = fails(engine.submit(broken), TypeError)
        fails(run.retry(), TypeError)
        engine.restart([fixed])
        assert run.retry().result() == "ab"
    assert service.asked == ["a", "b"]


def test_a_retry_may_call_with_other_arguments_and_then_has_another_key(store):
    keys = []

    def fetch(url):
        keys.append(current_call().idempotency_key)
        assert url == "right"

    with TestEngine([job(lambda ctx: ctx.call(fetch, "wrong"), name="app")], store=store) as engine:
        run = fails(engine.submit("app"), AssertionError)
        engine.restart([job(lambda ctx: ctx.call(fetch, "right"), name="app")])
        run.retry().result()
    assert len(set(keys)) == 2


@disturbed
def test_a_retry_keeps_the_signals_that_the_run_had(store, disturb):
    service = Service("a")
    task = job(lambda ctx: [ctx.receive("s"), ctx.sleep(1), ctx.call(service.ask, "a"), ctx.receive("s")], name="task")
    with TestEngine([task], store=store) as engine:
        run = engine.submit(task)
        run.send("s", 1)
        run.send("s", 2)
        fails(run)
        service.down.clear()
        run.retry()
        disturb(engine)
        assert run.result() == [1, None, "a", 2]


@disturbed
def test_a_wait_that_failed_the_run_starts_over(store, disturb):
    task = job(lambda ctx: ctx.receive("answer", timeout=HOUR), name="task")
    with TestEngine([task], store=store) as engine:
        start, run = engine.now(), fails(engine.submit(task), WaitTimeout)
        run.retry()
        engine.advance(HOUR / 2)
        disturb(engine)
        fails(run, WaitTimeout)
        assert seconds_since(start, engine.now()) == 2 * HOUR
        run.retry().send("answer", "yes")
        assert run.result() == "yes"


@disturbed
def test_a_run_that_timed_out_gets_its_time_anew(store, disturb):
    @job(timeout=100)
    def slow(ctx, again):
        ctx.sleep(60)
        ctx.sleep(60 * again)
        if again:
            ctx.continue_as(False)
        return "done"

    with TestEngine([slow], store=store) as engine:
        run = fails(engine.submit(slow, True), RunTimeout)
        engine.advance(DAY)
        run.retry()
        engine.advance(10)
        disturb(engine)
        assert run.result() == "done"


@pytest.mark.parametrize("took_effect", [True, False])
def test_a_retry_of_a_failed_payment_never_charges_twice(store, took_effect):
    charges, down = [], [True]

    def find():
        if down or not charges:
            raise NotExecuted
        return "receipt"

    @step(reconciler=find)
    def charge():
        if took_effect or not down:
            charges.append(1)
        if down:
            raise ConnectionError
        return "receipt"

    task = job(lambda ctx: ctx.call(charge), name="task")
    with TestEngine([task], store=store) as engine:
        run = fails(engine.submit(task))
        down.clear()
        assert run.retry().result() == "receipt"
    assert charges == [1]


def test_outputs_from_before_the_failure_are_not_repeated(store):
    service = Service("b")
    task = job(lambda ctx: [ctx.output(ctx.call(service.ask, name)) for name in "ab"], name="task")
    with TestEngine([task], store=store) as engine:
        run = fails(engine.submit(task))
        service.down.clear()
        run.retry().result()
        assert [event.data for event in run.events() if event.kind == "output"] == ["a", "b"]


def test_what_is_sent_after_the_failure_is_sent_again_only_if_it_differs(store):
    service = Service("a")
    listener = job(lambda ctx: [ctx.receive("news") for _ in range(3)], name="listener")

    @job
    def task(ctx):
        outcome = ctx.start(service.ask, "a").wait()
        for news in ("asked", outcome.ok):
            ctx.publish(news)
            ctx.send("listener", "news", news)
            ctx.tally({str(news): 1})
        if outcome.error:
            raise outcome.error

    with TestEngine([task, listener], store=store) as engine:
        heard = engine.submit(listener, id="listener")
        run = fails(engine.submit(task))
        service.down.clear()
        run.retry().result()
        assert [event.data for event in run.events() if event.kind == "published"] == ["asked", False, True]
        assert heard.result() == ["asked", False, True]
        assert run.tallies() == {"asked": 1, "False": 1, "True": 1}


def test_a_keyed_run_is_retried_only_if_its_key_is_as_it_found_it(store):
    service = Service("a", "b")

    @job
    def note(ctx, name):
        ctx.memory[name] = len(ctx.memory)
        ctx.call(service.ask, name)

    with TestEngine([note], store=store) as engine:
        first, second = (fails(engine.submit(note, name, key="k")) for name in "ab")
        service.down.clear()
        first.retry().result()
        fails(second.retry(), KeyChanged)
        assert engine.memory(note, "k") == {"a": 0}


def test_only_a_failed_or_blocked_top_level_run_can_be_retried(store):
    child = job(lambda ctx: 1 / 0, name="child")
    parent = job(lambda ctx: (ctx.submit(child).wait(), ctx.receive("end"))[1], name="parent")
    with TestEngine([parent, child], store=store) as engine:
        run = engine.submit(parent)
        engine.settle()
        with pytest.raises(InvalidArgument, match="status waiting"):
            run.retry()
        with pytest.raises(InvalidArgument, match=f"top-level run, {run.id}"):
            run.children()[0].retry()
        run.cancel()
        engine.settle()
        with pytest.raises(InvalidArgument, match="status cancelled"):
            run.retry()


def test_a_retry_reaches_below_a_child_that_was_cancelled_while_blocked(store):
    fault = Mock(side_effect=[MemoryError(), None])
    below = job(lambda ctx: ctx.receive("go"), name="below")

    @job(uses=[below])
    def middle(ctx):
        child = ctx.submit(below)
        ctx.call(fault)
        return child.result()

    top = job(lambda ctx: ctx.submit(middle).result(timeout=60), name="top", uses=[middle])
    with TestEngine([top], store=store) as engine:
        run = engine.submit(top)
        engine.advance(61)
        [lowest] = engine.runs(agent=below)
        assert (run.status, lowest.status) == ("failed", "cancelled")
        run.retry()
        engine.settle()
        assert lowest.send("go", "done") and run.result() == "done"
