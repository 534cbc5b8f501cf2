"""A client's new runs on their way to the store. Those that wait together share a commit."""

import threading

from ..durable import queues
from ..durable.database import Database
from ..durable.errors import StoreError
from ..durable.records import RunRow
from .access import Access

ROWS_AT_ONCE = 1000


class _Submission:
    __slots__ = ("given_up", "outcome", "rows")

    def __init__(self, rows: list[RunRow]) -> None:
        self.rows = rows
        self.given_up = False
        self.outcome: dict[str, str] | Exception | None = None


class Submissions:
    """Each method returns, by id, what differs for each run whose id was taken."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._waiting: dict[_Submission, bool] = {}
        """Whoever pops one decides what becomes of it."""
        # Re-entrant, so that a signal handler gets the store's refusal and does not hang.
        self._writing = threading.RLock()

    def store(self, rows: list[RunRow]) -> dict[str, str]:
        submission = self._add(rows)
        try:
            return self._see_through(submission)
        finally:
            self._withdraw(submission)

    async def astore(self, rows: list[RunRow]) -> dict[str, str]:
        import asyncio

        # In line before it has a thread, since there are few of those.
        submission = self._add(rows)
        try:
            return await asyncio.to_thread(self._see_through, submission)
        finally:
            self._withdraw(submission)

    def _add(self, rows: list[RunRow]) -> _Submission:
        self._access.db.check_process()
        submission = _Submission(rows)
        self._waiting[submission] = True
        return submission

    def _withdraw(self, submission: _Submission) -> None:
        submission.given_up = True
        self._waiting.pop(submission, False)

    def _see_through(self, submission: _Submission) -> dict[str, str]:
        if submission.outcome is None:
            with self._writing:
                while submission in self._waiting:
                    self._write(self._take())
        if isinstance(submission.outcome, Exception):
            raise submission.outcome
        if submission.outcome is None:
            raise StoreError(
                f"A write to the store {self._access.db.name} was interrupted, and may or may not have stored the "
                "run. To try again without making a second run, submit with id=."
            )
        return queues.conflicts_among(submission.rows, submission.outcome)

    def _take(self) -> list[_Submission]:
        group: list[_Submission] = []
        size = 0
        for submission in list(self._waiting):
            if size >= ROWS_AT_ONCE:
                break
            if self._waiting.pop(submission, False):
                group.append(submission)
                size += len(submission.rows)
        return group

    def _write(self, group: list[_Submission]) -> None:
        begun = False

        def enqueue(db: Database) -> dict[str, str]:
            nonlocal begun
            begun = True
            return queues.enqueue(db, [row for submission in group for row in submission.rows])

        try:
            outcome = self._access.write(enqueue)
        except Exception as error:
            outcome = error
        except BaseException:
            # An interrupt is for this thread alone, so the others go on if nothing of theirs can have been written.
            if not begun:
                self._waiting.update((submission, True) for submission in group if not submission.given_up)
            raise
        for submission in group:
            submission.outcome = outcome
