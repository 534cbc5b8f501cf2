"""One simulation: engines, their threads and an operator, moved in an order that follows from a seed."""

import logging
import math
import random
import traceback

from bide.durable import claims, queries, records
from bide.durable.records import unpack_page
from bide.engine import worker as workers

from . import interpreter
from .audit import Audit
from .ledger import Ledger
from .machine import Crash, SimulatedClock, empty_database
from .outside import Operator
from .process import Process
from .programs import Generator, show

KINDS = {
    number: name for name, number in vars(records).items() if name.isupper() and type(number) is int and name[0] != "_"
}
MOST_MOVES = 5000
TICK_SECONDS = 2**-13
"""Each move takes a little time, so that the store's times give the order of things."""


class World:
    def __init__(self, seed, verbose=False):
        self.random = chance = random.Random(seed)
        self.clock = SimulatedClock()
        self.db = empty_database()
        self.ledger = Ledger(self.db, self.clock, verbose)
        self.shared = chance.random() < 0.25
        self.processes = []
        self.cells = {}
        self.in_order = set()
        self.ever_blocked = set()
        self.moves = self.crashes = self.silences = 0
        self.operator = operator = Operator(self)
        generator = Generator(chance)
        self.features, self.sites = generator.features, generator.sites
        for _ in range(chance.choice((1, 1, 2, 3))):
            program, options = generator.program(), generator.options()
            if chance.random() < 0.3:
                options["id"] = f"run{program.site}"
            if generator.maybe("sleeps", 0.2):
                options["delay"] = generator.seconds()
            operator.waiting.append((program, options))
        operator.cancels, operator.retries_left = chance.random() < 0.4, chance.choice((0, 0, 1, 2))
        self.faulty = True
        self.faulty_moves = chance.choice((20, 60, 200))
        self.crashing = chance.choice((0, 0.02, 0.05, 0.15))
        self.closing = chance.choice((0, 0, 0.02, 0.1))
        self.silencing = chance.choice((0, 0.03, 0.1))
        self.haste = chance.choice((0.1, 0.5, 0.9))
        """The chance that a thread moves before a mailbox does."""
        self.meddling = chance.choice((0.02, 0.08, 0.25))
        self.budgets = chance.choice(((1, 1), (3, 7), (256, 2048), (256, 2048)))
        self._said = {}
        self._endings = {}
        if verbose:
            self.ledger.log += [show(program) for program, _ in reversed(operator.waiting)]
            self.ledger.say("shared" if self.shared else "one worker", "budgets", self.budgets)

    def run(self):
        """Returns the first violation, if there was one."""
        log, budgets = logging.getLogger("bide"), (workers.RUN_BUDGET, workers.TURN_BUDGET)
        log.disabled, interpreter.world = True, self
        workers.RUN_BUDGET, workers.TURN_BUDGET = self.budgets
        try:
            self._run()
            if self.ledger.violation is None:
                Audit(self).check()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.ledger.say(traceback.format_exc())
            self.ledger.fail("the engine never faults", f"{error!r} in {place.name}")
        finally:
            while self.processes:
                self.processes.pop().kill()
            log.disabled, interpreter.world = False, None
            workers.RUN_BUDGET, workers.TURN_BUDGET = budgets
        return self.ledger.violation

    def _run(self):
        while self.ledger.violation is None:
            self.moves += 1
            self.clock.time += TICK_SECONDS
            self.faulty = self.moves < self.faulty_moves
            if self.moves > MOST_MOVES:
                self.ledger.fail("all runs end", f"still moving after {MOST_MOVES} moves: {self.unfinished()}")
            elif not (self._disturb() or self._move() or self._wait()):
                return

    def _disturb(self):
        chance, operator = self.random, self.operator
        if len(self.processes) < 1 + self.shared and (not self.faulty or chance.random() < 0.6):
            self._start()
        elif operator.waiting and chance.random() < 0.4:
            operator.submit_next()
        elif not self.faulty:
            return False
        elif (roll := chance.random()) < self.meddling:
            operator.meddle()
        elif roll < self.meddling + 0.03:
            self.clock.time += chance.choice((0.3, 1.1, 2.5, 35))
            for process in list(self.processes):
                process.worker.loop.post(int)
        elif self.processes and chance.random() < self.crashing / 3:
            process = chance.choice(self.processes)
            self.ledger.say("crash of", process.worker.id % 1000)
            self._bury(process)
        elif chance.random() < self.closing and (heard := [p for p in self.processes if not p.silent]):
            self._close(chance.choice(heard))
        else:
            return False
        return True

    def _start(self, before=None):
        process = Process(self, before)
        self.ledger.say("start", process.worker.id % 1000)
        self.processes.append(process)
        self._guard(process, process.enrol)

    def _close(self, process):
        self.ledger.say("close", process.worker.id % 1000)
        if self._guard(process, process.close):
            if self.shared:
                # Its threads would be out of sight of the other workers, which is what their grace time is for.
                self._bury(process)
            else:
                self.processes.remove(process)
                self.note_heard(process.unheard)
                self._start(process)

    def _guard(self, process, act):
        try:
            act()
        except Crash:
            self._bury(process)
            return False
        self.check_rows()
        return True

    def _bury(self, process):
        self.crashes += 1
        self.processes.remove(process)
        process.kill()
        self.note_heard(process.unheard)
        self.check_rows()
        for other in self.processes:
            other.db.news = True

    def _move(self):
        if self.random.random() < self.haste and self.move_thread():
            return True
        if ready := [process for process in self.processes if process.wants_turn()]:
            process = self.random.choice(ready)
            self._guard(process, process.turn)
            return True
        return self.move_thread()

    def move_thread(self):
        now = self.clock.now()
        ready = [(p, thread) for p in self.processes for thread in p.threads if thread.can_move(now)]
        if ready:
            process, thread = self.random.choice(ready)
            thread.switch()
            if thread.dead:
                process.threads.remove(thread)
        return bool(ready)

    def _wait(self):
        """Nothing can move by itself. Lets time pass or has the operator help, and says if it is not all over."""
        if self.operator.waiting or len(self.processes) < 1 + self.shared:
            return True
        for process in list(self.processes):
            # A real worker polls, and one on a server also looks for runs now and then.
            process.db.news = self.shared
            if not self._guard(process, process.turn):
                return True
        if self._move() or any(process.silent for process in self.processes):
            return True
        self._check_sleepers()
        times = [time for p in self.processes for time in (p.next_time(), *(t.due for t in p.threads if t))]
        due, unfinished = min(times), self.unfinished()
        if due < math.inf and (unfinished or any(process.threads for process in self.processes)):
            self.clock.time = max(due, self.clock.time)
            return True
        if not unfinished:
            failed = self.db.all("SELECT id FROM runs WHERE status = 'failed' AND parent IS NULL")
            if failed and self.operator.retries_left:
                self.faulty_moves = self.moves + self.random.choice((0, 40))
                self.operator.retry(self.random.choice(failed)[0])
                return True
            return False
        helped = False
        self.operator._choose_place()
        for run, status in unfinished:
            if status == "blocked":
                self.operator.unblock(run)
                helped = True
            elif "signals" in self.features:
                for name in ("queued", "raced"):
                    if len(self.ledger.sent[run, name]) < 12 and self._awaits(run, name):
                        self.operator.signal(run, name)
                        helped = True
        if not helped:
            self.ledger.fail("all runs end", f"nothing can move: {unfinished}")
        return True

    def _awaits(self, run, name):
        records = self.operator.get(run).history()
        return any((record.kind, record.name) == ("receive", name) for record in records)

    def unfinished(self):
        return self.db.all("SELECT id, status FROM runs WHERE finished IS NULL")

    def acknowledge(self, run):
        self.ledger.submitted.append(run)
        if not self.db.all("SELECT 1 FROM runs WHERE id = ?", run):
            self.ledger.fail("an acknowledged run is kept", f"{run} is not in the store")

    def note_heard(self, runs):
        for run in runs:
            if not any(run in process.unheard for process in self.processes) and not self.ledger.ever_retried(run):
                self.ledger.cancels_heard.add(run)

    def check_rows(self):
        for run, status, reason, strikes in self.db.all("SELECT id, status, reason, strikes FROM runs"):
            # A message can end a block in the commit that begins it, and leave only the reason.
            if status == "blocked" or reason is not None or strikes >= claims.MOST_STRIKES:
                self.ever_blocked.add(run)
            if status == "blocked" and "run.resolve()" not in reason and "the process died" not in reason:
                self.ledger.fail("unchanged code is never blocked", reason)
            if self._endings.get(run, status) != status and not self.ledger.ever_retried(run):
                self.ledger.fail("an ending is final", f"{run} was {self._endings[run]}, and is {status}")
            if status in records.FINISHED:
                self._endings[run] = status

    def _check_sleepers(self):
        for (run, site), due in self.ledger.sleeping.items():
            if due < self.clock.now() - 0.1 and not self.ledger.ever_retried(run):
                idle = "SELECT 1 FROM runs WHERE id = ? AND status IN ('running', 'waiting') AND ready IS NULL"
                if self.db.all(idle, run):
                    self.ledger.fail("a sleep ends at its deadline", f"sleep {site} of {run} is overdue")

    def say_changes(self, worker):
        """Logs what a commit changed."""
        self.ledger.say("commit of", worker.id % 1000)
        for run, *state in self.db.all("SELECT id, status, owner % 1000, ready, crashes FROM runs"):
            if self._said.get(run) != state:
                self._said[run] = state
                self.ledger.say("   ", run, "status, owner, ready, crashes:", *state)
            for length, page in queries.pages(self.db, run):
                if self._said.get((run, length)) != page:
                    self._said[run, length] = page
                    entries = [f"{KINDS[e.kind]}:{e.op} {e.name} {e.text}".strip() for e in unpack_page(page).entries]
                    self.ledger.say("   ", run, "journal", entries)
