"""A test engine that runs one call at a time, so that its commits repeat, and that dies at chosen ones."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from ...durable import codec
from ...durable.batch import EMPTY, Batch, Receipt
from ...durable.claims import Claims, Wants
from ...durable.keys import KeyState
from ...mailbox import Boundary, Lane, Pool, is_native
from ..attempts import Attempt
from ..client import Client
from ..commits import Commits
from ..errors import Failed, NotExecuted
from ..execution import Execution
from ..ids import Ids
from ..steps import Step
from ..worker import Worker
from . import impurity
from .engine import TestEngine
from .findings import Finding, place_from
from .observed import ObservedWorker

MOST_POINTS = 20_000


@dataclass
class Trial:
    """One execution of the agent, across its crashes."""

    crash_at: tuple[int, ...]
    """At which point each crash comes, counted from the one before."""
    name: str
    """What its ids begin with. All trials of a sweep have the same ids, and so the same `ctx.uuid()`."""
    order: dict[str, int]
    """The place of each idempotency key among the calls of the first trial, which the others keep to."""
    patience: float
    watched: Collection[str] | None = None
    """If set, actions are watched for impurity, and these packages count as the user's."""
    points: int = 0
    crashes: list[str] = field(default_factory=list[str])
    attempts: list[Attempt] = field(default_factory=list[Attempt])
    lines: dict[tuple[str, int], str] = field(default_factory=dict[tuple[str, int], str])
    keys: dict[str, tuple[str | None, KeyState]] = field(default_factory=dict[str, tuple[str | None, KeyState]])
    """Each keyed run's token, and its key, as they were when it started."""
    findings: list[Finding] = field(default_factory=list[Finding])
    ids: int = 0
    stored_ids: int = 0

    @property
    def endless(self) -> bool:
        return self.points > MOST_POINTS

    @property
    def when(self) -> str:
        return "with a crash " + ", and another ".join(self.crashes) if self.crashes else "without any crash"

    def line_of(self, attempt: Attempt) -> str | None:
        return self.lines.get((attempt.call.run.id, attempt.call.op))

    def truth_about(self, run: str, op: int, token: str) -> Any:
        """What a reconciler would answer for this call, if it knew all: its value, NotExecuted or Failed."""
        for attempt in reversed(self.attempts):
            call = attempt.call
            if (call.run.id, call.op, call.token) == (run, op, token) and not attempt.reconciling:
                if attempt.data and attempt.error is None:
                    return codec.decode(attempt.data)
                if isinstance(attempt.error, Exception) and not (call.step and call.step.retry):
                    return Failed(attempt.error)
        return NotExecuted()


def _answer(truth: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    if isinstance(truth, NotExecuted | Failed):
        raise truth
    return truth


class _Died(BaseException):
    pass


class _Ids(Ids):
    trial: Trial

    def new(self) -> str:
        self.trial.ids += 1
        return f"{self.trial.name}-{self.trial.ids}"

    def chance(self) -> float:
        return 0.0


class _Commits(Commits):
    _worker: "_Serial"
    _counts = False

    def commit(self, force: bool = False) -> None:
        self._counts = False
        super().commit(force)
        if self._counts:
            self._worker.committed()

    def _write(self, batch: Batch, wants: Wants | None, now: float) -> tuple[Receipt, Claims | None]:
        worker = self._worker
        # Commits that change nothing come when they please, and a crash at one is a crash at its neighbour.
        if batch != EMPTY:
            worker.committing()
        receipt, found = super()._write(batch, wants, now)
        for claimed in found.runs if found else ():
            if key := claimed.key:
                worker.trial.keys.setdefault(
                    claimed.row.id, (claimed.row.token, KeyState(key.gate, key.version, key.memory, key.transcript))
                )
        self._counts = batch != EMPTY or bool(found and found.runs)
        return receipt, found


class _Serial(Worker):
    trial: Trial
    dead = False
    """Whether it has stopped acting, as if the process were gone."""

    def join(self, trial: Trial, dead: bool) -> None:
        self.trial, self.dead = trial, dead
        self.commits = _Commits(self)
        self._line: list[Attempt] = []
        self._unrecorded: Attempt | None = None

    def has_work(self) -> bool:
        return not self.dead and (bool(self._line) or super().has_work())

    def turn(self, wait_seconds: float) -> None:
        if self.dead:
            self.timers.clear()
            self.loop.dispatch(self.loop.collect(wait_seconds))
            return
        profile = sys.getprofile()
        if self.trial.watched is not None:
            sys.setprofile(impurity.watcher(self.trial.watched, self._caught))
        try:
            super().turn(wait_seconds)
        except _Died:
            self.dead = True
            self.watchers.ring()
            return
        finally:
            sys.setprofile(profile)
        if self._line and not super().has_work():
            self._run_next()

    def release(self, attempts: list[Attempt]) -> None:
        self._line += [attempt for attempt in attempts if not is_native(attempt.fn)]
        super().release([attempt for attempt in attempts if is_native(attempt.fn)])

    def attempts(self) -> Iterator[Attempt]:
        return (attempt for attempt in super().attempts() if attempt.began or not self.dead)

    def _next(self) -> Attempt | None:
        order = self.trial.order
        self._line = [attempt for attempt in self._line if attempt.call.attempt is attempt]
        return min(self._line, key=lambda attempt: order.get(attempt.call.idempotency_key, len(order)), default=None)

    def _run_next(self) -> None:
        attempt, trial = self._next(), self.trial
        if attempt is None:
            return
        self._line.remove(attempt)
        if not trial.crash_at:
            trial.order.setdefault(attempt.call.idempotency_key, len(trial.order))
        call, step = attempt.call, attempt.call.step
        if step is not None and attempt.fn is step.reconciler and self.stand_in(step.fn, step) is not step.fn:
            # The real reconciler would ask a real service about a call that only a mock has made.
            attempt.fn = partial(_answer, trial.truth_about(call.run.id, call.op, call.token))
        trial.attempts.append(attempt)
        self._unrecorded = attempt
        super().release([attempt])
        # One that takes longer goes on beside the next, so that calls which wait for each other still end.
        until = time.monotonic() + trial.patience
        while not (attempt.data or attempt.error is not None or self.close_by) and time.monotonic() < until:
            time.sleep(0.0001)
        # Its thread tells the mailbox a moment later.
        posts = self.loop.collect(0)
        while attempt.data and (attempt.call.finished, (attempt,)) not in posts and time.monotonic() < until + 1:
            posts += self.loop.collect(0.01)
        for fn, args in posts:
            self.loop.post(fn, *args)

    def committing(self) -> None:
        attempt, self._unrecorded = self._unrecorded, None
        self._point(f"after {self._name(attempt)}, before its record" if attempt else "before a commit")

    def committed(self) -> None:
        self.trial.stored_ids = self.trial.ids
        attempt = self._next()
        self._point(f"just before {self._name(attempt)}" if attempt else "after a commit")

    def _name(self, attempt: Attempt) -> str:
        line = self.trial.line_of(attempt)
        return f"{'the reconciler of ' * attempt.reconciling}{attempt.call}{f' ({line})' if line else ''}"

    def _point(self, where: str) -> None:
        trial = self.trial
        if self.closing:
            return
        trial.points += 1
        if trial.endless or trial.points in trial.crash_at[len(trial.crashes) :][:1]:
            trial.crashes.append(where)
            raise _Died

    def _caught(self, frame: FrameType, offence: str) -> None:
        if isinstance(run := self.loop.activity, Execution):
            self.trial.findings.append(Finding("nondeterminism", offence, run.id, run.ops + 1, place_from(frame)))


class TrialWorker(ObservedWorker, _Serial):
    def stand_in(self, fn: Callable[..., Any], step: "Step[..., Any] | None") -> Callable[..., Any]:
        if isinstance(run := self.loop.activity, Execution):
            self.trial.lines[run.id, run.ops + 1] = place_from(sys._getframe())  # pyright: ignore[reportPrivateUsage]
        return super().stand_in(fn, step)


class TrialEngine(TestEngine):
    """It does nothing until `go`, so that the run and its signals are all stored first."""

    worker: TrialWorker
    _store = Client._store

    def __init__(self, trial: Trial, *args: Any, **options: Any) -> None:
        self._trial = trial
        super().__init__(*args, patience=trial.patience, **options)

    def go(self) -> None:
        self._trial.stored_ids = self._trial.ids
        self.worker.dead = False
        self.worker.nudge()

    def recover(self) -> None:
        # Ids that never reached the store are made again, so that children are named as in the other trials.
        self._trial.ids, self._trial.points = self._trial.stored_ids, 0
        self.crash()

    def token_of(self, run: str) -> str:
        """What the idempotency keys of the run's present life begin with."""
        return self._access.read(lambda db: db.all("SELECT coalesce(token, id) FROM runs WHERE id = ?", run))[0][0]

    def wait_for_news(self, run: str) -> None:
        """Skips time, or sits through calls, until the next point. Raises WaitTimeout if none can come."""
        points = self._trial.points
        self._wait(run, lambda _: self._trial.points != points or None, None)

    def _make_worker(self) -> Worker:
        access, trial = self._access, self._trial
        self._ids = ids = _Ids(self._clock)
        ids.trial = trial
        boundary = Boundary(Pool(self._threads), Lane())
        self.worker = TrialWorker(
            access.db.another(), self._agents, boundary, self._clock, ids, access.watchers, self._max_active
        )
        self.worker.observe(self.mocks, self._living)
        self.worker.join(trial, dead=not trial.crashes)
        return self.worker
