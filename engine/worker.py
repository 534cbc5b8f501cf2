"""The mailbox thread's side of an engine: one turn after another, until it closes."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from ..durable import claims, codec
from ..durable.batch import Batch
from ..durable.database import Database
from ..durable.errors import LeaseLost, StoreError
from ..durable.queues import gate_of
from ..durable.records import CANCEL, CLEAR, DETACHED, ERROR, EVENTS, OK, TALLY, WAKE, WRITTEN, Entry, unpack_events
from ..mailbox import Boundary, Clock, Continuations, Easing, Loop, Timer, is_native
from . import telemetry
from .admission import Admission
from .attempts import LIVING, Attempt
from .calls import Call
from .commits import Commits
from .definitions import Definition, unknown_agent
from .errors import EngineClosed, EngineFault
from .execution import Execution
from .gates import Gate
from .ids import Ids
from .logs import logger
from .steps import Step
from .tree import Tree
from .watchers import Ticket, Watchers

LEAST_POLL_SECONDS = 0.0005
POLL_SECONDS = 0.025
"""How often an idle worker looks for what other processes have stored: the more often, the more lately they did."""
RUN_BUDGET = 192
TURN_BUDGET = 1536
"""Steps of work that one run gets at a time, and that all get between commits. Counted rather than timed, so
that a simulation repeats."""
SHORT_TURNS = 4
"""How many turns a fan-out keeps short once a small tree has had something to do, which is likely to have more."""
CROWD = 100
"""How many runs it takes for the garbage collector and the order of runs to matter."""
SLOW_SECONDS = 1.0
LEASE_SECONDS = 8.0
GRACE_SECONDS = 5.0


class Worker:
    observed = True
    """Whether it reports to the application's telemetry."""

    def __init__(
        self,
        db: Database,
        agents: dict[str, Definition],
        boundary: Boundary,
        clock: Clock,
        ids: Ids,
        watchers: Watchers,
        max_active: int,
    ) -> None:
        self.db = db
        self.shared = db.shared
        self.agents = agents
        self.boundary = boundary
        self.clock = clock
        self.ids = ids
        self.watchers = watchers
        self.id = ids.worker()
        self.loop = Loop(clock)
        self.timers = self.loop.timers
        self.continuations = Continuations()
        self.easing = Easing()
        self.living = LIVING
        self.deps: Any = None
        self.spans = telemetry.find_spans() if self.observed else None
        self.metrics = telemetry.find_metrics(self) if self.observed else None
        self.lease_seconds = LEASE_SECONDS
        self.grace_seconds = 0.0
        """How long reconcilers wait after a takeover."""

        self.loaded: dict[str, Execution] = {}
        self.runnable: deque[Execution] = deque()
        self.touched: dict[Execution, None] = {}
        self.budget = 0
        self.batch = Batch()
        self.releases: list[Attempt] = []
        """Attempts that start once the batch is on disk."""
        self.guarded_gate = Gate(clock, self.timers, boundary.pool.size)
        self.admission = Admission(self, max_active)
        self.commits = Commits(self)

        # Other threads write these.
        self.nudged = False
        self.holding: dict[object, str | None] = {}
        """Trees whose calls must not start, since a cancel is on its way. None stands for all."""
        self.tickets: dict[Ticket, None] = {}
        self.close_by: float | None = None

        self.closing = False
        self.stopped: EngineClosed | None = None
        self._gates: dict[object, Gate] = {}
        self._held: list[Attempt] = []
        self._forgetting: list[Execution] = []
        self._next_sweep = 0.0
        self._slow: dict[Call, bool] = {}
        """The calls that have been noted as slow, each with whether it had begun by then."""
        self._short_turns = 0
        self._poll_seconds = POLL_SECONDS

    def enrol(self) -> None:
        enrol = partial(claims.enrol, self.db, self.id, list(self.agents))
        self.db.enrol(self.id, enrol, self.lease_seconds, partial(self.loop.post, int))

    def rejoin(self) -> None:
        """After the others took this worker for dead: drops every run, and joins as a new worker."""
        logger().warning("this worker was silent for too long, and others have taken over its runs; it starts afresh")
        runs = list(self.loaded.values())
        for run in runs:
            run.unwinding = True
        for run in runs:
            run.release()
            run.ending = ("waiting", b"")
            self.admission.remove(run, ended=False)
            if run.tree.cell is not None:
                run.tree.cell.tracked = False
        for run in (*runs, *self._forgetting):
            run.forget()
        for pending in (self.runnable, self.touched, self.releases, self._held, self._forgetting):
            pending.clear()
        self.batch, self.id = Batch(), self.ids.worker()
        self.admission.start_over()
        self.enrol()
        for ticket, rows in self.commits.start_over():
            ticket.cells.clear()
            self.admission.submit(rows, ticket.context, ticket)

    # Turns.

    def main(self) -> None:
        fault: BaseException | None = None
        try:
            while self.close_by is None:
                try:
                    self.turn(self._poll_seconds)
                    self._poll_seconds = min(self._poll_seconds * 1.25, POLL_SECONDS)
                except LeaseLost:
                    if not self.shared:
                        raise
                    self.rejoin()
            self.finish_calls(self.close_by)
        except BaseException as error:
            fault = error
            logger().error("the engine has stopped", exc_info=error)
        self.shut_down(fault)

    def has_work(self) -> bool:
        """Whether the next turn has something to do without a post or a timer."""
        return bool(self.runnable or self.releases or self.touched or self.batch.taken or self.admission.pressing())

    def turn(self, wait_seconds: float) -> None:
        busy = self.has_work()
        posts = self.loop.collect(0 if busy else wait_seconds)
        # Before the posts, so that a cancel is heard before any result that came after it.
        if self.db.changed() or self.nudged:
            if not (self.nudged or self.shared):
                self._poll_seconds = LEAST_POLL_SECONDS
            self.nudged = False
            self.admission.due = True
            try:
                self.commits.commit(force=True)
            except BaseException:
                for fn, args in posts:
                    self.loop.post(fn, *args)
                raise
        self.loop.dispatch(posts)
        self.easing.turn(crowded=len(self.loaded) >= CROWD and (busy or bool(posts)))
        running.worker = self
        self._advance_runs()
        if self.clock.monotonic() >= self._next_sweep:
            self._note_slow_calls()
        if self._held:
            held, self._held = self._held, []
            for attempt in held:
                # The thread that turned it back may not have let go of it yet.
                held_back = self.holds_back(attempt.call.run.tree) or self.boundary.pool.holds(attempt)
                (self._held if held_back else self.releases).append(attempt)
        self.commits.commit()
        while self._forgetting:
            self._forgetting.pop().forget()

    def _advance_runs(self) -> None:
        runnable, touched, left = self.runnable, self.touched, TURN_BUDGET
        crowded = len(self.loaded) > CROWD
        wide = sum(run.tree.loaded > CROWD for run in runnable) if self.admission.branches() > CROWD else 0
        self._short_turns = SHORT_TURNS if crowded and wide < len(runnable) else self._short_turns - 1
        if wide > CROWD and self._short_turns > 0:
            # Each tree's first run goes ahead of any tree's second, so that a short run passes a fan-out.
            places: defaultdict[Tree, count[int]] = defaultdict(count)
            self.runnable = runnable = deque(sorted(runnable, key=lambda run: next(places[run.tree])))
            left = RUN_BUDGET
        while runnable and left > 0:
            self.budget = RUN_BUDGET
            run = runnable.popleft()
            touched[run] = None
            run.advance()
            left -= 1 + RUN_BUDGET - self.budget
            if self.tickets and wide > CROWD and left < TURN_BUDGET - RUN_BUDGET:
                break

    def release(self, attempts: list[Attempt]) -> None:
        if self.closing:
            return
        execute = self.boundary.execute
        for attempt in attempts:
            call = attempt.call
            if call.attempt is attempt:
                if call.step is not None and call.step.guarded and not attempt.reconciling:
                    self.living.add(attempt)
                run = call.run
                execute(attempt, run.row.priority, run.tree)

    def holds_back(self, tree: Tree) -> bool:
        """Safe from any thread."""
        roots = list(self.holding.values())
        return tree.cancelling > 0 or None in roots or tree.root in roots or not self.db.lease_is_fresh()

    def hold(self, attempt: Attempt) -> None:
        self._held.append(attempt)

    def calls(self) -> Iterator[Call]:
        """The busy ones."""
        operations = (operation for run in self.loaded.values() if run.busy for operation in run.open.values())
        return (call for call in operations if isinstance(call, Call) and call.busy)

    def attempts(self) -> Iterator[Attempt]:
        return (call.attempt for call in self.calls() if call.attempt is not None)

    def _note_slow_calls(self) -> None:
        self._next_sweep = self.clock.monotonic() + SLOW_SECONDS
        before, noted = self.clock.now() - SLOW_SECONDS, self._slow
        slow = (call for call in islice(self.calls(), 2048) if call.since <= before)
        self._slow = {call: call.attempt is not None and call.attempt.began > 0 for call in slow}
        for call, begun in self._slow.items():
            if begun is not noted.get(call):
                call.note_slow()

    # What executions ask for.

    def definition(self, name: str) -> Definition:
        if name not in self.agents:
            raise unknown_agent(name, self.agents)
        return self.agents[name]

    def stand_in(self, fn: Callable[..., Any], step: "Step[..., Any] | None") -> Callable[..., Any]:
        """What runs in place of `fn`. Tests put their mocks in here."""
        return fn

    def gate(self, step: "Step[..., Any]") -> Gate:
        # By name, since `step(fn, ...)` may make a new wrapper for each call.
        key = (step.name, step.concurrency, step.rate)
        if key not in self._gates:
            self._gates[key] = Gate(self.clock, self.timers, step.concurrency, step.rate)
        return self._gates[key]

    def at(self, time: float, callback: Callable[[], object]) -> Timer | None:
        """Calls back at a stored time: at once if that has passed, so that what follows is part of this turn."""
        seconds = time - self.clock.now()
        if seconds > 0:
            return self.timers.after(seconds, callback)
        callback()
        return None

    def send(self, run: str, entry: Entry) -> None:
        recipient = self.loaded.get(run)
        if recipient is not None:
            self.receive(recipient, entry)
        else:
            self.batch.messages.append((run, entry))
            self.admission.due = True

    def receive(self, run: Execution, entry: Entry) -> None:
        kind = entry.kind
        if kind <= DETACHED:
            run.deliver(entry)
            if kind == CANCEL:
                run.expect_cancels(1)
                if run.stuck:
                    self.abort(run, entry)
        elif kind == EVENTS:
            for event in unpack_events(entry.data):
                run.tree.add(event)
        elif kind == TALLY:
            totals = run.tree.tally(*codec.decode(entry.data))
            self.send(entry.text, Entry(OK, entry.op, self.clock.now(), totals, "tally"))
        elif kind in (CLEAR, WRITTEN):
            run.clear(entry)
        elif kind == WAKE:
            for call in list(run.stuck or ()):
                call.unstick()
        else:
            run.record(entry)
        if run.stored == "blocked":
            # The sender may have changed the stored status, so it is written again whatever it turns out to be.
            run.stored = ""
            self.touched[run] = None

    def end(self, run: Execution, status: str, result: bytes) -> None:
        row, tree = run.row, run.tree
        run.release()
        run.ending = (status, result)
        if row.id != tree.top:
            run.announce(status, b"" if status == "succeeded" else result)
        self.commits.ended(run, status, result)
        if self.spans is not None:
            self.spans.end_run(run, status, result)
        if row.key is not None:
            self.batch.leaving.append((row.id, gate_of(row.agent, row.key)))
        if row.key is not None or row.slot:
            self.admission.due = True
        self.admission.remove(run, ended=True)
        if run.setup.detached and row.parent is not None:
            self.send(row.parent, Entry(DETACHED, 0, self.clock.now(), result, status, text=row.id))
        elif row.parent is not None:
            self.send(row.parent, Entry(OK if status == "succeeded" else ERROR, row.op, self.clock.now(), result))
        if run.tasks:
            self._forgetting.append(run)
        else:
            run.forget()

    def abort(self, run: Execution, cancel: Entry) -> None:
        """Ends a run without running its code, which has not begun or cannot be trusted to."""
        if run.ending is None:
            self.batch.aborted.append(run.id)
            self.admission.relay_cancel(run.tree)
            run.end_cancelled(cancel)

    def block(self, run: Execution) -> None:
        acted_on = run.replay.applied if run.replay is not None else -1
        for position, step in enumerate(run.steps, run.applied):
            if step.kind == CANCEL and not step.name and position >= acted_on:
                self.abort(run, step)
                return
        if timeout := run.overdue():
            self.abort(run, timeout)
        else:
            self._drop(run, "blocked", run.halted, run.deadline())

    def unload(self, run: Execution) -> None:
        self._drop(run, "blocked" if run.stuck else "waiting", run.row.reason, run.wake_time())

    def _drop(self, run: Execution, status: str, reason: str | None, wake: float | None) -> None:
        if wake is not None:
            self.admission.next_wake = min(self.admission.next_wake, wake)
        run.release()
        run.ending = (status, b"")
        self.commits.save(run, "running")
        self.commits.set_state(run, status, reason, loaded=False, wake=wake)
        self.admission.remove(run, ended=False)
        self._forgetting.append(run)

    # Other threads, and closing.

    def answer(self, ticket: Ticket, error: BaseException | None = None) -> None:
        """Safe from any thread. The first answer counts."""
        with contextlib.suppress(KeyError):
            del self.tickets[ticket]
            ticket.error = error
            ticket.answer()

    def nudge(self, cancelled_tree: str | None = None) -> None:
        """Says that this process has stored something for the worker. Safe from any thread."""
        token = object()
        if cancelled_tree is not None:
            self.holding[token] = cancelled_tree
        self.nudged = True
        self.loop.post(self.holding.pop, token, None)

    def close(self, by: float) -> None:
        """Asks the worker to stop, and gives running calls until a monotonic time. Safe from any thread."""
        self.holding[self] = None
        self.close_by = by
        self.db.hurry()
        self.loop.post(int)

    def finish_calls(self, by: float) -> None:
        """Records the results of calls that end in time. No action acts on them, and nothing new starts."""
        self.closing = True
        real = Clock()
        while True:
            waiting = any(attempt.began and not is_native(attempt.fn) for attempt in self.attempts())
            left = by - real.monotonic() if waiting else 0
            self.timers.clear()
            for fn, args in self.loop.collect(left):
                fn(*args)
            if left <= 0:
                break
            self.commits.commit()
        for run in list(self.loaded.values()):
            run.release()
        self.commits.commit()

    def shut_down(self, fault: BaseException | None, resign: bool = True) -> None:
        self.closing = True
        self.holding[self] = None
        self.easing.end()
        with contextlib.suppress(StoreError):
            if resign:
                self.db.write(partial(claims.resign, self.db, self.id))
        self.db.close()
        self.stop_callers(fault)
        for run in [*self.loaded.values(), *self._forgetting]:
            run.release()
            run.forget()
        self.loaded.clear()
        self.continuations.close()

    def stop_callers(self, fault: BaseException | None = None) -> None:
        """Tells everyone who waits that the engine has stopped. Safe from any thread."""
        if self.stopped is None:
            if fault is None:
                self.stopped = EngineClosed("The engine has closed. Unfinished runs go on when one opens the store.")
            else:
                cause = str(fault) if isinstance(fault, StoreError) else f"{fault!r}."
                stopped = EngineFault(
                    f"The engine has stopped: {cause} Unfinished runs go on when one opens the store."
                )
                stopped.__cause__ = fault
                self.stopped = stopped
        for ticket in list(self.tickets):
            self.answer(ticket, self.stopped)
        self.watchers.ring()


class _Running(threading.local):
    worker: Worker | None = None


running = _Running()
