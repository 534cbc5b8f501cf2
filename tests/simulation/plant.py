"""Shows that the simulator's checks can fail: plants one bug at a time, and prints the check that catches it.

    python -P tests/simulation/plant.py [--seeds N]

Exits with 1 if a bug is missed. A bug is planted in memory, and no file changes.
"""

import argparse
import inspect
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from simulation.world import World

from bide.agents.budget import Budget
from bide.agents.toolcalls import ToolRunner
from bide.durable import batch, queues
from bide.durable.replay import Replay
from bide.engine.admission import Admission
from bide.engine.attempts import Living
from bide.engine.calls import Call
from bide.engine.children import Child
from bide.engine.commits import Commits
from bide.engine.execution import Execution
from bide.engine.gates import Gate
from bide.engine.guarded import GuardedCall
from bide.engine.journal import Journal
from bide.engine.stepcalls import StepCall
from bide.engine.worker import Worker


@contextmanager
def edit(function, old, new):
    """Has the function run as if its source had `new` for the first `old`."""
    source = textwrap.dedent(inspect.getsource(function))
    if old not in source:
        raise LookupError(f"{function.__qualname__} no longer has {old!r}. Bring {Path(__file__).name} up to date.")
    made = {}
    exec(source.replace(old, new, 1), function.__globals__, made)
    original, function.__code__ = function.__code__, made[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


def _claim_soon(admission, _tree):
    admission.due = True


BUGS = {
    "calls are released before the commit": (
        edit,
        Commits.commit,
        "releases, worker.releases = worker.releases, []",
        "worker.release(worker.releases); releases, worker.releases = [], []",
    ),
    "submit is answered before the commit": (
        edit,
        Admission.submit,
        "worker.commits.tickets.append((ticket, rows))",
        "worker.answer(ticket)",
    ),
    "the pending record is skipped": (patch.object, GuardedCall, "begin_attempt", StepCall.begin_attempt),
    "a pending call runs again unasked": (patch.object, GuardedCall, "in_doubt", lambda _: False),
    "a reconciler is asked while its call lives": (patch.object, Living, "follow", lambda *_: False),
    "a begun guarded call is recorded as withdrawn": (patch.object, GuardedCall, "stop", Call.stop),
    "a race is replayed in the order of asking": (
        edit,
        Execution.restore,
        "+= replay.steps",
        "+= sorted(replay.steps, key=lambda step: step.op)",
    ),
    "a recorded failure is not replayed": (
        edit,
        Replay.add,
        "if kind <= DONE:",
        "if kind <= DONE and not (kind == 1 and entry.name):",
    ),
    "a sleep starts over on replay": (
        edit,
        Replay.add,
        "if op < 0:",
        "entry.time *= kind != TIMER\n        if op < 0:",
    ),
    "retry counts start over on replay": (edit, StepCall.resume, "len(retries)", "0"),
    "an output is announced again on replay": (
        edit,
        Journal.once,
        "return entries[0].data",
        "return entries[0].data if name != 'output' else act(op)",
    ),
    "continue_as keeps the idempotency keys": (edit, Execution._continue, "worker.ids.new()", "self.token"),
    "continue_as drops buffered signals": (edit, Execution._continue, "self.deliver(signal)", "pass"),
    "a cancel does not reach children": (patch.object, Child, "stop", lambda _: None),
    "queued calls start after a cancel": (patch.object, Worker, "holds_back", lambda *_: False),
    "a call starts while a cancel passes an unloaded run": (patch.object, Admission, "relay_cancel", _claim_soon),
    "a cancel that races the ending is lost": (edit, batch._sort_inbox, "entry.kind == CANCEL and", "False and"),
    "a run ends before its children": (edit, Execution._move_on, "elif self.open:", "elif False:"),
    "a failure that nobody saw is ignored": (edit, Execution._wind_down, "if self.unseen and", "if False and"),
    "a failed run's memory is stored": (edit, Execution._end, "if self.error is None:", "if True:"),
    "two runs hold one key": (edit, queues.join, "return holder == run", "return True"),
    "an unloaded run forgets its timer": (patch.object, Execution, "wake_time", lambda _: None),
    "a step's concurrency is off by one": (edit, Gate._has_room, ">= self._concurrency", "> self._concurrency"),
    "a repeated stream has no reset": (edit, Call.dispatch, "has(self.notes, PUBLISHED)", "False"),
    "an interrupted tool gets no result": (edit, ToolRunner.run, "in self._uses[self._kept :]:", "in ():"),
    "the limit of model calls is off by one": (
        edit,
        Budget.take_call,
        ": self.max_llm_calls}",
        ": self.max_llm_calls + 1}",
    ),
}


def hunt(bug, seeds):
    """The first seed that shows the bug, and its violation."""
    plant, *arguments = BUGS[bug]
    with plant(*arguments):
        for seed in range(seeds):
            if violation := World(seed).run():
                return seed, violation
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5000, help="how many each bug gets")
    seeds, missed = parser.parse_args().seeds, 0
    print("| planted bug | caught by the check | seed |\n|---|---|---|")
    for bug in BUGS:
        found = hunt(bug, seeds)
        if found and World(found[0]).run():
            sys.exit(f"Seed {found[0]} fails with no bug planted, and so proves nothing: {found[1]}")
        missed += found is None
        print(f"| {bug} | {found[1].check} | {found[0]} |" if found else f"| {bug} | MISSED | |", flush=True)
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())
