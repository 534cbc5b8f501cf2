"""Sub-agents, as their parent sees them."""

from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..durable.fingerprint import digest_arguments
from ..durable.queues import gate_of
from ..durable.records import CANCEL, CHILD, CLEAR, CLOSED, ERROR, OK, Entry, RunRow, Setup, pack_setup
from ..durable.replay import has, outcome_of
from ..mailbox import ContinuationNative, Work
from .arguments import summarize
from .definitions import Definition, encode_input
from .errors import KeyCycle
from .futures import RunFuture
from .operations import Operation
from .telemetry import current_trace

if TYPE_CHECKING:
    from .execution import Execution
    from .tasks import Task

_NO_CONTEXT = Context()


class Child(Operation, RunFuture[Any]):
    __slots__ = ("detached", "gate", "id", "setup")

    def __init__(
        self,
        run: "Execution",
        agent: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        key: str | None = None,
        timeout: float | None = None,
        detach: bool = False,
    ) -> None:
        input = encode_input(agent, args, kwargs)
        name = f"submit {agent}"
        # Refused before it has a number, unless an earlier engine did know the agent.
        definition = run.worker.agents.get(agent) or (None if _is_next(run, name) else run.worker.definition(agent))
        Operation.__init__(self, run, name, digest_arguments(args, kwargs, (key, detach)), summarize(args, kwargs))
        self.detached = detach
        self.gate = None if key is None else gate_of(agent, key)
        self.setup = setup = self._setup(timeout)
        if not self.notes and (spare := self.spare()):
            self.note(CHILD, spare[0].data)
        if self.notes:
            self.id = self.notes[0].data.decode()
        elif definition is None:
            raise run.halt(f"it starts the agent {agent}, which this engine was not given.", self.op)
        else:
            self.id = run.worker.ids.new()
            self.note(CHILD, self.id.encode())
            self._create(definition, input, key, setup)
        if detach:
            self.excused = self.shielded = True
            run.detached()[self.id] = self
            if run.replay is not None and self.id in run.replay.unclaimed:
                self.ended(run.replay.unclaimed.pop(self.id))
                return
        self.start()

    def ended(self, news: Entry) -> None:
        """A detached child has."""
        self.settle(OK if news.name == "succeeded" else ERROR, news.data)

    @property
    def lingers(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not self.detached

    def _setup(self, timeout: float | None) -> Setup:
        setup = self.run.heritage
        if self.detached:
            setup = Setup(timeout, setup.root_key, detached=True)
        elif timeout is not None:
            setup = replace(setup, timeout=timeout)
        return setup if self.run.span is None else replace(setup, trace=current_trace())

    def _create(self, definition: Definition, input: bytes, key: str | None, setup: Setup) -> None:
        run = self.run
        own, tree = run.row, run.tree
        packed = pack_setup(setup)
        row = RunRow(
            self.id,
            definition.name,
            input,
            self.notes[0].at,
            own.root,
            own.top,
            own.id,
            self.op,
            own.priority,
            packed,
            key,
        )
        if self.detached:
            row.root, row.top = self.id, None
        elif definition.spread and run.worker.shared:
            row.root, row.top = self.id, tree.top
        run.worker.admission.add_child(row, definition, setup, run, copy_context())

    def launch(self) -> None:
        outcome = None if self.run.replay is None else outcome_of(self.spare())
        if outcome is None or has(self.notes, CLEAR):
            return
        if outcome.kind == OK or self.cancelling:
            self.run.deliver(Entry(outcome.kind, self.op, self.run.clock.now(), outcome.data))
        else:
            self.note(CLEAR)
            self.run.worker.batch.revived.append((self.id, self.op, pack_setup(self.setup)))
            self.run.worker.admission.due = True

    def release(self) -> None:
        if self.detached:
            self.run.detached().pop(self.id, None)

    def stop(self) -> None:
        # The child ends in its own time, and its real outcome settles this.
        if self.note_once(CLOSED):
            run = self.run
            if self.id not in run.worker.loaded:
                run.worker.admission.relay_cancel(run.tree)
            run.worker.send(self.id, Entry(CANCEL, 0, run.clock.now()))

    def park(self, task: "Task", timer: Operation | None) -> None:
        if timer is None:
            self.refuse_endless_wait()
        park_for_child(self, task, timer)

    def refuse_endless_wait(self) -> None:
        """The store finds the cycles of other children, but cannot know that a detached one is waited for."""
        ends = self.order or self.cancelling or (self.run.stopping and not self.run.enter().shields)
        if self.detached and self.gate and self.gate == self.run.heritage.under and not ends:
            raise KeyCycle(
                f"The wait for {self} would never end: that needs a key which is held until this run ends. Do not "
                "wait for it, or give it another key."
            )


def park_for_child(wait: Operation, task: "Task", timer: Operation | None) -> None:
    work = _Await(await_sub_agent, (task, wait, timer), {}, _NO_CONTEXT)
    wait.run.worker.boundary.execute(work, 0, wait.run.tree)
    if work.error is not None:
        raise work.error


def _is_next(run: "Execution", name: str) -> bool:
    entries = run.replay and run.replay.records.get(run.ops + 1)
    return bool(entries and entries[0].name == name)


def heritage_of(row: RunRow, setup: Setup) -> Setup:
    """The setup that a run's children start from."""
    if row.key is None and setup.timeout is None and not setup.detached:
        return setup
    return Setup(
        root_key=row.key if row.parent is None else setup.root_key,
        under=setup.under if row.key is None else gate_of(row.agent, row.key),
        shared=setup.shared,
    )


class AwaitSubAgent(ContinuationNative):
    """Marked, so it yields the parent's continuation, and the child can have the worker that it would hold."""

    __slots__ = ()

    def __call__(self, task: "Task", wait: Operation, timer: Operation | None) -> None:
        Operation.park(wait, task, timer)


await_sub_agent = AwaitSubAgent()


class _Await(Work):
    error: BaseException | None = None

    def finish(self, value: Any, error: BaseException | None) -> None:
        self.error = error
