"""What people and other programs do to a simulated store."""

from contextvars import Context

from bide.agents import approvals
from bide.durable import commands, queries
from bide.durable.records import CANCEL, Entry
from bide.durable.replay import Replay
from bide.engine import Client, Failed, InvalidArgument, NotExecuted
from bide.engine.ids import Ids
from bide.engine.submissions import Submissions
from bide.engine.watchers import Ticket

from . import interpreter
from .machine import Connection


class Submission(Ticket):
    def __init__(self, world, rows):
        super().__init__(self._acknowledge)
        self.world = world
        self.rows = rows

    def _acknowledge(self):
        if self.error is None:
            self.world.cells |= self.cells
            for row in self.rows:
                self.world.acknowledge(row.id)


class Operator(Client):
    """Whoever submits, signals, cancels, retries and resolves, from the engine's process or from another."""

    def __init__(self, world):
        self._clock = world.clock
        self._access = _ACCESS
        self._access.db, self._access.clock, self._access.worker = Connection(world), world.clock, None
        self._ids = Ids(world.clock, world.random.getrandbits(32))
        self._submissions = Submissions(self._access)
        self.world = world
        self.waiting = []
        """Programs that it has yet to submit, with their options."""
        self.retries_left = 0
        self.cancels = False

    def _store(self, rows):
        worker = self._access.worker
        if worker is None:
            stored = super()._store(rows)
            self.world.acknowledge(rows[0].id)
            return stored
        ticket = Submission(self.world, rows)
        worker.tickets[ticket] = None
        worker.loop.post(worker.admission.submit, rows, Context(), ticket)
        return {}, {}

    def _choose_place(self):
        world = self.world
        inside = world.processes and world.random.random() < 0.6
        worker = world.random.choice(world.processes).worker if inside else None
        self._access.worker = worker if worker and not worker.closing else None

    def submit_next(self):
        self._choose_place()
        program, options = self.waiting.pop()
        run = self.submit(program.agent, (program.site, 0), **options)
        self.world.ledger.say("submit", program.site, "as", run.id, options)
        if "delay" not in options:
            self.world.in_order.add(run.id)

    def meddle(self):
        world = self.world
        self._choose_place()
        runs = world.db.all("SELECT id, agent, status, parent, root FROM runs")
        if not runs:
            return
        run, agent, status, parent, root = world.random.choice(runs)
        if status == "blocked" and world.random.random() < 0.7:
            self.unblock(run)
        elif status == "failed" and parent is None:
            self.retry(run)
        elif self.cancels and world.random.random() < 0.35:
            self.cancel_run(run, parent, root)
        elif agent == "llm":
            self.approve(run)
        elif "signals" in world.features:
            self.signal(run, world.random.choice(("queued", "raced")))

    def cancel_run(self, run, parent, root):
        world, access = self.world, self._access
        if parent is None:
            in_time = self.cancel(run)
        else:
            # For a child, `cancel` goes on to wait for the worker, which has no thread of its own here.
            in_time = access.write(commands.tell, run, Entry(CANCEL, 0, world.clock.now()), wake=True)
            if in_time and access.worker is not None:
                access.worker.nudge(cancelled_tree=root)
        world.ledger.say("cancel", run, in_time, "inside" if access.worker else "outside")
        if in_time:
            world.ledger.cancelled.add(run)
            for process in world.processes:
                if process.worker is not access.worker:
                    process.unheard.add(run)
            world.note_heard([run])

    def signal(self, run, name):
        sent = self.world.ledger.sent[run, name]
        again = bool(sent) and self.world.random.random() < 0.2
        number = len(sent) - again
        stored = self.send(run, name, number, id=f"{name}{number}")
        self.world.ledger.say("send", run, name, number, stored)
        if stored and again:
            self.world.ledger.fail("signals come once and in order", f"{run} took one id twice")
        elif stored:
            sent.append(number)

    def approve(self, run):
        for approval in approvals(self.get(run))[:1]:
            self.world.ledger.say("approve", approval.run_id, approval.arguments)
            if self.world.random.random() < 0.2:
                approval.deny()
            elif approval.approve():
                self.world.ledger.approved.add((approval.run_id, approval.arguments["site"]))

    def retry(self, run):
        if self.retries_left:
            self.retries_left -= 1
            ledger = self.world.ledger
            ledger.say("retry", run)
            ledger.retried.add(run)
            # A child that was cancelled may be revived.
            ledger.cancels_heard -= {other for other in ledger.cancels_heard if ledger.ever_retried(other)}
            self.get(run).retry()

    def unblock(self, run):
        """Does what the reason asks for, and tells the truth."""
        world, handle = self.world, self.get(run)
        ledger = world.ledger
        unknown = Replay(queries.pages(world.db, run)).unknown()
        ledger.say("unblock", run, list(unknown))
        if not unknown or (not world.faulty and "reconciler" in handle.reason):
            handle.retry()
            return
        op = world.random.choice(list(unknown))
        site = interpreter.site_in(unknown[op].text)
        keys = [key for key in ledger.keys_of[run, site] if key.endswith(f".{op}")]
        otherwise = world.random.choice((NotExecuted, Failed(interpreter.Planned(site))))
        try:
            handle.resolve(site if keys and ledger.effects[keys[-1]] else otherwise, record=op)
        except InvalidArgument as error:
            if "resolved already" not in str(error):
                raise


_ACCESS = Client(":memory:")._access
