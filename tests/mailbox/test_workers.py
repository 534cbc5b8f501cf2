"""The pool and the lane, through the boundary."""

import asyncio
import contextvars
import threading
from concurrent.futures import Future

import pytest

from bide.mailbox import Boundary, Lane, Pool, Share, Work

from support.processes import until


class Piece(Work):
    def __init__(self, fn, args):
        super().__init__(fn, args, {}, contextvars.Context())
        self.ending = Future()

    def finish(self, value, error):
        self.ending.set_result(error or value)

    def outcome(self):
        return self.ending.result(30)


@pytest.fixture
def boundary():
    boundary = Boundary(Pool(1), Lane())
    yield boundary
    boundary.close(30)


def execute(boundary, fn, *args, priority=0, share=None):
    piece = Piece(fn, args)
    boundary.execute(piece, priority, share or Share())
    return piece


def occupy(boundary):
    """Holds the only thread. Returns the work that does, and the function that lets it go."""
    entered, leave = threading.Event(), threading.Event()

    def hold():
        entered.set()
        leave.wait(30)
        return threading.current_thread()

    piece = execute(boundary, hold)
    assert entered.wait(30)
    return piece, leave.set


def test_higher_priorities_go_first_and_equal_ones_take_turns(boundary):
    _, release = occupy(boundary)
    order, large, small = [], Share(), Share()
    pieces = [execute(boundary, order.append, "large", share=large) for _ in range(4)]
    pieces += [execute(boundary, order.append, "small", share=small) for _ in range(2)]
    pieces += [execute(boundary, order.append, "urgent", priority=1)]
    assert (boundary.pool.busy, boundary.pool.queued) == (1, 7)
    release()
    for piece in pieces:
        piece.outcome()
    assert order == ["urgent", "large", "small", "large", "small", "large", "large"]


def test_an_abandoned_thread_is_replaced_and_ends_with_its_work(boundary):
    stuck, release = occupy(boundary)
    waiting = execute(boundary, threading.current_thread)
    boundary.abandon(stuck)
    replacement = waiting.outcome()
    release()
    until(lambda: not stuck.outcome().is_alive())
    assert execute(boundary, threading.current_thread).outcome() is replacement


def test_work_either_runs_or_is_withdrawn(boundary):
    ran = []
    pieces = [execute(boundary, ran.append, number) for number in range(2_000)]
    withdrawn = [number for number in reversed(range(2_000)) if pieces[number].take()]
    execute(boundary, int, priority=-1).outcome()
    assert sorted(ran + withdrawn) == list(range(2_000))


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), KeyboardInterrupt(), MemoryError()], ids=repr)
def test_whatever_work_raises_is_handed_over_and_its_thread_goes_on(boundary, error):
    def blocking():
        raise error

    async def on_lane():
        raise error

    for fn in (blocking, on_lane) * 2:
        assert execute(boundary, fn).outcome() is error


def test_abandoning_async_work_cancels_it(boundary):
    entered = threading.Event()

    async def forever():
        entered.set()
        await asyncio.Event().wait()

    piece = execute(boundary, forever)
    assert entered.wait(30)
    boundary.abandon(piece)
    assert isinstance(piece.outcome(), asyncio.CancelledError)


def test_closing_lets_async_work_clean_up_and_ends_the_threads(boundary):
    threads = [execute(boundary, threading.current_thread).outcome()]
    cleaned = []

    async def forever():
        try:
            threads.append(threading.current_thread())
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    execute(boundary, forever)
    until(lambda: len(threads) == 2)
    boundary.close(30)
    assert cleaned
    until(lambda: not any(thread.is_alive() for thread in threads))


def test_work_that_comes_in_one_burst_all_runs_at_once():
    boundary = Boundary(Pool(16), Lane())
    for _ in range(50):
        meeting = threading.Barrier(16)
        pieces = [execute(boundary, meeting.wait, 30) for _ in range(16)]
        assert sorted(piece.outcome() for piece in pieces) == list(range(16))
    boundary.close(30)
