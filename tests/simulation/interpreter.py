"""The agents and steps that carry generated programs out, and tell the ledger all that they see."""

import re
from contextvars import ContextVar
from functools import partial

from bide.agents import LlmCallsLimitExceeded
from bide.engine import (
    Agent,
    CallCancelled,
    CallTimeout,
    Cancelled,
    Input,
    KeyChanged,
    KeyCycle,
    NotExecuted,
    Retry,
    RunCancelled,
    RunTimeout,
    WaitTimeout,
    current_call,
    current_context,
    job,
    step,
)
from bide.mailbox import ContinuationNative

from .ledger import Tape
from .machine import pause
from .programs import Call, Child, Marked

ATTEMPTS = 3
LIMIT = 1
"""Of the limited steps' concurrency, and of the narrow agent's."""
MOST_TALLIED = 3

world = None
"""The simulation in progress. Actions and calls cannot be handed it, since their arguments are stored."""
SHIELDED = ContextVar("shielded", default=False)


class Planned(Exception):
    """A failure that the program asked for."""


EXPECTED = (
    *(Planned, CallCancelled, CallTimeout, KeyChanged, KeyCycle, RunCancelled, RunTimeout, WaitTimeout),
    LlmCallsLimitExceeded,
)


def work(site: int, digest: int):
    call, ledger, plan = current_call(), world.ledger, world.sites[site]
    options, key = STEPS[plan.step], call.idempotency_key
    ledger.call_begins(call, site, ATTEMPTS if options.retry else 1)
    if site % 3 == 0 and call._attempt.call.run.row.agent == "llm" and (call.run_id, site) not in ledger.approved:
        ledger.fail("a tool waits for its approval", f"call {site} of {call.run_id}")
    place = (plan.step, call._attempt.call.run.worker)
    ledger.living[key] += 1
    ledger.living[place] += 1
    if options.concurrency and ledger.living[place] > LIMIT:
        ledger.fail("a step keeps to its concurrency", f"call {site} of {call.run_id}")
    try:
        pause()
        fails = call.attempt <= plan.failures and not (site % 3 and ledger.ever_retried(call.run_id))
        # Only a reconciler can find out about an effect whose call then failed.
        if options.guarded and (not fails or (options.reconciler and site % 2)):
            ledger.take_effect(call, site, digest)
        if site % 4 == 0:
            call.publish(site)
        pause(world.clock.now() + plan.seconds)
        if fails:
            raise Planned(site)
        return site
    finally:
        ledger.say(call.run_id, "leaves", site)
        ledger.living[key] -= 1
        ledger.living[place] -= 1


async def work_async(site: int, digest: int):
    return work(site, digest)


def reconcile(site, digest):
    call, ledger = current_call(), world.ledger
    ledger.say(call.run_id, "reconciles", site)
    if ledger.living[call.idempotency_key]:
        ledger.fail("no reconciler is asked while its call lives", f"call {site} of {call.run_id}")
    done = ledger.effects[call.idempotency_key]
    pause()
    if world.faulty and site % 5 == 0:
        raise ConnectionError("The reconciler cannot reach its service.")
    if not done:
        raise NotExecuted
    return site


RETRY = Retry(ATTEMPTS, backoff=1)
STEPS = {
    name: step(work_async if name.endswith("coroutine") else work, name=name, **options)
    for name, options in {
        "plain": {},
        "coroutine": {},
        "retried": {"retry": RETRY},
        "timed": {"retry": RETRY, "timeout": 2},
        "timed_coroutine": {"timeout": 2},
        "reconciled": {"reconciler": reconcile},
        "reconciled_timed": {"reconciler": reconcile, "retry": RETRY, "timeout": 2},
        "reconciled_coroutine": {"reconciler": reconcile, "retry": RETRY, "timeout": 2},
        "once": {"at_most_once": True},
        "once_coroutine": {"at_most_once": True, "timeout": 2},
        "limited": {"concurrency": LIMIT, "retry": RETRY},
        "paced": {"rate": 1},
        "reconciled_limited": {"reconciler": reconcile, "concurrency": LIMIT},
    }.items()
}


def site_in(arguments):
    """Of a call, from the view of its arguments that the journal keeps."""
    return int(re.search(r"\d+", arguments)[0])


class Errand(ContinuationNative):
    def __call__(self, site):
        ctx = current_context()
        for call in world.sites[site].calls:
            world.ledger.asked[ctx.run_id, call.site] = world.ledger.asked[ctx.run_id, site]
            ctx.call(STEPS[call.step], call.site, 0)
        return site


errand = Errand()


class Reader:
    """Carries out one life of a run."""

    def __init__(self, ctx, program, life):
        self.ctx = ctx
        self.program = program
        self.tape = Tape(world.ledger, ctx._run, life)
        self.see = self.tape.see
        self.later = []

    def live(self, life):
        ctx, program = self.ctx, self.program
        last = life + 1 == len(program.lives)
        if ctx.key is not None and last:
            self.see("remembers", program.site, tuple(ctx.memory.get("runs", ())))
            ctx.memory.setdefault("runs", []).append(ctx.run_id)
            ctx.transcript.append(ctx.run_id)
            self.see("transcribes", program.site, len(ctx.transcript))
        self.block(program.lives[life])
        while self.later:
            plan, future = self.later.pop()
            self.outcome(plan, future, future.wait())
        if not last:
            ctx.continue_as((program.site, life + 1))
        self.see("returns", program.site)
        return program.site

    def block(self, statements):
        for verb, site, arguments in statements:
            try:
                getattr(self, verb)(site, *arguments)
            except Cancelled:
                self.see("stopped", site)
                raise
            except Exception as error:
                if not isinstance(error, EXPECTED):
                    world.ledger.fail("actions see only their own errors", f"{error!r} at {site}")
                self.see("raised", site, (type(error), str(error)))
                raise

    def start(self, plan, wait=False):
        ctx, ledger, tape = self.ctx, world.ledger, self.tape
        if isinstance(plan, Child):
            future = ctx.submit(plan.program.agent, (plan.program.site, 0), **plan.options)
            self.see("submitted", plan.site, future.id)
            far = plan.options.get("detach") or (world.shared and plan.program.agent == "spread")
            if not (far or SHIELDED.get()):
                ledger.reached_by[future.id] = ctx.run_id
            return future
        if not isinstance(plan, Call | Marked):
            return ctx.signal("raced")
        tape.ask(plan.site, SHIELDED.get())
        begin = ctx.call if wait else ctx.start
        if isinstance(plan, Marked):
            return begin(errand, plan.site)
        return begin(STEPS[plan.step], plan.site, tape.digest if "dependent" in world.features else 0)

    def value(self, plan, future, value):
        if isinstance(plan, Child):
            self.see("child gave", plan.site, (future.id, "succeeded"))
            if plan.program.agent not in ("actions", "llm") and value != plan.program.site:
                world.ledger.fail("each call gets its own result", f"child {plan.site} gave {value!r}")
        elif isinstance(plan, Call | Marked):
            self.see("call gave", plan.site)
            if value != plan.site:
                world.ledger.fail("each call gets its own result", f"call {plan.site} gave {value!r}")
        else:
            self.see("raced", plan.site, value)

    def outcome(self, plan, future, outcome):
        error = outcome.error
        if outcome.ok:
            self.value(plan, future, outcome.value)
        elif isinstance(plan, Call) and isinstance(error, CallCancelled):
            self.see("withdrawn", plan.site)
        elif isinstance(plan, Child) and future.done() and not plan.options.get("detach"):
            self.see("child gave", plan.site, (future.id, "cancelled or failed"))
        else:
            self.see("failed", plan.site, (type(error), str(error)))

    # The statements.

    def wait(self, _site, plan, seconds):
        if seconds is None and isinstance(plan, Call | Marked):
            self.value(plan, None, self.start(plan, wait=True))
        else:
            future = self.start(plan)
            self.value(plan, future, future.result(seconds))

    def leave(self, site, plan, how):
        future = self.start(plan)
        if how == "forget":
            self.see("forgets", plan.site)
            return
        if how == "cancel":
            self.see("cancels", site, future.cancel())
        self.later.append((plan, future))

    def look(self, site):
        ctx = self.ctx
        done = [future.done() for _, future in self.later]
        self.see("looks", site, (done, ctx.now(), ctx.uuid(), ctx.random.random()))

    def group(self, site, how, plans, seconds):
        futures = [self.start(plan) for plan in plans]
        group = self.ctx.combine(futures)
        if how == "results":
            for each in zip(plans, futures, group.results(seconds), strict=True):
                self.value(*each)
        elif how == "await_all":
            for each in zip(plans, futures, group.await_all(seconds), strict=True):
                self.outcome(*each)
        else:
            for future in [group.first(seconds)] if how == "first" else group.as_completed(seconds):
                self.outcome(plans[futures.index(future)], future, future.wait())
            self.see("settled", site, [future.done() for future in futures])

    def map(self, _site, calls, limit):
        def sites():
            for call in calls:
                self.tape.ask(call.site, SHIELDED.get())
                yield call.site

        for site, outcome in self.ctx.map(partial(STEPS["plain"], digest=0), sites(), limit):
            self.outcome(world.sites[site], None, outcome)

    def receive(self, site, seconds):
        self.see("received", site, self.ctx.receive("queued", seconds))

    def send(self, site):
        ctx = self.ctx
        ctx.send(self.tape.run.row.parent or ctx.run_id, "raced", (ctx.run_id, site, self.tape.retries))

    def sleep(self, site, seconds):
        ledger, clock = world.ledger, world.clock
        # So that the timer is set in this turn, and its deadline is known.
        self.tape.run.worker.budget += 1 - min(0, self.tape.run.worker.budget)
        self.see("sleeps", site, seconds)
        self.ctx.sleep(seconds)
        due = ledger.sleeping.get((self.ctx.run_id, site), 0)
        if self.see("woke", site) and clock.now() < due - 1e-6 and not ledger.ever_retried(self.ctx.run_id):
            ledger.fail("a sleep ends at its deadline", f"sleep {site} ended early")

    def fail(self, site):
        if self.ctx.random.random() < 0.5:
            raise Planned(site)

    def attempt(self, site, statements):
        try:
            self.block(statements)
        except EXPECTED:
            self.see("caught", site)

    def shield(self, _site, statements):
        token = SHIELDED.set(True)
        try:
            with self.ctx.shield():
                self.block(statements)
        finally:
            SHIELDED.reset(token)

    def compensate(self, site, statements, undo):
        try:
            self.block(statements)
        except (Cancelled, *EXPECTED):
            self.shield(site, undo)
            raise

    def emit(self, _site, statements):
        self.ctx.emit(Branch(self, statements))

    def output(self, site):
        self.ctx.output(site)
        self.see("output", site)

    def tally(self, site):
        self.see("tallied", site, self.ctx.tally({"n": 1}, {"n": MOST_TALLIED}))


class Branch:
    def __init__(self, reader, statements):
        self.reader = reader
        self.statements = statements


def interpret(ctx, place: list[int]):
    site, life = place
    # A child inherits its parent's variables, and not its shield.
    SHIELDED.set(False)
    return Reader(ctx, world.sites[site], life).live(life)


actions = Agent("actions")
actions.action(Input)(lambda ctx, event: interpret(ctx, event.value))
actions.action(Branch)(lambda _, event: event.reader.block(event.statements))

plain = job(interpret, name="job")
AGENTS = [actions, plain, job(interpret, name="narrow", concurrency=LIMIT), job(interpret, name="spread", spread=True)]
