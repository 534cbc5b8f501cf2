"""Reading a tree's events as they happen."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ..durable import codec, failures, queries
from ..durable.database import Database
from ..durable.records import FINISHED, Event
from .access import Access
from .errors import EngineClosed, WrongPlace
from .lookups import raise_if_blocked, summary_of

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .handles import Run

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RunEvent:
    offset: int
    """Its place in the tree's log. Pass the last one seen as `after` to go on from there."""
    run_id: str
    agent: str
    kind: str
    """started, succeeded, failed, cancelled, output, published, reset, or a publisher's own."""
    data: Any
    record: int = 0
    """The operation that made it. A "reset" withdraws the earlier events of its run and record."""


class Events(Generic[R_co]):
    """An iterator, for `for` and `async for`. It reads from the store, so a slow reader slows nothing."""

    def __init__(self, run: "Run[R_co]", access: Access, after: int, follow: bool) -> None:
        self.run = run
        self._access = access
        self._after = after
        self._follow = follow
        self._top: str | None = None
        self._ready: deque[tuple[int, Event]] = deque()
        self._over = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> RunEvent:
        while not self._ready:
            if self._over:
                raise StopIteration
            if not self._follow:
                self._keep(self._access.read(self._fetch))
                continue
            self._top = self._top or self._access.read(summary_of, self.run.id).top
            self._keep(self._access.wait(self._top, self._look, None, events=True))
        return self._pop()

    async def __anext__(self) -> RunEvent:
        import asyncio

        while not self._ready:
            if self._over:
                raise StopAsyncIteration
            self._top = self._top or (await asyncio.to_thread(self._access.read, summary_of, self.run.id)).top
            self._keep(await self._access.await_(self._top, self._look, None, events=True))
        return self._pop()

    def _look(self, _first: bool) -> "_Found | None":
        return self._access.read(self._fetch)

    def _keep(self, found: "_Found | None") -> None:
        # Only here does the reader move on, so that a wait which is cancelled loses nothing.
        assert found is not None
        events, self._after, self._over = found
        self._ready += events

    def _fetch(self, db: Database) -> "_Found | None":
        row = summary_of(db, self.run.id)
        after = self._after
        events: list[tuple[int, Event]] = []
        if row.top == row.id and after < queries.FIRST_OFFSET and row.started is not None:
            events.append((queries.FIRST_OFFSET, Event(row.id, row.agent, "started")))
        events += queries.events(db, row.top, after)
        if events:
            after = events[-1][0]
            if row.top != row.id:
                below = queries.descendants(db, row.id, row.top)
                events = [item for item in events if item[1].run in below]
            return events, after, False
        if row.status not in FINISHED:
            if not self._follow:
                return [], after, True
            raise_if_blocked(db, row)
            return None
        if row.top == row.id and after < (last := queries.last_offset(db, row.id) + 1):
            events.append((last, Event(row.id, row.agent, row.status, queries.value(db, row.id, "result") or b"")))
        return events, after, True

    def _pop(self) -> RunEvent:
        offset, event = self._ready.popleft()
        decode = failures.decode_error if event.kind in ("failed", "cancelled") else codec.decode
        return RunEvent(
            offset, event.run, event.agent, event.kind, decode(event.data) if event.data else None, event.op
        )


_Found = tuple[list[tuple[int, Event]], int, bool]


class Stream(Generic[R_co]):
    """A run that is tied to its reader. The events end with the run's error, if it has one."""

    def __init__(self, submit: "Callable[[], Run[R_co]]") -> None:
        self._submit = submit
        self._events: Events[R_co] | None = None

    @property
    def run(self) -> "Run[R_co]":
        return self._entered().run

    def _entered(self) -> Events[R_co]:
        if self._events is None:
            raise WrongPlace("A stream starts when it is entered: `with engine.stream(...) as events:`.")
        return self._events

    def __enter__(self) -> Self:
        self._events = self._submit().events()
        return self

    def __exit__(self, *_: object) -> None:
        # Closing the engine is no cancel, and the run goes on in the next.
        with contextlib.suppress(EngineClosed):
            if self._events is not None:
                self.run.cancel()

    async def __aenter__(self) -> Self:
        import asyncio

        entering = _start(self.__enter__)
        try:
            return await asyncio.shield(asyncio.wrap_future(entering))
        except asyncio.CancelledError:
            entering.add_done_callback(lambda _: _start(self.__exit__))
            raise

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.shield(asyncio.wrap_future(_start(self.__exit__)))

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> RunEvent:
        event = next(self._entered(), None)
        if event is None:
            self.run.result()
            raise StopIteration
        return event

    async def __anext__(self) -> RunEvent:
        event = await anext(self._entered(), None)
        if event is None:
            await self.run.aresult()
            raise StopAsyncIteration
        return event


def _start(fn: Callable[[], T]) -> "Future[T]":
    """Runs `fn` on a thread that starts now, since a task that is being cancelled may never get to wait."""
    from concurrent.futures import Future
    from contextvars import copy_context

    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="bide-stream").start()
    return future
