"""A caller's way to the store: reading, writing, and waiting for something to appear there."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ..durable import queries
from ..durable.database import Access as Mode
from ..durable.database import Database, Location, connect
from ..durable.errors import StoreError
from ..mailbox import Clock, current_role
from .errors import EngineClosed, WrongPlace
from .lookout import Lookout
from .watchers import Watchers

if TYPE_CHECKING:
    import asyncio

    from .worker import Worker

P = ParamSpec("P")
T = TypeVar("T")
Glance = Callable[[bool], T | None]
"""Returns NotImplemented where only the store can say."""

FIRST_POLL_SECONDS = 0.001
LAST_POLL_SECONDS = 0.02
"""A wait polls for itself at first, which is quickest, and from this pause on leaves it to the lookout."""
UNRUNG_SECONDS = 5.0
SIGNAL_SECONDS = 0.25
"""The system may hand a signal to any thread, and its handler then runs only once the main thread wakes."""

_INSTEAD = {
    "mailbox": "in an action, where it would stop every run. Use ctx.submit(agent, ...).result()",
    "pool": "inside a call, where it would hold a thread that the run may need. Have the action use ctx.submit",
    "lane": "in an `async def` call, where it would stop all the others. Use `await run.aresult()` or ctx.submit",
}


class Access:
    def __init__(self, location: Location, mode: Mode, clock: Clock) -> None:
        self.db = connect(location, mode)
        self.clock = clock
        self.watchers = Watchers()
        self.lookout = Lookout(self.watchers, partial(self.read, queries.marks))
        self.worker: Worker | None = None
        """Set while an engine in this process works on the store."""
        self.expects_worker = False
        self.closed = False
        self._location = self.db.location
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has none of the threads and must leave everything alone."""
        return self._pid != os.getpid()

    def read(self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return self.db.read(partial(query, self.db, *args, **kwargs))
        except StoreError:
            if not self.closed:
                raise
        # A handle stays good for looking after its engine has closed.
        with contextlib.closing(connect(self._location, "read")) as db:
            return db.read(partial(query, db, *args, **kwargs))

    def write(self, command: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.check_writable()
        try:
            result = self.db.write(partial(command, self.db, *args, **kwargs))
        except StoreError:
            # It may have been closed meanwhile.
            self.check_writable()
            raise
        if self.worker is not None:
            self.worker.nudge()
        return result

    def check_writable(self) -> None:
        if current_role() == "mailbox":
            raise WrongPlace(
                "An action cannot write through an Engine or a Client, since replay would do it again. Use "
                "ctx.submit or ctx.send, or do it inside ctx.call."
            )
        if self.closed:
            raise EngineClosed("This engine or client is closed. Open the store again.")

    def close(self) -> None:
        if self.inherited:
            return
        self.closed = True
        self.watchers.ring()
        if self._location != ":memory:":
            self.db.close()

    def wait(self, run: str, look: Callable[[bool], T | None], seconds: float | None, events: bool = False) -> T | None:
        """What `look` finds, once it finds something. None after `seconds`.

        `look` is told if it is the first. With `events`, it looks after each event of the run too.
        """
        check_may_block(run)
        longest = SIGNAL_SECONDS if threading.current_thread() is threading.main_thread() else math.inf
        patience = _Patience(self, seconds)
        bell: SimpleQueue[None] = SimpleQueue()
        ring = partial(bell.put, None)
        self.watchers.add(run, ring, events)
        try:
            while (found := patience.look(look)) is None and (pause := patience.pause()) is not None:
                with contextlib.suppress(Empty):
                    bell.get(timeout=min(pause, longest))
                    while not bell.empty():
                        bell.get()
            return found
        finally:
            self.watchers.remove(run, ring)

    async def await_(
        self,
        run: str,
        look: Callable[[bool], T | None],
        seconds: float | None,
        events: bool = False,
        glance: Glance[T] | None = None,
    ) -> T | None:
        """`wait`, for an event loop. `glance` is `look` without the store, which spares it a thread where it can."""
        import asyncio

        bell = asyncio.Event()
        ring = setter_of(bell)

        async def find() -> T | None:
            if glance and self.hopeless() is None and (found := glance(patience.first)) is not NotImplemented:
                patience.first = False
                return found
            return await asyncio.to_thread(patience.look, look)

        patience = _Patience(self, seconds)
        self.watchers.add(run, ring, events)
        try:
            while (found := await find()) is None:
                if (pause := patience.pause()) is None:
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await bell.wait()
                bell.clear()
            return found
        finally:
            self.watchers.remove(run, ring)

    def hopeless(self) -> EngineClosed | None:
        """Why waiting can lead nowhere, if so."""
        if self.worker is not None and (stopped := self.worker.stopped) is not None:
            error = type(stopped)(*stopped.args)
            error.__cause__ = stopped.__cause__
            return error
        if self.closed:
            return EngineClosed("This engine or client is closed. The run goes on when an engine opens the store.")
        if self.expects_worker and self.worker is None:
            return EngineClosed("The engine has not been started. Use `with Engine(...)`, or call start().")
        return None


class _Patience:
    """The timing of one wait."""

    def __init__(self, access: Access, seconds: float | None) -> None:
        if not access.closed:
            access.db.check_process()
        self._access = access
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        # A lone worker in this process rings for everything. Other workers cannot.
        signalled = access.worker is not None and not access.worker.shared
        self._poll = 3600.0 if signalled else FIRST_POLL_SECONDS
        self.first = True

    def look(self, look: Callable[[bool], T | None]) -> T | None:
        # Asked first, so that an ending that was stored just before the engine stopped is still seen.
        hopeless = self._access.hopeless()
        first, self.first = self.first, False
        found = look(first and hopeless is None)
        if found is None and hopeless is not None:
            raise hopeless
        return found

    def pause(self) -> float | None:
        left = self._deadline - time.monotonic()
        poll = self._poll
        if poll < LAST_POLL_SECONDS:
            self._poll = min(poll * 1.5, LAST_POLL_SECONDS)
        elif poll == LAST_POLL_SECONDS:
            self._access.lookout.start()
            self._poll = UNRUNG_SECONDS
        return min(left, poll) if left > 0 else None


def check_may_block(run: str) -> None:
    if role := current_role():
        raise WrongPlace(f"A blocking wait for the run {run} cannot be made {_INSTEAD[role]}.")


def setter_of(event: "asyncio.Event") -> Callable[[], None]:
    """Sets an event of the running loop from any thread, unless that loop has closed."""
    import asyncio

    loop = asyncio.get_running_loop()

    def set_it() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(event.set)

    return set_it


def in_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The form of a method that does not block an event loop."""

    @wraps(method)
    async def form(*args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio

        # By name, so that a subclass's version is the one that runs.
        return await asyncio.to_thread(getattr(args[0], method.__name__), *args[1:], **kwargs)

    form.__name__ = f"a{method.__name__}"
    return form
