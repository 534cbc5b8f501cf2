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
    current_context,
    job,
    step,
)
from bide.engine.testing import TestEngine
from bide.mailbox import ContinuationNative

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


@disturbed
@pytest.mark.parametrize("through", ["call", "child"])
def test_work_for_the_items_that_succeeded_is_not_repeated_when_the_others_come_between(store, disturb, through):
    service, paid = Service("b", "d"), []

    @step(at_most_once=True)
    def pay(item):
        paid.append((item, current_call().idempotency_key))

    payer = job(lambda ctx, item: ctx.call(pay, item), name="payer")

    @job
    def batch(ctx):
        outcomes = ctx.combine([ctx.start(service.ask, name) for name in "abcdea"]).await_all()
        for outcome in outcomes:
            if outcome.ok:
                ctx.call(pay, outcome.value) if through == "call" else ctx.submit(payer, outcome.value).result()
                ctx.publish(outcome.value)
        if errors := [outcome.error for outcome in outcomes if not outcome.ok]:
            raise ExceptionGroup("Some failed.", errors)

    with TestEngine([batch, payer], store=store) as engine:
        run = fails(engine.submit(batch), ExceptionGroup)
        for name in "db":
            service.down.remove(name)
            run.retry()
            disturb(engine)
            engine.settle()
        assert run.result() is None
        assert "".join(event.data for event in run.events() if event.kind == "published") == "aceadb"
    assert "".join(item for item, _ in paid) == "aceadb"
    assert len({key for _, key in paid}) == 6


@disturbed
@pytest.mark.parametrize("through", ["call", "child"])
def test_a_failure_that_comes_later_in_the_order_after_a_retry_keeps_its_key(store, disturb, through):
    service, keys = Service("first", "last"), []

    def last():
        keys.append(current_call().idempotency_key)
        return service.ask("last")

    child = job(lambda ctx: ctx.call(last), name="child")

    @job
    def task(ctx):
        first = ctx.start(service.ask, "first").wait()
        if first.ok:
            ctx.call(service.ask, "between")
        try:
            return ctx.call(last) if through == "call" else ctx.submit(child).result()
        except ConnectionError as error:
            raise error from first.error

    with TestEngine([task, child], store=store) as engine:
        run = fails(engine.submit(task))
        service.down.clear()
        run.retry()
        disturb(engine)
        assert (run.result(), len(run.children())) == ("last", through == "child")
    assert keys == [keys[0]] * 2


@disturbed
@pytest.mark.parametrize("looks", [False, True])
def test_what_was_decided_before_a_failure_was_noticed_stands(store, disturb, looks):
    service = Service("audit")

    @job
    def task(ctx):
        audit = ctx.start(service.ask, "audit")
        answered = ctx.signal("answer").wait(timeout=HOUR).ok
        ctx.call(service.ask, f"answered: {answered} at {ctx.now()}")
        ctx.receive("end")
        return looks and audit.result(), answered

    with TestEngine([task], store=store) as engine:
        run = engine.submit(task)
        engine.advance(2 * HOUR)
        run.send("answer")
        run.send("end")
        fails(run)
        service.down.clear()
        start = engine.now()
        run.retry()
        disturb(engine)
        assert (run.result(), engine.now()) == ((looks and "audit", False), start)
    assert [name[:15] for name in service.asked] == ["audit", "answered: False", "audit"]


def test_a_retry_counts_no_tally_twice_and_minds_no_refusal_that_was_dealt_with(store):
    service = Service("optional", "needed")

    def app(limit):
        def task(ctx):
            optional = ctx.start(service.ask, "optional")
            assert ctx.tally({"extra": 1}, {"extra": 0}) is None
            assert not optional.wait().ok
            outcome = ctx.start(service.ask, "needed").wait()
            assert ctx.tally({"spent": 10}, {"spent": limit})
            if outcome.error:
                raise outcome.error

        return [job(task)]

    with TestEngine(app(50), store=store) as engine:
        run = fails(engine.submit("task"))
        service.down.clear()
        engine.restart(app(60))
        run.retry().result()
        assert (run.tallies(), service.asked) == ({"spent": 10}, ["optional", "needed", "needed"])


def retried(store, service, task, *others, wait=0):
    """The result of a run that fails, and is retried once the service is back."""
    with TestEngine([main := job(task), *others], store=store) as engine:
        run = fails(engine.submit(main, id="run"))
        engine.advance(wait)
        service.down.clear()
        return run.retry().result()


def test_a_loop_that_tried_twice_does_not_repeat_its_success(store):
    service, pay = Service("a"), Mock(side_effect=[TimeoutError(), "paid"])

    def task(ctx):
        outcome = ctx.start(service.ask, "a").wait()
        while not ctx.start(step(pay, name="pay", at_most_once=True)).wait().ok:
            pass
        if outcome.error:
            raise outcome.error

    retried(store, service, task)
    assert pay.call_count == 2


@pytest.mark.parametrize("dismiss", ["cancel", "first"])
def test_a_failure_that_was_dismissed_takes_a_retry_back_no_further(store, dismiss):
    service = Service("loser", "last")

    def task(ctx):
        winner = ctx.start(int)
        winner.wait()
        loser = ctx.start(service.ask, "loser")
        ctx.sleep(1)
        loser.cancel() if dismiss == "cancel" else ctx.combine([winner, loser]).first()
        early = ctx.signal("news").wait(60).ok
        ctx.send("run", "news")
        ctx.call(service.ask, "last")
        return early

    assert retried(store, service, task) is False
    assert service.asked == ["loser", "last", "last"]


@pytest.mark.parametrize("group", [False, True])
def test_the_timeout_of_the_failed_wait_counts_from_the_retry(store, group):
    service = Service("a")

    def task(ctx):
        future = ctx.start(service.ask, "a")
        return ctx.combine([future]).results(timeout=60)[0] if group else future.result(timeout=60)

    assert retried(store, service, task, wait=HOUR) == "a"


def test_a_child_that_had_failed_gets_the_signal_that_it_was_sent_meanwhile(store):
    service = Service("a")
    child = job(lambda ctx: (ctx.call(service.ask, "a"), ctx.receive("go")), name="child")

    def task(ctx):
        started = ctx.submit(child)
        ctx.sleep(5)
        ctx.send(started.id, "go", "now")
        return started.result()

    assert retried(store, service, task, child) == ("a", "now")


def test_one_retry_does_again_what_had_failed_unnoticed_in_a_cancelled_child(store):
    service = Service("a", "b")

    @job
    def child(ctx):
        future = ctx.start(service.ask, "b")
        ctx.sleep(100)
        return future.result()

    def task(ctx):
        started = ctx.submit(child)
        ctx.sleep(1)
        return ctx.call(service.ask, "a"), started.result()

    assert retried(store, service, task, child) == ("a", "b")


def test_the_calls_inside_a_marked_callable_move_with_it_and_a_failed_one_is_made_again(store):
    service = Service("a", "inner")

    class Both(ContinuationNative):
        def __call__(self, name):
            ctx = current_context()
            return ctx.call(service.ask, "paid"), ctx.call(service.ask, name)

    def task(ctx):
        outcome = ctx.start(service.ask, "a").wait()
        if outcome.ok:
            ctx.call(Both(), "between")
        try:
            return ctx.call(Both(), "inner")
        except ConnectionError as error:
            raise error from outcome.error

    assert retried(store, service, task) == ("paid", "inner")
    assert service.asked == ["a", "paid", "inner", "a", "paid", "between", "inner"]


def test_a_spread_child_counts_nothing_twice_across_a_retry(store):
    service = Service("a")

    @job(spread=True)
    def child(ctx):
        outcome = ctx.start(service.ask, "a").wait()
        totals = ctx.tally({"spent": 10})
        if outcome.error:
            raise outcome.error
        return totals, ctx.tally({"spent": 0})

    def task(ctx):
        return ctx.submit(child).result()

    assert retried(store, service, task, child) == ({"spent": 10},) * 2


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
