"""Submitting and steering runs, without executing any."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

from ..durable import codec, copying, fingerprint, keys, pruning, queries, queues
from ..durable.database import Location
from ..durable.records import RunRow, Setup, Status, pack_setup
from ..mailbox import Clock
from . import checks, schedules
from .access import Access, in_thread
from .checks import Duration
from .context import Context
from .definitions import Agent, Definition, encode_input, name_of_agent
from .errors import InvalidArgument, RunConflict, WrongType
from .events import Stream
from .handles import Run
from .ids import Ids
from .lookups import summary_of
from .schedules import Schedule
from .submissions import ROWS_AT_ONCE, Submissions
from .telemetry import current_trace
from .watchers import Cell

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

Stored = tuple[dict[str, Cell], dict[str, str]]
"""By id: where results will be left, and what differs for each run whose id was taken."""


class ManyOptions(TypedDict, total=False):
    key: str | None
    timeout: Duration | None
    delay: Duration | None
    priority: int


class SubmitOptions(ManyOptions, total=False):
    id: str | None


@dataclass(frozen=True)
class Stats:
    runs: dict[Status, int]
    """How many in the store have each status."""
    workers: int
    loaded: int = 0
    """Runs in this engine's memory. This and the rest are 0 from a Client."""
    pool_size: int = 0
    pool_busy: int = 0
    pool_queued: int = 0
    pool_dispatches: int = 0
    commits: int = 0
    commit_seconds: float = 0.0


class Client:
    """Drives a store that an engine, here or in another process, works on. Safe from any thread."""

    _clock: Clock = Clock()

    def __init__(self, store: Location, *, create: bool = True, read_only: bool = False) -> None:
        self._access = Access(store, "read" if read_only else "create" if create else "write", self._clock)
        self._ids = Ids(self._clock)
        self._submissions = Submissions(self._access)

    def close(self) -> None:
        self._access.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        import asyncio

        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @overload
    def submit(self, agent: Callable[[Context, *Ts], R], /, *args: *Ts, **options: Unpack[SubmitOptions]) -> Run[R]: ...
    @overload
    def submit(self, agent: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs) -> Run[R]: ...
    @overload
    def submit(self, agent: Agent, value: Any = None, /, **options: Unpack[SubmitOptions]) -> Run[list[Any]]: ...
    @overload
    def submit(self, agent: str, /, *args: Any, **kwargs: Any) -> Run[Any]: ...
    def submit(self, agent: Any, /, *args: Any, **kwargs: Any) -> Run[Any]:
        """Starts a run, and returns once it is on disk. Keywords other than the options go to the job."""
        rows = self._one_row(agent, args, kwargs)
        return self._runs(rows, *self._store(rows))[0]

    @overload
    async def asubmit(
        self, agent: Callable[[Context, *Ts], R], /, *args: *Ts, **options: Unpack[SubmitOptions]
    ) -> Run[R]: ...
    @overload
    async def asubmit(
        self, agent: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Run[R]: ...
    @overload
    async def asubmit(self, agent: Agent | str, /, *args: Any, **kwargs: Any) -> Run[Any]: ...
    async def asubmit(self, agent: Any, /, *args: Any, **kwargs: Any) -> Run[Any]:
        rows = self._one_row(agent, args, kwargs)
        return self._runs(rows, *await self._astore(rows))[0]

    def submit_many(
        self,
        agent: Callable[[Context, T], R] | Agent | str,
        inputs: Iterable[T],
        /,
        *,
        ids: Iterable[str] | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Run[R]]:
        """A run for each input, which is the job's one argument. A bad input refuses them all.

        A conflicting id raises RunConflict once all the others have been submitted.
        """
        if unknown := options.keys() - ManyOptions.__optional_keys__:
            raise WrongType(f"submit_many has no option {min(unknown)!r}.")
        if isinstance(inputs, str | bytes) or isinstance(ids, str):
            raise WrongType("submit_many takes lists of inputs and ids, and would make a run of each character.")
        arguments = [(value,) for value in inputs]
        names = [None] * len(arguments) if ids is None else list(ids)
        if len(names) != len(arguments):
            raise InvalidArgument(f"submit_many was given {len(arguments)} inputs and {len(names)} ids.")
        rows = self._rows(agent, arguments, {}, dict(options), names)
        stored: Stored = {}, {}
        for start in range(0, len(rows), ROWS_AT_ONCE):
            cells, conflicts = self._store(rows[start : start + ROWS_AT_ONCE])
            stored[0].update(cells)
            stored[1].update(conflicts)
        return self._runs(rows, *stored)

    def _one_row(self, agent: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[RunRow]:
        options = {name: kwargs.pop(name) for name in SubmitOptions.__optional_keys__ & kwargs.keys()} if kwargs else {}
        return self._rows(agent, [args], kwargs, options, [options.get("id")])

    def _rows(
        self,
        agent: object,
        arguments: list[tuple[Any, ...]],
        kwargs: dict[str, Any],
        options: dict[str, Any],
        ids: Sequence[str | None],
    ) -> list[RunRow]:
        self._access.check_writable()
        name = self._check_input(agent, arguments[:1], kwargs, options)
        now = self._clock.now()
        key, wake, priority, timeout = None, None, 0, None
        if options:
            key = None if options.get("key") is None else checks.identifier(options["key"], "A key")
            delay = checks.optional_seconds(options.get("delay"), "delay")
            wake = now + delay if delay else None
            priority = checks.integer(options.get("priority", 0), "priority", least=-(1 << 62))
            timeout = checks.optional_seconds(options.get("timeout"), "timeout")
        setup = pack_setup(Setup(timeout, trace=current_trace()))
        rows: list[RunRow] = []
        for args, chosen in zip(arguments, ids, strict=True):
            id = self._ids.new()
            row = RunRow(id, name, encode_input(name, args, kwargs), now, id, None, None, 0, priority, setup, key)
            row.wake = wake
            if chosen is not None:
                row.id = row.root = checks.identifier(chosen, "A run's id")
                row.token, row.digest = id, fingerprint.digest([list(args), kwargs])
            rows.append(row)
        return rows

    def _runs(self, rows: list[RunRow], cells: dict[str, Cell], conflicts: dict[str, str]) -> list[Run[Any]]:
        for id, difference in conflicts.items():
            others = f" {len(rows) - len(conflicts)} of the {len(rows)} runs were submitted." if len(rows) > 1 else ""
            raise RunConflict(
                f"The id {id!r} belongs to a run with {difference}, which is untouched. Use a new id.{others}"
            )
        return [Run(self._access, row.id, row.agent, cells.get(row.id)) for row in rows]

    def _check_input(
        self, agent: object, arguments: list[tuple[Any, ...]], kwargs: dict[str, Any], options: Iterable[str]
    ) -> str:
        name = name_of_agent(agent)
        definition = self._definition(name) or agent
        if isinstance(definition, Definition):
            for args in arguments:
                definition.check_input(args, kwargs, options)
        return name

    def _definition(self, name: str) -> Definition | None:
        return None

    def _store(self, rows: list[RunRow]) -> Stored:
        return {}, self._submissions.store(rows)

    async def _astore(self, rows: list[RunRow]) -> Stored:
        return {}, await self._submissions.astore(rows)

    @overload
    def stream(
        self, agent: Callable[[Context, *Ts], R], /, *args: *Ts, **options: Unpack[SubmitOptions]
    ) -> Stream[R]: ...
    @overload
    def stream(self, agent: Agent | str, /, *args: Any, **kwargs: Any) -> Stream[Any]: ...
    def stream(self, agent: Any, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """`submit`, as a context manager over the run's events. Leaving before the end cancels the run."""
        return Stream(partial(self.submit, agent, *args, **kwargs))

    def get(self, id: str) -> Run[Any]:
        """Raises UnknownRun."""
        row = self._access.read(summary_of, checks.identifier(id, "A run's id"))
        return Run(self._access, row.id, row.agent, listed=row)

    def runs(
        self,
        *,
        status: Status | str | None = None,
        agent: Definition | str | None = None,
        key: str | None = None,
        parent: str | None = None,
        top_level: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[Run[Any]]:
        """Runs, sub-agents included, newest first. For the next page, pass the last one's id as `before`."""
        if status is not None and status not in tuple(Status):
            raise InvalidArgument(f"{status!r} is not a status. They are {', '.join(Status)}.")
        given = {"status": status, "agent": agent and name_of_agent(agent), "key": key, "parent": parent}
        equal = {name: checks.identifier(value, name) for name, value in given.items() if value is not None}
        seq = None if before is None else self._access.read(summary_of, checks.identifier(before, "before")).seq
        rows = self._access.read(queries.summaries, equal, top_level, seq, checks.optional_integer(limit, "limit"))
        return [Run(self._access, row.id, row.agent, listed=row) for row in rows]

    def send(self, run_id: str, name: str, value: Any = None, *, id: str | None = None) -> bool:
        return self.get(run_id).send(name, value, id=id)

    def cancel(self, run_id: str) -> bool:
        return self.get(run_id).cancel()

    def memory(self, agent: Definition | str, key: str) -> dict[Any, Any]:
        """A copy of the key's memory, as its last successful run left it."""
        memory = self._access.read(keys.look, _gate(agent, key), False).memory
        return codec.decode(memory) if memory else {}

    def transcript(self, agent: Definition | str, key: str) -> list[Any]:
        return [codec.decode(data) for data in self._access.read(keys.look, _gate(agent, key), True).transcript]

    def forget(self, agent: Definition | str, key: str) -> bool:
        """Erases the key's memory and transcript, and says whether it held any. Journals stay until pruned."""
        return self._access.write(keys.forget, _gate(agent, key))

    def schedule(
        self, agent: Definition | str, cron: str, /, *args: Any, name: str | None = None, tz: str | tzinfo = "UTC"
    ) -> Schedule:
        """Submits the agent at each tick from now on. Replaces a schedule of this name, by default the agent's."""
        options = [option for option, given in (("name", name is not None), ("tz", tz != "UTC")) if given]
        agent = self._check_input(agent, [args], {}, options)
        label = agent if name is None else checks.name(name, "A schedule's name")
        zone: Any = "UTC" if tz is UTC else getattr(tz, "key", tz)
        due = schedules.tick(cron, zone, self._clock.now())
        if due is None:
            raise InvalidArgument(f"The cron line {cron!r} never fires.")
        self._access.write(schedules.put, label, agent, cron, zone, due, encode_input(agent, args, {}))
        return next(schedule for schedule in self.schedules() if schedule.name == label)

    def unschedule(self, name: str) -> bool:
        return self._access.write(schedules.remove, checks.name(name, "A schedule's name"))

    def schedules(self) -> list[Schedule]:
        return self._access.read(schedules.listing)

    def prune(self, older_than: Duration) -> int:
        """Deletes the trees that wholly ended at least this long ago, and returns the number of runs in them."""
        before = self._clock.now() - checks.seconds(older_than, "older_than")
        self._access.check_writable()
        return pruning.prune(self._access.db, before)

    def backup(self, path: Location) -> int:
        """Writes one moment of the store to a new SQLite file, while engines go on. Returns the number of runs."""
        with contextlib.closing(self._access.db.another()) as db:
            return copying.backup(db, path)

    def copy_to(self, store: Location) -> int:
        """Copies a store that no engine is using into an empty one of either kind. Returns the number of runs."""
        with contextlib.closing(self._access.db.another()) as db:
            return copying.copy(db, store)

    def stats(self) -> Stats:
        counts = self._access.read(queries.counts)
        return Stats({status: counts.get(status, 0) for status in Status}, self._access.read(queries.workers))

    abackup = in_thread(backup)
    acancel = in_thread(cancel)
    aclose = in_thread(close)
    acopy_to = in_thread(copy_to)
    aforget = in_thread(forget)
    aget = in_thread(get)
    amemory = in_thread(memory)
    aprune = in_thread(prune)
    aruns = in_thread(runs)
    aschedule = in_thread(schedule)
    aschedules = in_thread(schedules)
    asend = in_thread(send)
    astats = in_thread(stats)
    asubmit_many = in_thread(submit_many)
    atranscript = in_thread(transcript)
    aunschedule = in_thread(unschedule)


def _gate(agent: Definition | str, key: str) -> str:
    return queues.gate_of(name_of_agent(agent), checks.identifier(key, "A key"))
