"""A run, as seen from outside."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from ..durable import codec, commands, failures, queries
from ..durable.database import Database
from ..durable.queries import Summary
from ..durable.records import CANCEL, CLEAR, ERROR, FINISHED, OK, WAKE, WRITTEN, Entry, Status
from ..durable.replay import Replay, describe
from . import checks, signals
from .access import Access, check_may_block, in_thread
from .checks import Duration
from .errors import Failed, InvalidArgument, NotExecuted, RunCancelled, UnknownRun, WaitTimeout, WrongType
from .events import Events
from .history import History, Record
from .lookups import raise_if_blocked, summary_of, unknown_run
from .requests import Request, open_requests
from .watchers import Cell
from .written import Written

R_co = TypeVar("R_co", covariant=True)
Ending = tuple[str, bytes | None]

CHILD_VERDICT_SECONDS = 0.25


@dataclass(frozen=True)
class RunInfo:
    """A run's row at one moment."""

    id: str
    agent: str
    status: Status
    key: str | None
    parent: str | None
    priority: int
    created: datetime
    started: datetime | None
    finished: datetime | None
    reason: str | None
    """Why it is blocked."""


class Run(Generic[R_co]):
    """A handle, good on any thread. Dropping it does nothing to the run."""

    __slots__ = ("_access", "_cell", "_listed", "agent", "id")

    def __init__(
        self, access: Access, id: str, agent: str, cell: Cell | None = None, listed: Summary | None = None
    ) -> None:
        self._access = access
        self.id = id
        self.agent = agent
        self._cell = cell
        self._listed = listed

    @property
    def status(self) -> Status:
        """Read from the store each time."""
        return Status(self._access.read(summary_of, self.id).status)

    @property
    def key(self) -> str | None:
        return (self._listed or self._access.read(summary_of, self.id)).key

    @property
    def parent(self) -> str | None:
        return (self._listed or self._access.read(summary_of, self.id)).parent

    @property
    def reason(self) -> str | None:
        """Why it is blocked."""
        return self.info().reason

    def info(self, fresh: bool = True) -> RunInfo:
        """The run's row. With `fresh=False`, a run from `get` or `runs` answers as of then, without a read."""
        row = (not fresh and self._listed) or self._access.read(summary_of, self.id)
        created = datetime.fromtimestamp(row.created, UTC)
        started, finished = (datetime.fromtimestamp(at, UTC) if at else None for at in (row.started, row.finished))
        reason = row.reason if row.status == "blocked" else None
        return RunInfo(
            row.id, row.agent, Status(row.status), row.key, row.parent, row.priority, created, started, finished, reason
        )

    def input(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that it was submitted with, or last continued with, by position and by name."""
        data = self._access.read(queries.value, self.id, "input")
        if data is None:
            raise unknown_run(self.id)
        args, kwargs = codec.decode(data)
        return tuple(args), kwargs

    def result(self, timeout: Duration | None = None) -> R_co:
        """Waits for the result, or raises the run's error, RunBlocked, WaitTimeout or EngineClosed."""
        seconds = checks.optional_seconds(timeout, "timeout")
        check_may_block(self.id)
        known = self._cell and self._cell.result
        return self._unpack(("succeeded", known) if known else self._access.wait(self.id, self._look, seconds))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        seconds = checks.optional_seconds(timeout, "timeout")
        known = self._cell and self._cell.result
        if known:
            return self._unpack(("succeeded", known))
        return self._unpack(await self._access.await_(self.id, self._look, seconds, glance=self._glance))

    def _glance(self, first: bool) -> Ending | None:
        cell = self._cell
        tracked = cell is not None and cell.tracked
        if cell is not None and cell.result is not None:
            return "succeeded", cell.result
        return None if first and tracked else NotImplemented

    def _look(self, first: bool) -> Ending | None:
        tracked = self._cell is not None and self._cell.tracked
        if (found := self._glance(first)) is not NotImplemented:
            return found
        try:
            return self._access.read(_ending, self.id)
        except UnknownRun:
            if tracked:
                # Pruned between its last commit and the worker's filling the cell, which rings again.
                return None
            raise

    def _unpack(self, ending: Ending | None) -> Any:
        if ending is None:
            raise WaitTimeout(f"The wait for the run {self.id} timed out. The run goes on.")
        status, data = ending
        if data is None:
            raise RunCancelled(f"Run {self.id} of {self.agent} was cancelled.")
        if status == "succeeded":
            return codec.decode(data)
        raise failures.decode_error(data)

    def cancel(self) -> bool:
        """Stores a cancel for the run and its descendants. True if that is in time, so that it ends as cancelled."""
        access = self._access
        in_time, row = access.write(_cancel, self.id, access.clock.now())
        if in_time and access.worker is not None:
            access.worker.nudge(cancelled_tree=row.root)
        if in_time and row.parent is not None:
            # A child that was just then ending has given its parent the result, and no cancel takes that back.
            deadline = time.monotonic() + CHILD_VERDICT_SECONDS
            while access.read(commands.has_mail, self.id) and time.monotonic() < deadline:
                time.sleep(0.001)
            return self.status not in (Status.SUCCEEDED, Status.FAILED)
        return in_time

    def send(self, name: str, value: Any = None, *, id: str | None = None) -> bool:
        """Stores a signal. False if the run has ended, or has had a signal with this `id`."""
        return signals.send(self._access, self.id, name, value, id)

    def retry(self) -> "Run[R_co]":
        """Has a failed run go on from the call that failed it, or gives a blocked one another try."""
        self._access.write(_retry, self.id, self._access.clock.now())
        return self

    def resolve(self, answer: Any, *, record: int | None = None) -> None:
        """Settles a call whose outcome is unknown, as a reconciler would.

        The answer is the call's result, `NotExecuted` to have it run, or `Failed(error)`. `record` says which
        call, where there are several.
        """
        if answer is NotExecuted or isinstance(answer, NotExecuted):
            kind, data = CLEAR, b""
        elif isinstance(answer, Failed):
            kind, data = ERROR, failures.encode_error(answer.error)
        elif isinstance(answer, Written):
            kind, data = WRITTEN, codec.encode([answer.text, answer.is_json])
        elif isinstance(answer, BaseException):
            raise WrongType("To say that the call failed, wrap its error: run.resolve(Failed(error)).")
        else:
            kind, data = OK, codec.encode(answer, "the resolved result")
        self._access.write(_resolve, self.id, record, Entry(kind, 0, self._access.clock.now(), data))

    def history(self) -> list[Record]:
        """What the run has done, and what it waits for."""
        self._access.read(summary_of, self.id)
        return History(self._access.read(queries.pages, self.id)).records()

    def requests(self) -> list[Request]:
        """The approvals and tool results that the run and its descendants are waiting for, oldest first."""
        return self._access.read(open_requests, self._access, self.id)

    def tallies(self) -> dict[str, int]:
        """The counters of the run's tree; see `ctx.tally`."""
        return self._access.read(queries.tallies, self._access.read(summary_of, self.id).top)

    def children(self) -> "list[Run[Any]]":
        """The sub-agents that it has started, oldest first."""
        rows = self._access.read(queries.summaries, {"parent": self.id}, False, None, None)
        # Not in the store's order, where those that had to queue come after the rest of their commit.
        rows.sort(key=lambda row: (row.created, row.id))
        return [Run(self._access, row.id, row.agent, listed=row) for row in rows]

    def events(self, after: int = 0, *, follow: bool = True) -> Events[R_co]:
        """The events of the run and its descendants after an offset, up to its end or, without `follow`, to now."""
        return Events(self, self._access, checks.integer(after, "after", least=0), follow)

    acancel = in_thread(cancel)
    achildren = in_thread(children)
    ahistory = in_thread(history)
    ainfo = in_thread(info)
    ainput = in_thread(input)
    arequests = in_thread(requests)
    aresolve = in_thread(resolve)
    aretry = in_thread(retry)
    asend = in_thread(send)
    atallies = in_thread(tallies)

    async def astatus(self) -> Status:
        return (await self.ainfo()).status

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.agent}>"


def _ending(db: Database, run: str) -> Ending | None:
    row = summary_of(db, run)
    if row.status in FINISHED:
        return row.status, queries.value(db, run, "result")
    raise_if_blocked(db, row)
    return None


def _cancel(db: Database, run: str, now: float) -> tuple[bool, Summary]:
    return bool(commands.tell(db, run, Entry(CANCEL, 0, now), wake=True)), summary_of(db, run)


def _retry(db: Database, run: str, now: float) -> None:
    commands.lock_status(db, run)
    row = summary_of(db, run)
    if row.status == "blocked":
        commands.tell(db, run, Entry(WAKE, 0, now), wake=True)
    elif row.status != "failed":
        raise InvalidArgument(
            f"Run {run} has the status {row.status}, and only a failed or blocked run can be retried."
        )
    elif row.top != run:
        raise InvalidArgument(f"Run {run} has given its failure to its parent. Retry the top-level run, {row.top}.")
    elif not commands.revive(db, run, now):
        raise InvalidArgument(f"Run {run} is being pruned.")


def _resolve(db: Database, run: str, record: int | None, answer: Entry) -> None:
    commands.lock_status(db, run)
    row = summary_of(db, run)
    unknown = {} if row.status in FINISHED else Replay(queries.pages(db, run)).unknown()
    if not unknown:
        below = row.status not in FINISHED and queries.blocked_under(db, row)
        hint = f" Its descendant {below[0]} is blocked." if below and below[0] != run else ""
        raise InvalidArgument(f"Run {run} is {row.status}, and has no call whose outcome is unknown.{hint}")
    if record is None and len(unknown) == 1:
        [record] = unknown
    if record not in unknown:
        calls = "; ".join(f"{op}: {describe(entry.name, entry.text)}" for op, entry in unknown.items())
        raise InvalidArgument(f"Say which record of run {run} to resolve. Those with an unknown outcome are {calls}.")
    asked = unknown[record]
    entry = Entry(answer.kind, asked.op, answer.at, answer.data, asked.name, asked.digest, asked.text)
    if not commands.tell(db, run, entry, once=f"r{asked.op}@{asked.at!r}/{asked.time:g}", wake=True):
        raise InvalidArgument(f"Record {record} of run {run} has been resolved already.")
