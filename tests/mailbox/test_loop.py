"""Posts, timers and continuations."""

import contextvars
import math
import threading
from functools import partial

from bide.mailbox import Clock, Continuations, Loop, Timers, current_continuation, current_role


class StillClock(Clock):
    def __init__(self):
        self.time = 0.0
        super().__init__(monotonic=lambda: self.time)


def test_each_threads_posts_run_once_and_in_order_on_the_mailbox():
    loop, seen = Loop(Clock()), []

    def main():
        while len(seen) < 4_000:
            loop.dispatch(loop.collect(30))

    def post(sender):
        for number in range(1_000):
            loop.post(lambda *args: seen.append((*args, current_role())), sender, number)

    mailbox = loop.start(main, stalled=print)
    for sender in range(4):
        threading.Thread(target=post, args=(sender,)).start()
    mailbox.join()
    assert sorted(seen, key=lambda post: post[0]) == [(s, n, "mailbox") for s in range(4) for n in range(1_000)]
    assert current_role() is None


def test_a_post_made_during_a_turn_waits_for_the_next():
    loop, seen = Loop(Clock()), []
    loop.post(loop.post, seen.append, "later")
    loop.dispatch(loop.collect(0))
    assert seen == []
    loop.dispatch(loop.collect(0))
    assert seen == ["later"]


def test_an_idle_loop_wakes_for_its_next_timer():
    loop, seen = Loop(Clock()), []
    loop.timers.after(0.01, partial(seen.append, "due"))
    while not seen:
        loop.dispatch(loop.collect(3600))
    assert seen == ["due"]


def test_timers_fire_by_deadline_and_then_by_age():
    clock, fired = StillClock(), []
    timers = Timers(clock)
    for name, seconds in {"last": 3, "older": 2, "newer": 2, "first": 1}.items():
        timers.after(seconds, partial(fired.append, name))
    clock.time = 2
    timers.fire_due()
    assert fired == ["first", "older", "newer"]
    assert timers.seconds_to_next() == 1


def test_cancelled_timers_never_fire_and_do_not_pile_up():
    clock, fired = StillClock(), []
    timers = Timers(clock)
    kept = timers.after(1, partial(fired.append, "kept"))
    for _ in range(10_000):
        timers.cancel(timers.after(2, partial(fired.append, "cancelled")))
    assert len(timers._heap) < 200
    clock.time = 2
    timers.fire_due()
    timers.cancel(kept)
    assert fired == ["kept"]
    assert timers.seconds_to_next() == math.inf


def test_a_timer_can_cancel_another_that_is_due():
    timers, fired = Timers(StillClock()), []
    timers.after(0, lambda: timers.cancel(second))
    second = timers.after(0, partial(fired.append, "second"))
    timers.fire_due()
    assert fired == []


def test_a_continuation_goes_on_where_it_stopped():
    continuations, seen = Continuations(), []

    def body():
        seen.append(current_continuation() is continuation)
        continuation.suspend()
        seen.append("again")

    continuation = continuations.make(body, contextvars.Context())
    continuation.resume()
    assert seen == [True] and current_continuation() is not continuation
    continuation.resume()
    assert seen == [True, "again"]
    continuations.close()
    assert continuation.dead


def test_a_continuation_made_by_another_returns_to_the_loop_and_not_to_its_maker():
    continuations, made, seen = Continuations(), [], []

    def outer():
        made.append(continuations.make(partial(seen.append, "inner"), contextvars.Context()))
        maker.suspend()
        seen.append("outer")

    maker = continuations.make(outer, contextvars.Context())
    maker.resume()
    made[0].resume()
    assert seen == ["inner"]


def test_a_reused_continuation_keeps_nothing_of_its_last_body():
    continuations, variable, seen = Continuations(), contextvars.ContextVar("variable", default="unset"), []
    first = continuations.make(partial(variable.set, "set"), contextvars.Context())
    first.resume()
    second = continuations.make(lambda: seen.append(variable.get()), contextvars.Context())
    second.resume()
    assert second is first and seen == ["unset"]
