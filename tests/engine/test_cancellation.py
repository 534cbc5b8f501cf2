import asyncio
import gc
import threading
import weakref

import pytest

from bide.engine import (
    CallCancelled,
    Cancelled,
    Client,
    Engine,
    RunBlocked,
    current_call,
    job,
    worker,
)
from bide.engine.testing import TestEngine, crash_sweep

from support.processes import until, until_status
from support.timing import DAY, HOUR, Latch, assert_cancelled, disturbed, nap, unload


@job
def tree(ctx, depth):
    if depth:
        ctx.combine([ctx.submit(tree, depth - 1) for _ in range(2)]).results()
    else:
        ctx.receive("never")


def statuses(engine):
    return {str(run.status) for run in engine.runs()}


WAITS = {
    "sleep": lambda ctx: ctx.sleep(DAY),
    "receive": lambda ctx: ctx.receive("never"),
    "receive with a timeout": lambda ctx: ctx.receive("never", timeout=DAY),
    "result": lambda ctx: ctx.submit(nap, DAY).result(),
    "wait": lambda ctx: ctx.submit(nap, DAY).wait(),
    "results": lambda ctx: ctx.combine([ctx.submit(nap, DAY)]).results(),
    "await_all": lambda ctx: ctx.combine([ctx.submit(nap, DAY)]).await_all(timeout=HOUR),
    "first": lambda ctx: ctx.combine([ctx.submit(nap, DAY), ctx.signal("never")]).first(),
    "map": lambda ctx: list(ctx.map(nap, [DAY] * 3, limit=2)),
}


@disturbed
@pytest.mark.parametrize("wait", WAITS)
def test_cancelled_is_raised_at_every_kind_of_wait_and_again_at_the_next(store, disturb, wait):
    caught = []

    @job
    def waiter(ctx):
        for _ in range(2):
            try:
                WAITS[wait](ctx)
            except Exception:
                raise AssertionError("`except Exception` caught the cancel") from None
            except Cancelled:
                caught.append(1)
        return "unheard"

    with TestEngine([waiter, nap], store=store) as engine:
        run = engine.submit(waiter)
        disturb(engine)
        children = len(run.children())
        assert run.cancel()
        engine.settle()
        assert statuses(engine) == {"cancelled"}
        assert (caught, len(run.children())) == ([1, 1], children)
        assert_cancelled(run)
        assert not run.cancel()


@disturbed
def test_a_cancel_reaches_every_descendant_across_a_crash(store, disturb):
    with TestEngine([tree], store=store) as engine:
        run = engine.submit(tree, 3)
        disturb(engine)
        run.cancel()
        engine.crash()
        assert_cancelled(run)
        assert (len(engine.runs()), statuses(engine)) == (15, {"cancelled"})


def test_a_cancel_stored_while_no_engine_runs_starts_nothing(store):
    latch, calls = Latch(), []

    def work():
        calls.append(1)
        latch.hold()

    leaf = job(lambda ctx: ctx.call(work), name="leaf")
    middle = job(lambda ctx: ctx.submit(leaf).result(), name="middle")
    root = job(lambda ctx: ctx.submit(middle).result(), name="root")
    agents = [leaf, middle, root]
    engine = TestEngine(agents, store=store)
    run = engine.submit(root)
    latch.reached()
    engine.close(0)
    latch.open()
    with Client(store) as client:
        assert client.cancel(run.id)
    with TestEngine(agents, store=store) as engine:
        assert_cancelled(engine.get(run.id))
        assert (statuses(engine), calls) == ({"cancelled"}, [1])


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("position", range(4))
def test_no_call_starts_after_a_cancel_at_any_position_even_if_it_is_caught(store, position, crashes):
    latch, started = Latch(), []

    def work(number):
        started.append(number)
        if number == position:
            latch.hold()

    @job
    def stubborn(ctx):
        for number in range(5):
            try:
                ctx.call(work, number)
            except BaseException:
                continue

    with TestEngine([stubborn], store=store) as engine:
        run = engine.submit(stubborn)
        latch.reached()
        assert run.cancel()
        latch.open()
        if crashes:
            engine.crash()
        assert_cancelled(run)
    assert started == list(range(position + 1))


def test_a_root_cancelled_while_a_grandchild_is_starting_leaves_nothing_after_a_crash(store):
    latch = Latch()

    @job
    def middle(ctx):
        ctx.call(latch.hold)
        ctx.submit(tree, 2).result()

    root = job(lambda ctx: ctx.submit(middle).result(), name="root")
    with TestEngine([root, middle, tree], store=store) as engine:
        run = engine.submit(root)
        latch.reached()
        latch.open()
        run.cancel()
        engine.crash()
        assert_cancelled(run)
        assert statuses(engine) == {"cancelled"}


def test_a_cancel_that_races_completion_says_which_won(store):
    quick = job(lambda ctx, n: ctx.call(abs, n), name="quick")
    with Engine(store, [quick]) as engine:
        for number in range(100):
            run = engine.submit(quick, number)
            if number % 10 == 0:
                run.result()
            if run.cancel():
                assert_cancelled(run)
            else:
                assert (run.result(), run.status) == (number, "succeeded")


def test_one_worker_always_runs_the_next_call_when_a_cancel_lands_as_a_call_returns():
    about_to_return = threading.Semaphore(0)
    victim = job(lambda ctx: ctx.call(about_to_return.release), name="victim")
    bystander = job(lambda ctx, n: ctx.call(abs, n), name="bystander")
    with Engine(":memory:", [victim, bystander], num_async_threads=1) as engine:
        for number in range(1000):
            run = engine.submit(victim)
            about_to_return.acquire()
            run.cancel()
            assert engine.submit(bystander, number).result(timeout=30) == number


def test_a_cancel_does_not_wait_for_a_thread_whose_late_result_is_kept_for_no_one(store):
    latch, told, queued = Latch(), [], []

    def slow():
        latch.hold()
        told.append(current_call().cancelled)
        return "late"

    busy = job(lambda ctx: ctx.combine([ctx.start(slow), ctx.start(queued.append, 1)]).results(), name="busy")
    other = job(lambda ctx: ctx.call(abs, -1), name="other")
    with TestEngine([busy, other], store=store, num_async_threads=1) as engine:
        run = engine.submit(busy)
        latch.reached()
        assert run.cancel()
        assert_cancelled(run)
        assert engine.submit(other).result() == 1
        latch.open()
        until(lambda: any(record.late for record in run.history()))
        assert [record.value for record in run.history() if record.late] == ["late"]
        assert (told, queued, run.status) == ([True], [], "cancelled")


def test_a_cancel_does_not_wait_for_an_action_that_hogs_the_mailbox(store):
    latch = Latch()
    hog = job(lambda ctx: (ctx.receive("go"), latch.hold(), ctx.sleep(DAY)), name="hog")
    with TestEngine([hog], store=store) as engine:
        run = engine.submit(hog)
        run.send("go")
        latch.reached()
        assert run.cancel()
        latch.open()
        assert_cancelled(run)


def test_an_async_call_is_cancelled(store):
    ended = threading.Event()

    async def forever():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            ended.set()
            raise

    caller = job(lambda ctx: ctx.call(forever), name="caller")
    with TestEngine([caller], store=store) as engine:
        run = engine.submit(caller)
        engine.settle(patience=0)
        run.cancel()
        assert_cancelled(run)
        assert ended.wait(30)


@disturbed
def test_a_cancelled_child_is_an_ordinary_error_for_its_parent(store, disturb):
    @job
    def parent(ctx):
        mine, theirs = ctx.submit(nap, DAY), ctx.submit(nap, DAY)
        ctx.sleep(1)
        return mine.cancel(), [type(child.wait().error).__name__ for child in (mine, theirs)], mine.cancel()

    with TestEngine([parent, nap], store=store) as engine:
        run = engine.submit(parent)
        engine.advance(1)
        disturb(engine)
        assert run.children()[1].cancel()
        assert run.result() == (True, ["RunCancelled"] * 2, False)


def test_a_cancelled_future_raises_an_ordinary_error(store):
    @job
    def fickle(ctx):
        for future in (ctx.start(abs, 1), ctx.signal("never")):
            assert future.cancel()
            with pytest.raises(CallCancelled):
                future.result()
        return "went on"

    with TestEngine([fickle], store=store) as engine:
        assert engine.submit(fickle).result() == "went on"


def test_an_action_that_catches_cancels_for_ever_does_not_stop_other_runs(monkeypatch):
    monkeypatch.setattr("bide.engine.tasks.MOST_REFUSALS", 1000)

    @job
    def immortal(ctx):
        while True:
            try:
                ctx.sleep(DAY)
            except BaseException:
                continue

    with TestEngine([immortal, nap]) as engine:
        run = engine.submit(immortal)
        engine.settle()
        run.cancel()
        assert_cancelled(run)
        assert engine.submit(nap, 1).result() == 1


def test_a_blocked_run_and_its_children_are_cancelled_without_running_its_code(store):
    entered = []
    before = job(lambda ctx: ctx.submit(nap, DAY).result(), name="app")
    after = job(lambda ctx: (entered.append(1), ctx.receive("other")), name="app")
    with TestEngine([before, nap], store=store) as engine:
        run = engine.submit(before)
        engine.settle()
        engine.restart([after, nap])
        with pytest.raises(RunBlocked):
            run.result()
        entered.clear()
        assert run.cancel()
        engine.settle()
        assert (statuses(engine), entered) == ({"cancelled"}, [])


def test_a_cancelled_run_gives_up_its_key_and_its_place_and_leaves_memory_alone(store):
    @job(concurrency=1)
    def count(ctx, seconds):
        ctx.memory["n"] = ctx.memory.get("n", 0) + 1
        ctx.sleep(seconds)
        return ctx.memory["n"]

    with TestEngine([count], store=store) as engine:
        holder, queued, last = (engine.submit(count, seconds, key="k") for seconds in (DAY, DAY, 0))
        engine.settle()
        assert queued.cancel()
        assert_cancelled(queued)
        assert holder.cancel()
        assert last.result(timeout=HOUR) == 1


def test_runs_that_queue_for_one_key_and_are_cancelled_together_each_end_once(store):
    parent = job(lambda ctx: ctx.combine([ctx.submit(nap, DAY, key="k") for _ in range(4)]).results(), name="parent")
    with TestEngine([parent, nap], store=store) as engine:
        run = engine.submit(parent)
        engine.settle()
        run.cancel()
        engine.settle()
        endings = [event.run_id for event in run.events() if event.kind == "cancelled"]
        assert sorted(endings) == sorted(each.id for each in engine.runs())
        assert engine.submit(nap, 1, key="k").result() == 1


def test_a_cancel_passes_an_unloaded_chain_in_few_commits(store):
    @job
    def link(ctx, depth):
        return ctx.submit(link, depth - 1).result() if depth else ctx.sleep(DAY)

    with TestEngine([link], store=store) as engine:
        run = engine.submit(link, 300)
        unload(engine)
        before = engine.stats().commits
        run.cancel()
        assert_cancelled(run)
        assert engine.stats().runs["cancelled"] == 301 and engine.stats().commits - before < 30


def test_a_stream_of_cancels_in_one_tree_holds_up_no_call_in_another(store):
    quick = job(lambda ctx: None, name="quick")

    @job
    def racer(ctx):
        while True:
            ctx.combine([ctx.submit(nap, DAY, key=ctx.run_id), ctx.submit(quick)]).first()

    @job
    def bystander(ctx):
        ctx.submit(nap, DAY, key="own").cancel()
        return ctx.call(len, "four")

    with Engine(store, [racer, bystander, quick, nap]) as engine:
        for _ in range(3):
            engine.submit(racer)
        assert [engine.submit(bystander).result(timeout=20) for _ in range(3)] == [4, 4, 4]


def test_a_cancelled_actions_variables_are_freed_without_the_collector():
    held = []

    @job
    def holder(ctx):
        value = threading.Event()
        held.append(weakref.ref(value))
        ctx.receive("never")

    gc.disable()
    try:
        with Engine(":memory:", [holder]) as engine:
            run = until_status(engine.submit(holder), "waiting")
            run.cancel()
            until_status(run, "cancelled")
            assert held[0]() is None
    finally:
        gc.enable()


def test_a_run_that_is_cancelled_before_it_begins_is_never_blocked_by_a_crash(monkeypatch):
    # One step for each commit, so that the sweep crashes between every two.
    monkeypatch.setattr(worker, "RUN_BUDGET", 2)
    monkeypatch.setattr(worker, "TURN_BUDGET", 1)
    doomed = job(lambda ctx: 1 / 0, name="doomed")

    @job(uses=[doomed])
    def parent(ctx):
        child = ctx.submit(doomed)
        child.cancel()
        return child.wait().ok

    assert crash_sweep(parent, hash_seeds=0).findings == []
