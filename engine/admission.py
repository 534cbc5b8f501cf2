"""Which runs a worker has in memory: starting, claiming and unloading them."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import msgspec

from ..durable import claims
from ..durable.claims import Claimed, Claims, Wants
from ..durable.errors import Unreadable
from ..durable.keys import KeyState
from ..durable.queues import SUSPECT
from ..durable.records import CANCEL, DEFAULT_SETUP, OK, UNBLOCKING, Entry, RunRow, Setup, unpack_setup
from ..durable.replay import Replay
from .definitions import Agent, Definition
from .errors import KeyChanged
from .execution import Execution
from .tree import Tree
from .waits import NONE
from .watchers import Cell, Ticket

if TYPE_CHECKING:
    from .worker import Worker

MOST_CONTEXTS = 50_000
MOST_TRANSCRIPTS = 128
MOST_FULL_CLAIMS = 64
AHEAD_SECONDS = 0.05
"""How much work a worker takes ahead of its pool, where others could do it."""
ENOUGH = 256
"""Runs in line for the mailbox or the pool. More would only wait there too, and crowd the processor's caches."""
ENOUGH_SECONDS = 0.003
"""About what those take for a step each. A slower disk needs more of them to share each commit."""
SHORT_JOURNAL = 100
"""Entries. A journal this short is cheap to replay, however often its run is unloaded."""


class Admission:
    def __init__(self, worker: "Worker", max_active: int) -> None:
        self._worker = worker
        self._limits = {name: agent.concurrency for name, agent in worker.agents.items()}
        self.max_active = max_active
        self.idle_seconds = 30.0
        self.most_idle = 2000
        self.due = True
        """Whether the store may have gained something to claim."""
        self.next_wake = math.inf
        self._working: defaultdict[str, int] = defaultdict(int)
        self.call_seconds: dict[str, float] = {}
        """How long each agent's calls have lately taken. Kept only among several workers."""
        self._backlog: set[str] = set()
        self._idle: OrderedDict[Execution, float] = OrderedDict()
        self._trees: dict[str, Tree] = {}
        self._contexts: OrderedDict[str, Context] = OrderedDict()
        self._cells: WeakValueDictionary[str, Cell] = WeakValueDictionary()
        """Of queued runs, for as long as their handles live."""
        self._transcripts: OrderedDict[str, KeyState] = OrderedDict()
        self._quiet_until: float | None = None
        """Set while runs that may be killing the process are tried one at a time."""
        self._trying = False
        self._relaying: list[Tree] = []
        self._full_claims = 0
        self._relayed = 0
        """How many of those the claim under way answers for."""

    def room(self, agent: str) -> int:
        """How many more runs of the agent may have calls open. The rest stay on disk."""
        return self._most_working(agent) - self._working[agent] if self._quiet_until is None else 0

    def _capacity(self, agent: str) -> int:
        """The room for runs that no other worker could take."""
        return self.max_active - self._working[agent] if self._quiet_until is None else 0

    def _most_working(self, agent: str) -> int:
        """A worker among several takes what it can start soon, and leaves the rest to the others."""
        worker = self._worker
        if not worker.shared:
            return self.max_active
        pool = worker.boundary.pool
        most = 4 + pool.size * (1 + AHEAD_SECONDS / self.call_seconds.get(agent, math.inf))
        if pool.busy + pool.queued + len(worker.runnable) + len(worker.releases) < pool.size:
            # Its runs are not waiting for threads.
            most = max(most, 2 * self._working[agent])
        return int(min(most, self.max_active))

    def note_call(self, agent: str, seconds: float) -> None:
        """Safe from any thread."""
        self.call_seconds[agent] = max(1e-6, 0.9 * self.call_seconds.get(agent, seconds) + 0.1 * seconds)

    def branches(self) -> int:
        """How many loaded runs share a tree with an earlier one."""
        return len(self._worker.loaded) - len(self._trees)

    def set_working(self, run: Execution, working: bool) -> None:
        run.working = working
        self._working[run.row.agent] += 1 if working else -1

    # New runs.

    def submit(self, rows: list[RunRow], context: Context, ticket: Ticket) -> None:
        """Starts top-level runs at once where the store need not be asked, and queues the others."""
        worker = self._worker
        if worker.closing:
            return
        worker.commits.tickets.append((ticket, rows))
        ticket.context = context
        # The rows of one submission differ only in their ids and inputs.
        first, room, changed = rows[0], 0, worker.commits.trees
        definition, setup = worker.agents.get(first.agent), unpack_setup(first.setup)
        if first.key is not None or first.wake is not None or (definition and definition.concurrency is not None):
            definition = None
        for row in rows:
            if definition and row.token is None and (room := room or self._room_now(row.agent, self.room)):
                room -= 1
                id = row.id
                tree = self._trees[id] = Tree(id, None, context, changed)
                tree.cell = ticket.cells[id] = Cell(tracked=True)
                row.started = row.created
                self._load(row, definition, setup, tree, context)
            else:
                self._cells[row.token or row.id] = ticket.cells[row.id] = Cell(tracked=False)
                self._queue(row, context)

    def add_child(self, row: RunRow, definition: Definition, setup: Setup, parent: Execution, context: Context) -> None:
        if row.key is None and row.root == parent.row.root and self._room_now(row.agent, self._capacity):
            row.started = row.created
            self._load(row, definition, setup, parent.tree, context, parent).announce("started")
        else:
            self._queue(row, context)

    def _room_now(self, agent: str, room: Callable[[str], int]) -> int:
        """How many may start without passing any that are queued."""
        if agent not in self._backlog and (left := room(agent)) > 0:
            return left
        self._backlog.add(agent)
        return 0

    def _queue(self, row: RunRow, context: Context) -> None:
        self._worker.batch.queued.append(row)
        if row.key is not None or row.wake is not None or row.priority > 0 or row.agent not in self._backlog:
            self.due = True
        # By token where the submitter chose the id, which may turn out to be another submitter's run.
        self._keep_context(row.token or row.id, row, context)

    def _keep_context(self, name: str, row: RunRow, context: Context) -> None:
        """Keeps the context variables of a run that is not loaded, unless its tree's will do."""
        if not len(context):
            return
        tree = None if row.root == row.id else self._trees.get(row.root)
        base = Context() if tree is None else tree.context
        if any(variable not in base or base[variable] is not value for variable, value in context.items()):
            _remember(self._contexts, name, context, MOST_CONTEXTS)

    def _load(
        self,
        row: RunRow,
        definition: Definition,
        setup: Setup,
        tree: Tree,
        context: Context,
        parent: Execution | None = None,
    ) -> Execution:
        worker = self._worker
        run = worker.loaded[row.id] = Execution(worker, row, definition, setup, tree, context)
        tree.loaded += 1
        if parent is not None:
            run.parent = parent
            parent.loaded_children += 1
        run.working = run.scheduled = True
        self._working[row.agent] += 1
        worker.runnable.append(run)
        worker.touched[run] = None
        return run

    # Claims.

    def relay_cancel(self, tree: Tree) -> None:
        """Holds the tree's calls until the next claim, since a cancel must pass a run that is not loaded."""
        tree.cancelling += 1
        self._relaying.append(tree)
        self.due = True

    def pressing(self) -> bool:
        """Whether the store should be asked for runs without delay."""
        if self.due or self.next_wake <= self._worker.clock.now():
            return True
        if self._quiet_until is not None:
            return self._trying and not any(self._working.values())
        return bool(self._backlog) and any(map(self._worth_claiming, self._backlog))

    def wants(self) -> Wants | None:
        """What to ask the store for, if anything."""
        quiet = self._quiet_until
        overdue = quiet is not None and self._worker.clock.monotonic() >= quiet
        if not (overdue or self.pressing()):
            return None
        self.due, self._relayed = False, len(self._relaying)
        suspects = "release" if overdue else "wait" if any(self._working.values()) else "try"
        if suspects != "wait":
            self._quiet_until = None
        return Wants(self._limits, self.room, suspects, self._transcripts)

    def _worth_claiming(self, agent: str) -> bool:
        """A busy worker waits until it has room for many, since a claim of few costs nearly as much."""
        worker = self._worker
        pool, room = worker.boundary.pool, self.room(agent)
        waiting = len(worker.runnable) + len(worker.releases) + pool.queued
        if not waiting:
            return room > 0
        enough = ENOUGH * (1 + worker.commits.waited / ENOUGH_SECONDS)
        if not worker.shared and min(waiting, self._working[agent]) >= enough:
            return False
        return room >= min(claims.MOST_AT_ONCE // 2, 1 + max(0, self._most_working(agent) - pool.size) // 4)

    def take(self, found: Claims) -> None:
        self._backlog, self.next_wake = found.backlog, found.next_wake
        self.due = self.due or found.more_urgent or found.woke
        if found.suspects and self._quiet_until is None:
            self._trying = bool(found.runs) or any(self._working.values())
            # Each death doubles the time alone, so that a slow killer is caught and a long call costs little.
            crashes = max((claimed.row.crashes for claimed in found.runs if claimed.row.ready == SUSPECT), default=0)
            seconds = 2.0 ** min(max(crashes - claims.SUSPECT_AFTER, 0), 8)
            self._quiet_until = self._worker.clock.monotonic() + seconds
        # Parents first, and all before any message, so that those between them need no inbox.
        found.runs.sort(key=lambda claimed: claimed.row.created)
        for run, problem, claimed in [(*self._restore(claimed, found), claimed) for claimed in found.runs]:
            self._resume(run, problem, claimed)
        # A full claim may have left the cancelled runs for the next, but a flood of messages must not hold calls up.
        self._full_claims = (self._full_claims + 1) % MOST_FULL_CLAIMS if found.more_urgent else 0
        if self._relayed and not self._full_claims:
            for tree in self._relaying[: self._relayed]:
                tree.cancelling -= 1
            del self._relaying[: self._relayed]
            self._worker.loop.post(int)

    def _restore(self, claimed: Claimed, found: Claims) -> tuple[Execution, str | None]:
        worker, row = self._worker, claimed.row
        tree = self._trees.get(row.root)
        own = self._contexts.pop(row.token if row.token and row.started is None else row.id, None)
        if tree is None:
            context = (own if row.root == row.id else self._contexts.pop(row.root, None)) or Context()
            tree = self._trees[row.root] = Tree(row.root, row.top, context, worker.commits.trees)
            tree.offset = found.offsets.get(row.root, tree.offset)
            tree.cell = self._cells.pop(row.token or row.id, None)
            tree.tallies = found.tallies.get(row.root)
        problem, setup, replay = None, DEFAULT_SETUP, None
        try:
            setup = unpack_setup(row.setup)
            replay = None if row.started is None else Replay(claimed.pages)
            if claimed.damage is not None:
                raise Unreadable(claimed.damage)
        except (Unreadable, msgspec.DecodeError) as error:
            problem = f"its records cannot be read. {error} Restore the store from a backup, or cancel the run."
        definition = worker.agents.get(row.agent)
        if definition is None:
            problem = f"this engine was not given its agent, {row.agent}. Open the store with one that has it."
        elif row.strikes >= claims.MOST_STRIKES:
            problem = (
                f"the process died {row.strikes} times while running it alone. Fix what kills it, then use "
                "run.retry() or `bide retry`."
            )
        fresh, row.started = row.started is None, row.started or found.time
        parent = worker.loaded.get(row.parent) if row.parent and row.root != row.id else None
        run = self._load(row, definition or Agent(row.agent), setup, tree, own or tree.context, parent)
        run.stored = "running"
        run.length = claimed.pages[-1][0] if claimed.pages else 0
        if replay is not None:
            run.restore(replay)
        if claimed.key is not None:
            self._transcripts.pop(claimed.key.gate, None)
            run.hold_key(claimed.key)
        if replay is not None:
            run.reconcile_after = found.time + worker.grace_seconds
        if fresh and row.id != tree.top:
            run.announce("started")
        elif fresh:
            worker.watchers.ring([row.id])
        return run, problem

    def _resume(self, run: Execution, problem: str | None, claimed: Claimed) -> None:
        worker, row = self._worker, run.row
        cancel = next((entry for _, entry in claimed.inbox if entry.kind == CANCEL), None)
        answered = any(entry.kind in UNBLOCKING for _, entry in claimed.inbox)
        timers = run.replay.timers() if run.replay is not None and claimed.inbox and cancel is None else []
        for seq, entry in claimed.inbox:
            # A message that was stored after a deadline comes after it, though no engine was there to see it pass.
            while timers and timers[-1][0] < min(entry.at, worker.clock.now()):
                deadline, op = timers.pop()
                run.deliver(Entry(OK, op, deadline, NONE))
            worker.batch.taken.append((seq,))
            worker.receive(run, entry)
        run.progressed = False
        if cancel is not None and (row.status == "queued" or (row.reason is not None and not answered)):
            worker.abort(run, cancel)
        elif not answered and _stays_blocked(row, run.replay) and (timeout := run.overdue()):
            worker.abort(run, timeout)
        elif problem is not None:
            run.halt(problem)
        elif run.keyed is not None and run.keyed.is_stale():
            run.end_failed(
                KeyChanged(f"Run {run.id} cannot be retried, since its key has changed since. Submit a new run.")
            )

    def start_over(self) -> None:
        """Forgets what it knew of the store, once nothing is loaded."""
        self._transcripts.clear()
        self._relaying.clear()
        self._backlog, self._quiet_until, self.due = set(), None, True

    # Leaving memory.

    def set_idle(self, run: Execution, idle: bool) -> None:
        if self._idle:
            self._idle.pop(run, None)
        if idle:
            self._idle[run] = self._worker.clock.monotonic()

    def to_unload(self) -> list[Execution]:
        """Runs that have waited long, or longest of too many."""
        idle = self._idle
        found: list[Execution] = []
        before = self._worker.clock.monotonic() - self.idle_seconds if idle else 0.0
        while idle and (len(idle) > self.most_idle or next(iter(idle.values())) <= before):
            run, _ = idle.popitem(last=False)
            # A run that keeps waking is reloaded only each time its journal has grown by a quarter,
            # which keeps the total replay linear.
            loaded = run.loaded_length
            cheap = loaded <= SHORT_JOURNAL or not loaded < run.length < loaded * 1.25
            if cheap and not (run.scheduled or run.busy or run.loaded_children):
                found.append(run)
        return found

    def remove(self, run: Execution, ended: bool) -> None:
        worker, tree, parent = self._worker, run.tree, run.parent
        del worker.loaded[run.id]
        if self._idle:
            self._idle.pop(run, None)
        if run.working:
            self.set_working(run, False)
        if parent is not None:
            parent.loaded_children -= 1
            if not (ended or parent.loaded_children or parent.unwinding or parent in self._idle):
                self._idle[parent] = -math.inf
                self._idle.move_to_end(parent, last=False)
        if ended and run.keyed is not None and run.keyed.state.transcript:
            _remember(self._transcripts, run.keyed.state.gate, run.keyed.state, MOST_TRANSCRIPTS)
        if not ended and run.id != tree.root:
            self._keep_context(run.id, run.row, run.context)
        tree.loaded -= 1
        if not tree.loaded:
            del self._trees[tree.root]
            if not tree.ended:
                worker.batch.released.append((tree.root,))
                if len(tree.context):
                    _remember(self._contexts, tree.root, tree.context, MOST_CONTEXTS)


def _stays_blocked(row: RunRow, replay: Replay | None) -> bool:
    """Whether it was claimed for its deadline alone, or has a call in doubt, which no new code settles."""
    return row.status == "blocked" or (row.reason is not None and replay is not None and bool(replay.unknown()))


def _remember(cache: "OrderedDict[str, Any]", key: str, value: object, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)
