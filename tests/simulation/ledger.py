"""What the world has seen of the runs, kept apart from the store, and the checks that are made on the spot."""

from collections import Counter, defaultdict
from typing import NamedTuple

from bide.durable import queries
from bide.durable.queues import SUSPECT
from bide.durable.records import ERROR, OK, REWIND, WITHDRAWN, unpack_page


class Violation(Exception):
    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")
        self.check = check


class Sight(NamedTuple):
    """Something that an action did or saw."""

    what: str
    site: int
    value: object


def retries_of(run):
    return run.replay.retries if run.replay else 0


class Tape:
    """One execution's sights. Those that a commit has followed are binding: every later execution must repeat them."""

    def __init__(self, ledger, run, life):
        self.ledger = ledger
        self.run = run
        self.retries = retries_of(run)
        self.bound = ledger.lives[run.id].setdefault((life, self.retries), [])
        self.loose = []
        self.position = 0
        self.digest = 0

    def see(self, what, site, value=None):
        """Returns whether this is the first time."""
        sight, ledger, position = Sight(what, site, value), self.ledger, self.position
        if self.run.worker in ledger.silent:
            return False
        self.position += 1
        self.digest = (self.digest * 31 + site * 7 + len(what)) % 1_000_003
        if position < len(self.bound):
            if self.bound[position] != sight:
                ledger.fail("replay sees the same", f"{self.run.id} saw {self.bound[position]}, and now {sight}")
            return False
        ledger.say(self.run.id, "sees", sight)
        if not self.loose:
            ledger.loose[self.run.worker].append(self)
        self.loose.append((sight, ledger.clock.now()))
        return True

    def ask(self, site, shielded):
        self.see("asks", site)
        if self.run.worker not in self.ledger.silent:
            self.ledger.asked[self.run.id, site] = Asked(self, self.position, shielded)


class Asked(NamedTuple):
    tape: Tape
    position: int
    shielded: bool


class Ledger:
    def __init__(self, db, clock, verbose):
        self.db = db
        self.clock = clock
        self.log = [] if verbose else None
        self.violation = None
        self.lives = defaultdict(dict)
        """For each run, the binding sights of each (life, number of retries)."""
        self.loose = defaultdict(list)
        self.silent = set()
        """Workers whose leases have lapsed. What their actions go on to see has no bearing on anything."""
        self.asked = {}
        self.approved = set()
        self.reached_by = {}
        """For each run, the parent whose cancel reaches it."""
        self.retried = set()
        self.submitted = []
        self.sent = defaultdict(list)
        self.cancelled = set()
        self.cancels_heard = set()
        self.sleeping = {}
        self.effects = Counter()
        self.living = Counter()
        self.call_of = {}
        self.keys_of = defaultdict(dict)
        self._attempts = {}
        self._took_effect = set()

    def say(self, *words):
        if self.log is not None:
            self.log.append(f"{self.clock.now() % 100_000:9.4f} " + " ".join(map(str, words)))

    def fail(self, check, detail):
        # Kept for the driver to raise, since an action or a call would turn an exception into an outcome.
        if self.violation is None:
            self.say("VIOLATION", check, detail)
            self.violation = Violation(check, detail)

    def bind(self, worker):
        for tape in self.loose.pop(worker, ()):
            for sight, time in tape.loose:
                tape.bound.append(sight)
                if sight.what == "sleeps":
                    self.sleeping[tape.run.id, sight.site] = time + sight.value
                elif sight.what in ("woke", "stopped"):
                    self.sleeping.pop((tape.run.id, sight.site), None)
            tape.loose = []

    def ever_retried(self, run):
        """Whether a person's retry may have sent this run back over its steps."""
        if not self.retried:
            return False
        while run is not None and run not in self.retried:
            [run] = self.db.one("SELECT parent FROM runs WHERE id = ?", run) or [None]
        return run is not None

    def effects_at(self, run, site):
        return sum(self.effects[key] for key in self.keys_of[run, site])

    def call_begins(self, call, site, most_attempts):
        run, key = call.run_id, call.idempotency_key
        self.say(run, "begins", site, key, "attempt", call.attempt)
        # The LLM agent's code keeps no tape.
        asked, where = self.asked.get((run, site)), f"call {site} of {run}"
        retries = retries_of(call._attempt.call.run)
        if asked and asked.position > len(asked.tape.bound):
            self.fail("nothing starts before its commit", where)
        if self.call_of.setdefault(key, (run, site)) != (run, site):
            self.fail("calls differ in idempotency key", f"{where} has the key of {self.call_of[key]}")
        self.keys_of[run, site][key] = None
        if len(self.keys_of[run, site]) > 1 and not self.ever_retried(run):
            self.fail("a call keeps its idempotency key", f"{where} had {list(self.keys_of[run, site])}")
        if not self._attempts.get((key, retries), 1) <= call.attempt <= most_attempts:
            self.fail("retry counts survive", f"{where} made attempt {call.attempt}")
        self._attempts[key, retries] = call.attempt
        if self._recorded(run, call._attempt.call.op):
            self.fail("a recorded call never runs again", where)
        above = None if asked and asked.shielded else run
        while above is not None and above not in self.cancels_heard:
            above = self.reached_by.get(above)
            if self._awaits_recovery(above):
                return
        if above is not None:
            self.fail("no call starts after a cancel", f"{where}, though {above} was cancelled")

    def _awaits_recovery(self, run):
        """A run that is suspected of killing the process passes a cancel on only once it has had its turn alone."""
        return bool(self.db.all("SELECT 1 FROM runs WHERE id = ? AND ready = ?", run, SUSPECT))

    def _recorded(self, run, op):
        recorded = False
        for _, page in queries.pages(self.db, run):
            for entry in unpack_page(page).entries:
                if entry.kind == REWIND:
                    recorded = False
                elif entry.op == op and entry.kind in (OK, ERROR, WITHDRAWN):
                    recorded = True
        return recorded

    def take_effect(self, call, site, digest):
        run, key = call.run_id, call.idempotency_key
        self.say(run, "takes effect", site)
        self.effects[key] += 1
        # After a retry, a call with other arguments is another call.
        again = (run, site, digest) in self._took_effect or (
            self.effects_at(run, site) > 1 and not self.ever_retried(run)
        )
        self._took_effect.add((run, site, digest))
        if self.effects[key] > 1 or again:
            self.fail("a guarded effect happens once", f"call {site} of {run}")
