"""What a simulated engine runs on: a clock, a store, and threads that move only when they are told to."""

import asyncio
import math
from functools import cache, partial

from greenlet import getcurrent, greenlet

from bide.durable import schema
from bide.durable.sqlite import Sqlite
from bide.mailbox import Clock


class Crash(BaseException):
    """The simulated process dies here."""


class SimulatedClock(Clock):
    def __init__(self):
        self.time = 1_000_000.0
        super().__init__(lambda: self.time, lambda: self.time)


@cache
def _database():
    return Sqlite(":memory:", "create")


def empty_database():
    """The same one each time, since making the tables and compiling the statements would cost more than a seed."""
    db = _database()
    db.write(lambda: [db.run(f"DELETE FROM {table}") for table in schema.TABLES])
    return db


class Connection(Sqlite):
    """One party's way into the world's database. With `shared`, it stands for a server that has several workers."""

    def __init__(self, world, process=None):
        vars(self).update(vars(world.db))
        self.shared = world.shared
        self.news = False
        self._world = world
        self._process = process

    def write(self, work):
        process = self._process
        if process is not None:
            process.before_commit(claims_only=work.func.__name__ == "_claim")
        result = super().write(work)
        if not self.shared:
            self.announce()
        if process is not None:
            process.after_commit()
        return result

    def announce(self):
        for process in self._world.processes:
            if process is not self._process:
                process.db.news = True

    def changed(self):
        news, self.news = self.news, False
        return news

    def lease_is_fresh(self):
        return not self._process.silent

    def dead_workers(self, worker):
        alive = {process.worker.id for process in self._world.processes if not process.silent}
        return [other for other in super().dead_workers(worker) if other not in alive]

    def close(self):
        pass


class Thread(greenlet):
    """A pool thread or a task of the lane, for one piece of work."""

    def __init__(self, body, work, pool):
        super().__init__(body)
        self.work = work
        self.pool = pool
        self.due = -math.inf
        self.interrupted = False

    def interrupt(self):
        self.interrupted, self.due = True, -math.inf

    def can_move(self, now):
        return self.due <= now and (bool(self) or self.pool is None or self.pool.has_room())


def pause(until=-math.inf):
    """Lets the rest of the world move. For the body of a call."""
    thread = getcurrent()
    if not thread.interrupted:
        thread.due = until
        thread.parent.switch()
    if thread.interrupted:
        thread.interrupted = False
        raise asyncio.CancelledError


class SimulatedPool:
    """Starts its queue in any order, which the real one may do for priorities and fairness."""

    def __init__(self, size, threads):
        self.size = size
        self._threads = threads
        self._running = set()

    @property
    def busy(self):
        return len(self._running)

    @property
    def queued(self):
        return sum(thread.pool is self and not thread for thread in self._threads)

    def has_room(self):
        return self.busy < self.size

    def submit(self, run, work, priority, share):
        self._threads.append(Thread(partial(self._serve, run, work), work, self))

    def _serve(self, run, work):
        self._running.add(work)
        run(work)
        self._running.discard(work)

    def holds(self, work):
        return work in self._running

    def abandon(self, work):
        self._running.discard(work)


class SimulatedLane:
    def __init__(self, threads):
        self._threads = threads

    def submit(self, work):
        self._threads.append(Thread(partial(self._serve, work), work, None))

    def _serve(self, work):
        if not work.begin():
            return
        work.interrupt = getcurrent().interrupt
        try:
            # Its only waits are `pause`, which switches greenlets, so one step takes it to its end.
            work.context.run(work.fn(*work.args, **work.kwargs).send, None)
        except StopIteration as end:
            work.finish(end.value, None)
        except BaseException as error:
            work.finish(None, error)
        else:
            work.finish(None, SystemError("A simulated call awaited something of asyncio's."))
        work.interrupt = None
