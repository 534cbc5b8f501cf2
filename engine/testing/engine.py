"""The real engine, on a clock that the test moves."""

import math
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Generic, TypeVar

from ...durable.database import Location
from ...mailbox import Boundary, Lane, Pool, current_role
from .. import checks
from ..access import Glance
from ..attempts import LIVING, Attempt, Living
from ..checks import Duration
from ..definitions import Definition, collect
from ..engine import CLOSE_SECONDS, Engine
from ..errors import EngineClosed, InvalidArgument, WaitTimeout, WrongPlace
from ..ids import Ids
from ..lifespan import Lifespan
from ..logs import logger
from ..worker import Worker
from .clock import VirtualClock
from .mocks import Mocks, check_mocks
from .observed import Lull, ObservedWorker

T = TypeVar("T")

GLANCE_SECONDS = 0.001
ROUNDING_SECONDS = 1e-4
"""A timer this close is due, so that ten steps of 0.1 s end a sleep of 1 s."""
MOST_SKIPS = 10_000


class TestEngine(Engine):
    """An engine, started at once, for which time stands still and calls take none.

    `mocks` maps a function, a step or a name to what runs in its place, under the step's options. Back-off has no
    jitter. A wait from outside, such as `run.result()`, skips ahead as far as it must, unless `skip_time` is False.
    `patience` is the real time that a call gets to end before the test goes on without it.
    """

    __test__ = False

    def __init__(
        self,
        agents: Iterable[Definition] = (),
        mocks: Mocks | None = None,
        *,
        store: Location = ":memory:",
        now: datetime | None = None,
        skip_time: bool = True,
        patience: Duration = 3.0,
        num_async_threads: int = 32,
        lifespan: Lifespan | None = None,
        max_active: int = 2000,
    ) -> None:
        self.mocks = dict(mocks or {})
        """May be changed, for the calls that follow."""
        check_mocks(self.mocks)
        if now is not None and now.tzinfo is None:
            raise InvalidArgument(f"now needs a time zone, as in datetime(2030, 1, 1, tzinfo=UTC), not {now!r}.")
        self._patience = checks.seconds(patience, "patience")
        self._clock = self._virtual = VirtualClock(float(int(time.time())) if now is None else now.timestamp())
        super().__init__(
            store, agents, num_async_threads=num_async_threads, lifespan=lifespan, max_active=max_active, grace=0
        )
        self._ids = _NoJitter(self._clock)
        self._living = LIVING
        self._wait_in_real_time = self._access.wait
        if skip_time:
            self._access.wait, self._access.await_ = self._wait, self._await
        self.start()

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now(), UTC)

    def settle(self, *, patience: Duration | None = None) -> None:
        """Returns once every run has ended or waits. With `patience=0`, calls need only have begun."""
        self._settle(self._patience_of(patience))

    def advance(self, duration: Duration, *, patience: Duration | None = None) -> None:
        """Moves the clock from each timer to the next, and settles at each, until `duration` has passed."""
        seconds, real_seconds = checks.seconds(duration, "advance's duration"), self._patience_of(patience)
        until = self._clock.now() + seconds
        while (next_time := self._settle(real_seconds).next_time) <= until + ROUNDING_SECONDS:
            self._virtual.move_to(next_time)
        self._virtual.move_to(until)
        self._settle(real_seconds)

    def crash(
        self, agents: Iterable[Definition] | None = None, *, down: Duration = 0, patience: Duration | None = None
    ) -> None:
        """Loses all that is not in the store, the outcomes of running calls included, and starts again.

        It is `down` for that long, and comes back with `agents` if they are given. Handles stay good.
        """
        self._start_again(agents, down, self._patience_of(patience), crashed=True)

    def restart(
        self, agents: Iterable[Definition] | None = None, *, down: Duration = 0, patience: Duration | None = None
    ) -> None:
        """Like `crash`, but closes in good order, as for a deployment."""
        self._start_again(agents, down, self._patience_of(patience), crashed=False)

    def _start_again(self, agents: Iterable[Definition] | None, down: Duration, patience: float, crashed: bool) -> None:
        seconds = checks.seconds(down, "down")
        known = self._agents if agents is None else collect(agents)
        with self._lock:
            worker = self._worker()
            assert self._thread is not None
            worker.crashed = crashed
            worker.close(time.monotonic() + patience)
            self._thread.join()
            worker.boundary.lane.await_cancelled(CLOSE_SECONDS)
            if self._leave_lifespan is not None:
                self._leave_lifespan(CLOSE_SECONDS)
            worker.boundary.close(CLOSE_SECONDS)
            if crashed:
                # The next worker is not to know of threads that a real crash would have ended.
                self._living = Living()
            self._virtual.move_to(self._clock.now() + seconds)
            self._agents, self._thread, self._access.worker = known, None, None
            self.start()
        self._lull()

    def _make_worker(self) -> Worker:
        access, boundary = self._access, Boundary(Pool(self._threads), Lane())
        worker = ObservedWorker(
            access.db.another(), self._agents, boundary, self._clock, self._ids, access.watchers, self._max_active
        )
        worker.observe(self.mocks, self._living)
        return worker

    def _worker(self) -> ObservedWorker:
        if current_role() is not None:
            raise WrongPlace("An action or a call cannot steer its TestEngine, which would wait for it. The test can.")
        with self._lock:
            if stopped := self._access.hopeless():
                raise stopped
            assert isinstance(self._access.worker, ObservedWorker)
            return self._access.worker

    def _patience_of(self, patience: Duration | None) -> float:
        return self._patience if patience is None else checks.seconds(patience, "patience")

    def _lull(self) -> Lull:
        while (lull := self._worker().lull()) is None:
            pass
        return lull

    def _settle(self, patience: float) -> Lull:
        waited = False
        while (lull := self._lull()).starting or min(lull.running.values(), default=math.inf) < patience:
            waited = True
            time.sleep(GLANCE_SECONDS)
        if waited and patience and lull.running:
            calls = sorted(str(each.call if isinstance(each, Attempt) else each) for each in lull.running)
            logger().warning("the test goes on while calls still run; set patience= to wait more or less", calls=calls)
        return lull

    def _wait(
        self, run: str, look: Callable[[bool], T | None], seconds: float | None, events: bool = False
    ) -> T | None:
        wait = _Wait(self, run, look, seconds, events)
        while wait.step():
            pass
        return wait.found

    async def _await(
        self,
        run: str,
        look: Callable[[bool], T | None],
        seconds: float | None,
        events: bool = False,
        glance: Glance[T] | None = None,
    ) -> T | None:
        import asyncio

        if current_role() is not None:
            return await type(self._access).await_(self._access, run, look, seconds, events, glance)
        wait = _Wait(self, run, look, seconds, events)
        while await asyncio.to_thread(wait.step):
            pass
        return wait.found


# pyright: reportPrivateUsage=false
class _Wait(Generic[T]):
    """A wait from outside. It skips the time in which nothing would happen, and sits through calls."""

    def __init__(
        self, engine: TestEngine, run: str, look: Callable[[bool], T | None], seconds: float | None, events: bool
    ) -> None:
        self.found: T | None = None
        self._engine = engine
        self._run = run
        # Never as the first look, which trusts a worker that may have crashed since.
        self._look = partial(engine._wait_in_real_time, run, lambda _: look(False), events=events)
        self._seconds = math.inf if seconds is None else seconds
        self._deadline = engine._clock.now() + self._seconds
        self._began = self._last_step = self._last_stir = time.monotonic()
        self._skips = 0

    def step(self) -> bool:
        """False once the wait is over."""
        engine = self._engine
        if self._finds(0):
            return False
        lull = engine._lull()
        if self._finds(0):
            return False
        real, now = time.monotonic(), engine._clock.now()
        passed, self._last_step = real - self._last_step, real
        if lull.starting or lull.running:
            self._last_stir = real
            if not lull.starting and min(lull.running.values()) >= engine._patience:
                # A call that hangs meets its timeout no later than it would on a real engine.
                engine._virtual.move_to(min(now + passed, lull.next_time))
            return real - self._began < self._seconds and not self._finds(GLANCE_SECONDS)
        if lull.next_time < math.inf:
            self._last_stir = real
            self._skips += 1
            if self._skips > MOST_SKIPS:
                raise self._endless(f"it has not ended after {MOST_SKIPS:,} timers")
            engine._virtual.move_to(min(lull.next_time, self._deadline))
            return lull.next_time <= self._deadline
        # Only another thread can help now.
        if real - self._last_stir < min(engine._patience, self._seconds):
            return not self._finds(10 * GLANCE_SECONDS)
        if self._seconds == math.inf:
            raise self._endless("no call is running and no timer is set")
        return False

    def _finds(self, seconds: float) -> bool:
        try:
            self.found = self._look(seconds)
        except EngineClosed:
            # Raises, unless that was a crash or restart on another thread.
            self._engine._worker()
        return self.found is not None

    def _endless(self, evidence: str) -> WaitTimeout:
        runs, waits = [self._engine.get(self._run)], list[str]()
        while runs and len(waits) < 5:
            run = runs.pop()
            waits += [f"{run.agent}: {record}" for record in run.history() if record.finished is None]
            runs += run.children()
        return WaitTimeout(
            f"The wait for the run {self._run} would never end: {evidence}. It waits for "
            f"{'; '.join(waits) or 'its turn'}. Send what it needs first, or cancel it."
        )


class _NoJitter(Ids):
    def chance(self) -> float:
        return 0.0
