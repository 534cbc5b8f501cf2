"""The end of a turn: gather what it changed, write that once, and only then let anything out."""

from functools import partial
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

from ..durable import batch as batches
from ..durable import claims
from ..durable.batch import Batch, Receipt
from ..durable.claims import Claims, Wants
from ..durable.database import Row
from ..durable.queues import conflicts_among
from ..durable.records import EVENTS, Entry, RunRow, pack, pack_page, paginate
from . import schedules
from .execution import Execution
from .logs import logger
from .tree import Tree
from .watchers import Cell, Ticket

if TYPE_CHECKING:
    from .worker import Worker

_AT_WORK = ("running", None)


class Commits:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.tickets: list[tuple[Ticket, list[RunRow]]] = []
        """Submissions that the next commit acknowledges."""
        self.trees: dict[Tree, None] = {}
        """Those with events or tallies to store."""
        self.count = 0
        self.seconds = 0.0
        self.waited = 0.0
        """How long the last sizeable commit was off the processor."""
        self._states: dict[str, Row] = {}
        self.news: list[str] = []
        """The runs whose waiters the next commit wakes."""
        self._logs: list[str] = []
        """Those for which it only has events."""
        self._cells: list[tuple[str, Cell, bytes | None]] = []
        self._blocked = False

    def save(self, run: Execution, status: str) -> None:
        """Puts a run's new entries in the batch, and its row if the store has none."""
        batch = self._worker.batch
        if run.stored is None:
            run.stored, row = status, run.row
            batch.started.append(
                (
                    row.id, row.agent, status, row.parent or "", row.op, row.root, row.top or "", row.priority,
                    row.created, self._worker.id, row.setup, row.input,
                )
            )  # fmt: skip
        if fresh := run.fresh:
            run.fresh = []
            applied = (run.applied - 1 if run.ready else run.applied) if run.begun and run.halted is None else -1
            for page in (fresh,) if len(fresh) == 1 else paginate(fresh):
                run.length += len(page)
                batch.journal.append((run.id, run.length, pack_page(applied, page)))
        if run.keyed is not None and run.halted is None:
            run.keyed.save_transcript(batch.changes)

    def set_state(
        self, run: Execution, status: str, reason: str | None, loaded: bool, wake: float | None = None
    ) -> None:
        row = run.row
        progressed = run.halted is None and (run.progressed or status != "running")
        if progressed:
            row.crashes = row.strikes = 0
        if status == "blocked":
            self._blocked = True
            if reason != row.reason:
                logger(run=run.id).warning(reason or "")
        if run.tree.cell is not None and (status == "blocked" or not loaded):
            run.tree.cell.tracked = False
        run.stored, row.reason = status, reason
        self._states[run.id] = (run.id, status, self._worker.id if loaded else None, wake, reason, int(progressed))

    def ended(self, run: Execution, status: str, result: bytes) -> None:
        self.save(run, "running")
        self._worker.batch.endings.append((run.id, status, run.clock.now(), result))
        self.news.append(run.id)
        tree = run.tree
        if run.id == tree.root:
            tree.ended = True
            if tree.cell is not None:
                self._cells.append((run.id, tree.cell, result if status == "succeeded" else None))
            if tree.top != tree.root:
                # Now, so that they reach the top before this run's result reaches its parent.
                self._save_tree(tree)

    def commit(self, force: bool = False) -> None:
        worker = self._worker
        self._gather()
        batch = worker.batch
        wants = None if worker.closing else worker.admission.wants()
        releases, worker.releases = worker.releases, []
        # Among several workers a claim has a transaction of its own. It takes its locks in another order.
        along, apart = (None, wants) if worker.shared else (wants, None)
        if force or along or batch != batches.EMPTY:
            worker.batch = Batch()
            began, used = perf_counter(), thread_time()
            receipt, found = worker.db.write(partial(self._write, batch, along, worker.clock.now()))
            self.count += 1
            self.seconds += (seconds := perf_counter() - began)
            if seconds > 0.001:
                self.waited = max(0.0, seconds - (thread_time() - used))
                worker.easing.waited(self.waited)
            if worker.metrics is not None:
                worker.metrics.committed(seconds)
            if worker.spans is not None:
                worker.spans.flush(stored=True)
            self._answer(receipt)
            for seq, run, entry in receipt.messages():
                worker.batch.taken.append((seq,))
                worker.send(run, entry)
            if found is not None:
                worker.admission.take(found)
            elif receipt.woke:
                worker.admission.due = True
        if releases:
            worker.release(releases)
        if apart is not None:
            worker.admission.take(worker.db.write(partial(self._claim, apart, worker.clock.now())))

    def _write(self, batch: Batch, wants: Wants | None, now: float) -> tuple[Receipt, Claims | None]:
        receipt = batches.write(self._worker.db, self._worker.id, batch, now)
        return receipt, wants and self._claim(wants, now)

    def _claim(self, wants: Wants, now: float) -> Claims:
        worker = self._worker
        next_tick = schedules.fire_due(worker.db, worker.agents, worker.ids, now)
        found = claims.claim(worker.db, worker.id, wants, now)
        found.next_wake = min(found.next_wake, next_tick)
        return found

    def start_over(self) -> list[tuple[Ticket, list[RunRow]]]:
        """Forgets all that is unwritten, and returns the submissions among it."""
        if self._worker.spans is not None:
            self._worker.spans.flush(stored=False)
        for _, cell, _ in self._cells:
            cell.tracked = False
        for pending in (self.trees, self._states, self.news, self._logs, self._cells):
            pending.clear()
        tickets, self.tickets = self.tickets, []
        return tickets

    def _gather(self) -> None:
        worker = self._worker
        admission, touched = worker.admission, worker.touched
        while self.trees:
            self._save_tree(next(iter(self.trees)))
        for run in touched:
            if run.ending is not None:
                continue
            row = run.row
            if run.busy and run.working and run.stored in _AT_WORK and not (run.stuck or row.reason or row.crashes):
                # Still at work, as most are.
                self.save(run, "running")
                continue
            active = run.busy > 0 or run.scheduled
            reason = next(iter(run.stuck.values())) if run.stuck else None
            status = "blocked" if reason else "running" if active else "waiting"
            self.save(run, status)
            if status != run.stored or reason != row.reason or (row.crashes and run.progressed):
                self.set_state(run, status, reason, loaded=True)
            if active != run.working:
                admission.set_working(run, active)
            admission.set_idle(run, not active)
        # A parent can leave once its children have.
        while not worker.closing and (leaving := admission.to_unload()):
            for run in leaving:
                worker.unload(run)
        touched.clear()
        if self._states:
            worker.batch.states = list(self._states.values())
            self._states.clear()

    def _save_tree(self, tree: Tree) -> None:
        worker = self._worker
        self.trees.pop(tree, None)
        events, tree.events = tree.events, []
        for page in paginate(events) if events else ():
            if tree.top == tree.root:
                tree.offset += len(page)
                worker.batch.events.append((tree.root, tree.offset, pack(page)))
                self._logs.append(tree.root)
            else:
                worker.send(tree.top, Entry(EVENTS, 0, 0.0, pack(page)))
        if tree.tallied:
            worker.batch.tallies += [(tree.root, *tally) for tally in sorted(tree.tallied.items())]
            tree.tallied = None

    def _answer(self, receipt: Receipt) -> None:
        worker = self._worker
        if self._cells:
            for run, cell, result in self._cells:
                cell.result = None if run in receipt.overruled else result
                cell.tracked = False
            self._cells.clear()
        if self.tickets:
            for ticket, rows in self.tickets:
                ticket.conflicts = conflicts_among(rows, receipt.conflicts)
                worker.answer(ticket)
            self.tickets.clear()
        if self._blocked or self.news or self._logs:
            # Anyone may be waiting on an ancestor of a blocked run.
            worker.watchers.ring(None if self._blocked else self.news, self._logs)
            self._blocked = False
            self.news.clear()
            self._logs.clear()
