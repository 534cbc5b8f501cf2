"""The wall clock jumps, and the monotonic one does not."""

import time

import pytest

from bide.engine import CallTimeout, Client, Engine, Retry, current_call, job, step

from support import workload
from support.processes import until, until_status

DAY = 86400
both_ways = pytest.mark.parametrize("seconds", [400 * DAY, -400 * DAY], ids=["forward", "back"])


@pytest.fixture
def jump(monkeypatch):
    offset = [0]
    monkeypatch.setattr(Client._clock, "now", lambda: time.time() + offset[0])

    def jump(seconds):
        offset[0] += seconds

    return jump


def test_runs_under_load_are_unharmed_by_a_clock_that_keeps_jumping(ledger, jump):
    for direction in (1, -1):
        with ledger.engine() as engine:
            for _ in range(10):
                jump(direction * DAY)
                workload.drive(engine, ledger, rounds=3)
        # What waits on disk goes by the wall clock, so that must have come round again.
        jump(30 * DAY)
    assert workload.audit(ledger)["submitted"] == 60


@both_ways
def test_a_sleep_in_memory_lasts_as_long_as_was_asked_and_time_never_runs_backwards(store, jump, seconds):
    @job
    def nap(ctx):
        before = ctx.now()
        ctx.combine([ctx.start(jump, seconds), ctx.signal("never")]).await_all(timeout=0.2)
        ctx.call(int)
        return (ctx.now() - before).total_seconds()

    with Engine(store, [nap]) as engine:
        began = time.monotonic()
        assert engine.submit(nap).result() > 0.19
        assert time.monotonic() - began >= 0.2


@both_ways
def test_a_jump_neither_fires_nor_delays_a_timeout_or_a_back_off(store, jump, seconds):
    @step(retry=Retry(attempts=2, backoff=0.01), timeout=600)
    def jumpy():
        jump(seconds)
        if current_call().attempt == 1:
            raise ConnectionError
        return "done"

    @step(timeout=0.05)
    def stuck():
        jump(seconds)
        call = current_call()
        until(lambda: call.cancelled)

    @job(timeout=600)
    def both(ctx):
        return ctx.call(jumpy), type(ctx.start(stuck).wait().error).__name__

    with Engine(store, [both]) as engine:
        assert engine.submit(both).result() == ("done", CallTimeout.__name__)


@job
def sleeper(ctx):
    ctx.sleep(DAY)


def test_what_waits_on_disk_goes_by_the_wall_clock(store, jump):
    with Engine(store, [sleeper]) as engine:
        asleep = until_status(engine.submit(sleeper), "waiting")
    jump(DAY)
    with Engine(store, [sleeper, workload.listener]) as engine:
        engine.get(asleep.id).result()
        delayed = engine.submit(workload.listener, delay=DAY)
        delayed.send("word", "end")
        jump(-DAY)
        assert delayed.status == "queued"
        jump(2 * DAY)
        assert delayed.result() == []


def test_a_schedule_fires_once_for_a_jump_forward_and_not_again_after_a_jump_back(store, jump):
    tick = job(lambda ctx: None, name="tick")
    with Engine(store, [tick]) as engine:
        engine.schedule(tick, "0 0 1 1 *")
        jump(4000 * DAY)
        [first] = until(engine.runs)
        first.result()
        jump(-4000 * DAY)
        other = engine.submit(tick, key="makes the engine look for work")
        other.result()
        assert engine.runs() == [other, first]


def test_signals_keep_their_order_when_the_clock_goes_back_between_them(store, jump):
    @job
    def relay(ctx, first=True):
        if first:
            ctx.receive("go")
            ctx.continue_as(False)
        return [ctx.receive("word") for _ in range(3)]

    with Client(store) as client:
        run = client.submit(relay)
        for word in range(3):
            run.send("word", word)
            jump(-DAY)
        run.send("go")
        with Engine(store, [relay]):
            assert run.result() == [0, 1, 2]
