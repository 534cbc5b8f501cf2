"""The checks that compare the store with the ledger, once every run has ended."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from bide.agents import conversation
from bide.agents.messages import from_stored
from bide.durable import codec, failures, queries

from .chats import MOST_LLM_CALLS, ill_formed, model_records
from .interpreter import EXPECTED, LIMIT, MOST_TALLIED, STEPS, site_in
from .programs import ALWAYS, Call


class Row(NamedTuple):
    id: str
    agent: str
    status: str
    parent: str | None
    top: str
    key: str | None
    started: float | None
    finished: float
    input: bytes
    result: bytes | None


def _site_of(row):
    [place], _ = codec.decode(row.input)
    return (json.loads(place) if isinstance(place, str) else place)[0]


class Audit:
    def __init__(self, world):
        self.world = world
        self.ledger = world.ledger
        self.fail = world.ledger.fail
        columns = ", ".join(Row._fields).replace("top", "coalesce(top, root)")
        self.rows = {row[0]: Row(*row) for row in world.db.all(f"SELECT {columns} FROM runs ORDER BY seq")}
        self.sights = {id: self._last_sights(id) for id in self.rows}
        self.straight = [row for row in self.rows.values() if not self.ledger.ever_retried(row.id)]
        """The runs that no retry sent back, so that each of their statements ran at most once."""

    def _last_sights(self, run):
        latest = {life: sights for (life, _), sights in sorted(self.ledger.lives[run].items())}
        return [sight for sights in latest.values() for sight in sights]

    def seen(self, run, what):
        return [sight for sight in self.sights[run] if sight.what == what]

    def check(self):
        self.acknowledgements()
        self.endings()
        self.children()
        self.signals()
        self.guarded_calls()
        self.keys()
        self.events()
        self.chats()
        self.leftovers()

    def acknowledgements(self):
        for run in self.ledger.submitted:
            if run not in self.rows:
                self.fail("an acknowledged run is kept", run)
        for run in self.ledger.cancelled:
            if self.rows[run].parent is None and self.rows[run].status != "cancelled":
                self.fail("an acknowledged cancel is kept", f"{run} has {self.rows[run].status}")
        for run, cell in self.world.cells.items():
            if cell.result is not None and (self.rows[run].status, self.rows[run].result) != ("succeeded", cell.result):
                self.fail("a result that is given out is stored", run)

    def endings(self):
        for row in self.rows.values():
            if row.status == "succeeded":
                if row.agent != "llm" and not self.seen(row.id, "returns"):
                    self.fail("a run succeeds only by returning", row.id)
            elif row.result and not isinstance(error := failures.decode_error(row.result), EXPECTED):
                self.fail("actions see only their own errors", f"{row.id} ended with {error!r}")
        for row in self.straight:
            for sight in self.seen(row.id, "forgets") if row.status == "succeeded" else ():
                plan = self.world.sites.get(sight.site)
                if isinstance(plan, Call) and plan.failures == ALWAYS and not STEPS[plan.step].guarded:
                    self.fail("a failure that nobody saw fails the run", f"call {sight.site} of {row.id}")
        narrow = [row for row in self.straight if row.agent == "narrow" and not row.parent and self.sights[row.id]]
        for row in narrow:
            if sum(other.started <= row.started < other.finished for other in narrow) > LIMIT:
                self.fail("an agent keeps to its concurrency", row.id)

    def children(self):
        programs = Counter(_site_of(row) for row in self.straight if row.parent)
        if twice := [site for site, count in programs.items() if count > 1]:
            self.fail("a child is started once", f"program {twice[0]}")
        for row in self.straight:
            parent = self.rows.get(row.parent)
            if parent and row.top not in (row.id, parent.top):
                self.fail("a child belongs to its parent's tree", f"{row.id} is under {row.top}")
            # A blocked run is cancelled without running its code, and so cannot wait.
            awaited = parent and row.top == parent.top and parent.id not in self.world.ever_blocked
            if awaited and row.finished > parent.finished:
                self.fail("a run ends after its children", f"{parent.id} ended before {row.id}")
            for _, _, (child, status) in self.seen(row.id, "child gave"):
                if self.rows[child].status not in status:
                    self.fail("a parent gets its child's real result", f"{child} {self.rows[child].status}")

    def signals(self):
        for run in self.rows:
            received = sorted(sight.value for sight in self.seen(run, "received"))
            if received != self.ledger.sent[run, "queued"][: len(received)]:
                self.fail("signals come once and in order", f"{run} got {received}")
            raced = [sight.value for sight in self.seen(run, "raced")]
            if len(set(raced)) < len(raced):
                self.fail("signals come once and in order", f"{run} got {raced}")

    def guarded_calls(self):
        for row in self.straight if self.ledger.effects else ():
            for record in self.world.operator.get(row.id).history():
                if record.name in STEPS and STEPS[record.name].guarded and record.status in ("succeeded", "cancelled"):
                    effects = self.ledger.effects_at(row.id, site_in(record.arguments))
                    if effects != (record.status == "succeeded"):
                        self.fail("a guarded call's record is true", f"{record} of {row.id} {record.status}: {effects}")

    def keys(self):
        gates = defaultdict(list)
        for row in self.rows.values():
            if row.key is not None and row.agent != "llm":
                gates[row.agent, row.key].append(row)
        client = self.world.operator
        for gate, rows in gates.items():
            kept = client.memory(*gate).get("runs", [])
            if sorted(kept) != sorted(row.id for row in rows if row.status == "succeeded"):
                self.fail("memory holds what succeeded", f"{gate} has {kept}")
            for place, run in enumerate(kept):
                if [sight.value for sight in self.seen(run, "remembers")] != [tuple(kept[:place])]:
                    self.fail("a key's runs go one at a time", f"{run} of {gate}")
            queued = [row.id for row in rows if row.id in self.world.in_order and row in self.straight]
            places = [kept.index(run) for run in queued if run in kept]
            if any(before > after for before, after in pairwise(places)):
                self.fail("a key's runs go in order", f"{gate} has {kept}")
            transcript = client.transcript(*gate)
            for row in rows:
                wrote = any(s.what == "transcribes" for life in self.ledger.lives[row.id].values() for s in life)
                if transcript.count(row.id) != wrote:
                    self.fail("a transcript is kept however runs end", f"{row.id} in {transcript}")

    def events(self):
        for top in (row for row in self.straight if row.top == row.id):
            tree = [row for row in self.rows.values() if row.top == top.id]
            if any(row.id in self.world.ever_blocked for row in tree):
                continue
            events = list(self.world.operator.get(top.id).events(follow=False))
            if any(after.offset != before.offset + 1 for before, after in pairwise(events)):
                self.fail("events are numbered without gaps", top.id)
            for row in tree:
                outputs = [event.data for event in events if (event.run_id, event.kind) == (row.id, "output")]
                if outputs != [sight.site for sight in self.seen(row.id, "output")]:
                    self.fail("an output is announced once", f"{row.id} announced {outputs}")
            granted = sum(sight.value is not None for row in tree for sight in self.seen(row.id, "tallied"))
            stored = queries.tallies(self.world.db, top.id).get("n", 0)
            # On another worker, a run that is stopped may never hear that it was counted.
            if stored > MOST_TALLIED or stored < granted or (stored > granted and not self.world.shared):
                self.fail("a tally counts once", f"{top.id} has {stored}, and granted {granted}")

    def chats(self):
        world, recorded = self.world, Counter()
        for row in (row for row in self.rows.values() if row.agent == "llm"):
            if row.key is not None:
                # One that is cancelled while blocked leaves its calls for the next turn to close.
                transcript = conversation(world.operator, "llm", row.key)
                if problem := ill_formed(transcript, may_end_open=bool(world.ever_blocked)):
                    self.fail("each tool call has one result", problem)
            if row in self.straight:
                records = model_records(world, row.id)
                recorded[row.top] += len(records)
                events = list(world.operator.get(row.id).events(follow=False))
                for record in records:
                    text = ""
                    for event in (e for e in events if (e.run_id, e.record) == (row.id, record.number)):
                        text = "" if event.kind == "reset" else text + event.data if event.kind == "text" else text
                    if text != from_stored(record.value).text:
                        self.fail("a reader gets one copy of the text", f"{row.id} streamed {text!r}")
        if max(recorded.values(), default=0) > MOST_LLM_CALLS:
            self.fail("a tree keeps to its limit of model calls", f"{recorded}")

    def leftovers(self):
        db = self.world.db
        left = {
            "messages": db.all("SELECT run FROM inbox"),
            "held keys": db.all("SELECT gate FROM keys WHERE holder IS NOT NULL"),
            "marked rows": db.all("SELECT id FROM runs WHERE coalesce(owner, ready, wake, slot, gate) IS NOT NULL"),
        }
        for process in self.world.processes:
            worker = process.worker
            left[f"in {worker.id}"] = [
                *worker.loaded,
                *worker.admission._trees,
                *worker.living._attempts,
                *(agent for agent, count in worker.admission._working.items() if count),
                *(gate for gate in (worker.guarded_gate, *worker._gates.values()) if gate._inside),
            ]
        for what, found in left.items():
            if found:
                self.fail("nothing is left behind", f"{what}: {found}")
