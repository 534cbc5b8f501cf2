"""Waiting on many futures: combine and map."""

import itertools

import pytest

from bide.engine import CallCancelled, Engine, WaitTimeout, job

from support.effects import Effects, park, recorded, resume
from support.processes import until


def invert(number):
    return 1 / number


@job
def inverse(ctx, number):
    return ctx.call(invert, number)


def result_of(store, action):
    main = job(action)
    with Engine(store, [main, inverse]) as engine:
        return engine.submit(main).result(10)


def test_results_come_in_input_order_and_as_completed_in_finishing_order_on_replay_too(store):
    effects = Effects()

    @job
    def race(ctx):
        group = ctx.combine(ctx.start(effects.hang, name) for name in "abc")
        finished = [future.result() for future in group.as_completed()]
        ctx.receive("go")
        return group.results(), finished, [future.result() for future in group.as_completed()]

    with Engine(store, [race]) as engine:
        run = engine.submit(race, id="r")
        for count, name in enumerate("cab", 1):
            effects.release(name)
            until(lambda count=count: recorded(run) == count)
    assert resume(store, [race]) == (list("abc"), list("cab"), list("cab"))


def test_a_group_mixes_calls_children_and_signals_and_may_repeat_a_future(store):
    def mixed(ctx):
        ctx.send(ctx.run_id, "go", "signal")
        call = ctx.start(invert, 2)
        group = ctx.combine([call, ctx.submit(inverse, 4), ctx.signal("go"), call])
        return len(list(group.as_completed())), group.results()

    assert result_of(store, mixed) == (4, [0.5, 0.25, "signal", 0.5])


def test_an_empty_group_is_finished_and_has_no_first(store):
    def empty(ctx):
        group = ctx.combine([])
        with pytest.raises(ValueError, match="at least one"):
            group.first()
        return group.results(), group.await_all(1), list(group.as_completed()), list(ctx.map(invert, []))

    assert result_of(store, empty) == ([], [], [], [])


def test_results_raises_the_first_error_in_input_order_and_catching_it_covers_the_rest(store):
    def several(ctx):
        futures = [ctx.start(invert, 1), ctx.submit(inverse, 0), ctx.start(int, "x")]
        with pytest.raises(ZeroDivisionError):
            ctx.combine(futures).results()
        return "handled"

    assert result_of(store, several) == "handled"


def test_results_raises_a_failure_without_waiting_for_later_members(store):
    def main(ctx):
        never = ctx.signal("never")
        with pytest.raises(ZeroDivisionError):
            ctx.combine([ctx.submit(inverse, 1), ctx.submit(inverse, 0), never]).results()
        return never.done()

    assert result_of(store, main) is False


def test_await_all_gives_every_outcome_and_a_timeout_keeps_the_finished_ones(store):
    effects = Effects()

    def patient(ctx):
        futures = [ctx.start(effects.hang, "never"), ctx.start(invert, 2), ctx.submit(inverse, 0)]
        ctx.combine(futures[1:]).await_all()
        return [(outcome.value, type(outcome.error).__name__) for outcome in ctx.combine(futures).await_all(0.001)]

    assert result_of(store, patient) == [(None, "WaitTimeout"), (0.5, "NoneType"), (None, "ZeroDivisionError")]


@pytest.mark.parametrize("wait", ["results", "first", "as_completed"])
def test_a_group_that_times_out_raises_and_does_not_hold_the_run_open(store, wait):
    effects = Effects()

    def impatient(ctx):
        group = ctx.combine([ctx.start(effects.hang, "never"), ctx.signal("never")])
        with pytest.raises(WaitTimeout, match="2 of 2"):
            list(getattr(group, wait)(0.001))
        return "gave up"

    assert result_of(store, impatient) == "gave up"


def test_first_cancels_the_rest_and_a_failure_can_win(store):
    effects = Effects()

    @job
    def stuck(ctx):
        ctx.receive("never")

    @job
    def race(ctx):
        call, child, failing = ctx.start(effects.hang, "never"), ctx.submit(stuck), ctx.start(invert, 0)
        assert ctx.combine([call, child, failing]).first() is failing
        return [type(future.wait().error).__name__ for future in (call, child, failing)]

    with Engine(store, [race, stuck]) as engine:
        assert engine.submit(race).result(10) == ["CallCancelled", "RunCancelled", "ZeroDivisionError"]


def test_cancelling_a_group_keeps_what_has_finished(store):
    effects = Effects()

    def half(ctx):
        quick, slow = ctx.start(invert, 2), ctx.start(effects.hang, "never")
        quick.wait()
        ctx.combine([quick, slow]).cancel()
        with pytest.raises(CallCancelled):
            slow.result()
        return quick.result(), quick.cancel(), slow.done()

    assert result_of(store, half) == (0.5, False, True)


@pytest.mark.parametrize("target", [invert, inverse, "inverse"], ids=["callable", "agent", "name"])
def test_map_pairs_each_item_with_its_outcome_in_input_order(store, target):
    def each(ctx):
        return [(item, outcome.ok, outcome.value) for item, outcome in ctx.map(target, [4, 0, 2, 1], limit=2)]

    assert result_of(store, each) == [(4, True, 0.25), (0, False, None), (2, True, 0.5), (1, True, 1.0)]


def test_a_map_that_is_never_read_is_logged(store, caplog):
    def unread(ctx):
        ctx.map(invert, [1])

    def read(ctx):
        next(ctx.map(invert, [1, 2]))

    result_of(store, read)
    assert caplog.messages == []
    result_of(store, unread)
    assert ["never looped over it" in message for message in caplog.messages] == [True]


def test_map_draws_from_an_endless_input_no_further_than_its_limit(store):
    effects = Effects()

    def some(ctx):
        numbers = itertools.count()
        pairs = ctx.map(effects.fail, numbers, limit=3)
        assert effects.log == []
        return [item for item, _ in itertools.islice(pairs, 5)], next(numbers)

    assert result_of(store, some) == ([0, 1, 2, 3, 4], 7)
    assert sorted(effects.log) == list(range(7))


def test_a_map_goes_on_from_the_middle_after_a_restart(store):
    effects = Effects()

    @job
    def each(ctx):
        values = []
        for item, outcome in ctx.map(effects.do, range(10), limit=3):
            values.append(outcome.value)
            if item == 4:
                ctx.receive("go")
        return values

    park(store, [each])
    assert resume(store, [each]) == list(range(10))
    assert sorted(effects.log) == list(range(10))
