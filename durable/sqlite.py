"""The SQLite dialect."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote

from . import diagnosis, forks, locks, schema
from .database import Access, Database, Row, chunks
from .errors import StoreError

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"bide")
BUSY_SECONDS = 30.0
"""How long a transaction waits for another program's lock."""
_GLANCE_SECONDS = 0.1
_OLDEST_SQLITE = (3, 35)  # for UPDATE ... FROM and RETURNING
_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA journal_size_limit = 16777216;
    PRAGMA cache_size = -16384;
    PRAGMA temp_store = MEMORY;
"""


class StoreInUse(StoreError):
    """Another engine has this SQLite file."""


class Sqlite(Database):
    shared = False

    def __init__(self, path: str, access: Access) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(f"bide needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}.")
        self.name = path
        self._path = None if path == ":memory:" else os.path.realpath(path)
        self.location = self._path or path
        self._access: Access = access
        self._pid = os.getpid()
        self.connection_lock = threading.RLock()
        """Held to use the connection, and never to wait for another program."""
        self._turn = threading.Lock()
        """Held by the thread that has the write lock, or is next for it."""
        self._writer: locks.LockFile | None = None
        self._owner: locks.LockFile | None = None
        self._presence: locks.Presence | None = None
        self._connection: sqlite3.Connection | None = None
        self._log: tuple[int, int] | None = None
        self._version: int | None = None
        self._users = 1
        self._working = False
        self._next_check = self._impatient_until = 0.0
        try:
            self._open()
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise diagnosis.explain(self.name, self._path, error) from error
            raise

    def _open(self) -> None:
        path = self._path
        if path is not None:
            with locks.guard:
                self._prepare_file(path)
                self._presence = locks.Presence.of(path)
                forks.stores.add(self)
        found = self.read(self._format)
        if path is not None and self._access != "read":
            self._writer = locks.LockFile(path, "-write")
        # Also for a copy that was made without a log.
        if self._writer is not None and self.read(self._journal_mode) != "wal":
            self._in_turn(None, lambda: self.run("PRAGMA journal_mode = WAL"))
        if found < schema.FORMAT:
            self._create()
        if path is not None:
            self.read(lambda: self._settle(path))

    def _connect(self) -> sqlite3.Connection:
        path = self._path
        self._check_files()
        # A reader opens for writing too, since only then can it tidy the log away when it is the last.
        connection = sqlite3.connect(
            f"file:{quote(os.fsencode(path))}?mode=rw" if path else ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
            uri=True,
        )
        try:
            connection.executescript(_SETTINGS + ("PRAGMA query_only = ON" if self._access == "read" else ""))
        except BaseException:
            connection.close()
            raise
        self._connection, self._execute = connection, connection.cursor().execute
        self._log = locks.identity(path + "-wal") if path else None
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        self._log = self._version = None
        if connection is not None:
            connection.close()

    def _journal_mode(self) -> str:
        self._format()
        return self.all("PRAGMA journal_mode")[0][0]

    def _settle(self, path: str) -> None:
        logged = self._journal_mode() == "wal"
        # SQLite reads the missing end of the last page as zeros. With a log, that page may yet be completed.
        if diagnosis.size(path) % self.all("PRAGMA page_size")[0][0] and not diagnosis.size(path + "-wal"):
            raise diagnosis.damaged(self.name, "it ends in the middle of a page")
        if logged and self._presence is not None:
            self._presence.pin()
            self._log = locks.identity(path + "-wal")
            # A process that died between writing a commit and syncing it has left one that we can now read.
            if diagnosis.size(path + "-wal"):
                with open(path + "-wal", "rb") as log:
                    os.fsync(log.fileno())

    def _check_files(self) -> None:
        """SQLite would go on writing to a deleted file, and report success."""
        if self._path is not None and self._presence is not None:
            for suffix, known in (("", self._presence.file), ("-wal", self._log)):
                if known is not None and locks.identity(self._path + suffix) != known:
                    raise StoreError(
                        f"{self.name}{suffix} was deleted, moved or replaced while the store was open. "
                        "Close every program that uses the store before you touch its files."
                    )

    def _prepare_file(self, path: str) -> None:
        if not self.name or os.path.isdir(path):
            raise StoreError(f"The store {self.name!r} is a folder. Name a file, such as runs.db.")
        if not os.path.isdir(os.path.dirname(path)):
            raise StoreError(f"Cannot open the store {self.name}: its folder does not exist. Create it first.")
        if os.path.exists(path):
            # SQLite takes a file of one byte for an empty one, and would overwrite it.
            if diagnosis.size(path) == 1:
                raise StoreError(f"{self.name} is not a bide store. It was not changed.")
            # SQLite would delete the log, and start afresh.
            if diagnosis.size(path + "-wal") and not diagnosis.size(path):
                raise diagnosis.damaged(self.name, "it is empty, and its log is not")
        elif self._access == "create":
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        else:
            raise StoreError(f"There is no store at {self.name}.")

    def _format(self) -> int:
        [(application, version, tables)] = self.all(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if application == APPLICATION_ID:
            schema.check_format(self.name, version)
            return version
        if application or tables or self._access != "create":
            raise StoreError(f"{self.name} is not a bide store. It was not changed.")
        return 0

    def _create(self) -> None:
        import sqlite_utils

        # sqlite-utils commits as it goes, so it only words the statements: a crash must leave all or none.
        wording = sqlite_utils.Database(memory=True)
        statements = [
            wording.create_table_sql(
                name, table.columns, pk=table.key[0] if len(table.key) == 1 else table.key, defaults=table.defaults
            )
            for name, table in schema.TABLES.items()
        ]
        wording.close()

        def create() -> None:
            if self._format() == 0:
                for sql, table in zip(statements, schema.TABLES.values(), strict=True):
                    # Without a rowid, a search reads the whole of each row that it passes, however large.
                    small = len(table.key) > 1 and bytes not in table.columns.values()
                    self.run(sql.rstrip("; \n") + (" WITHOUT ROWID" if small else ""))
                for sql in schema.INDEXES:
                    self.run(sql)
                self.run(f"PRAGMA application_id = {APPLICATION_ID}")
                self.run(f"PRAGMA user_version = {schema.FORMAT}")

        self.write(create)

    def write(self, work: Callable[[], T]) -> T:
        return self._in_turn("BEGIN IMMEDIATE", work)

    def read(self, work: Callable[[], T]) -> T:
        self.check_process()
        return self._transact("BEGIN", work, time.monotonic())

    def check_process(self) -> None:
        if self._pid != os.getpid():
            raise StoreError(f"The store {self.name} was opened before a fork. Open it in the child process.")

    def _in_turn(self, begin: str | None, work: Callable[[], T]) -> T:
        # Writers queue on a lock of ours. That spares them sleeping and retrying, and keeps a write from
        # racing another connection's checkpoint, which can corrupt the log before SQLite 3.51.3.
        self.check_process()
        writer, began = self._writer, time.monotonic()
        if writer is None:
            return self._transact(begin, work, began)
        while not self._turn.acquire(timeout=_GLANCE_SECONDS):
            self._keep_waiting(began)
        try:
            try:
                while not writer.acquire(_GLANCE_SECONDS):
                    self._keep_waiting(began)
                if began >= self._next_check:
                    self._check_files()
                    self._next_check = began + _GLANCE_SECONDS
            except OSError as error:
                raise diagnosis.explain(self.name, self._path, error) from error
            return self._transact(begin, work, began)
        finally:
            try:
                writer.release()
            finally:
                self._turn.release()

    def _transact(self, begin: str | None, work: Callable[[], T], began: float) -> T:
        while True:
            try:
                with self.connection_lock:
                    return self._attempt(begin, work)
            except BlockingIOError:
                pass
            except sqlite3.Error as error:
                if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise diagnosis.explain(self.name, self._path, error) from error
            self._keep_waiting(began)
            time.sleep(min(0.02, 0.0005 + (time.monotonic() - began) / 4))

    def _attempt(self, begin: str | None, work: Callable[[], T]) -> T:
        self._check_open()
        if self._working:
            raise StoreError(
                f"A signal handler cannot use the store {self.name} while its thread does. Set a flag there instead."
            )
        reading = self._presence if begin == "BEGIN" else None
        try:
            self._working = True
            if reading is not None:
                reading.begin_read(self)
            if self._connection is None:
                self._connect()
            if begin is None:
                return work()
            self._execute(begin)
            result = work()
            self._execute("COMMIT")
            return result
        except BaseException:
            if self._connection is not None:
                with contextlib.suppress(sqlite3.Error):
                    self._connection.rollback()
            raise
        finally:
            self._working = False
            if reading is not None:
                reading.end_read(self)
            if not self._users:
                self._let_go()

    def _check_open(self) -> None:
        if not self._users:
            raise StoreError(f"The store {self.name} is closed.")

    def _keep_waiting(self, began: float) -> None:
        self._check_open()
        now = time.monotonic()
        # What a caller tries right after giving up is its clean-up, which must not double the wait.
        if now - began >= (_GLANCE_SECONDS if now < self._impatient_until else BUSY_SECONDS):
            if now - began >= BUSY_SECONDS:
                self._impatient_until = now + 1
            raise StoreError(
                f"Another program has kept the store {self.name} locked for {BUSY_SECONDS:g} s. Look for an open "
                "transaction in a SQLite shell, or for a stopped process. Nothing was lost."
            )

    def run(self, sql: str, *params: Any) -> None:
        self._execute(sql, params).fetchall()

    def all(self, sql: str, *params: Any) -> list[Row]:
        return self._execute(sql, params).fetchall()

    def run_rows(self, sql: str, types: str, rows: Sequence[Row]) -> None:
        self.all_rows(sql, types, rows)

    def all_rows(self, sql: str, types: str, rows: Sequence[Row]) -> list[Row]:
        # One statement for many rows, since `executemany` takes the GIL again for each.
        if len(rows) == 1:
            return self._execute(_with_rows(sql, len(types), 1), rows[0]).fetchall()
        found: list[Row] = []
        width = len(types)
        for count, params in chunks(rows):
            for place in (place for place, letter in enumerate(types) if letter == "b"):
                # sqlite3 looks for an adapter for each `bytes`, which takes longer than copying a small one.
                column = params[place::width]
                if None not in column and sum(map(len, column)) < count * 1024:
                    params[place::width] = map(bytearray, column)
            found += self._execute(_with_rows(sql, width, count), params).fetchall()
        return found

    def own(self) -> None:
        if self._path is not None:
            try:
                self._owner = locks.LockFile(self._path, "-engine")
                # A moment's patience, since a reader in `live_workers` is no engine.
                free = self._owner.acquire(0.1)
            except OSError as error:
                raise diagnosis.explain(self.name, self._path, error) from error
            if not free:
                raise StoreInUse(
                    f"Another engine is using the store {self.name}, and a SQLite store takes only one. "
                    "To submit or inspect runs beside it, use Client(store). For several workers, use PostgreSQL."
                )

    def live_workers(self) -> int:
        [(listed,)] = self.all("SELECT count(*) FROM workers")
        return listed if listed and (self._path is None or locks.is_held(self._path, "-engine")) else 0

    def dead_workers(self, worker: int) -> list[int]:
        return [other for (other,) in self.all("SELECT id FROM workers WHERE id <> ?", worker)]

    def changed(self) -> bool:
        if self._path is None:
            return False
        return self._transact(None, self._compare_version, time.monotonic())

    def _compare_version(self) -> bool:
        seen, self._version = self._version, self._execute("PRAGMA data_version").fetchall()[0][0]
        return self._version != seen

    def another(self) -> Database:
        if self._path is None:
            self._users += 1
            return self
        other = Sqlite(self._path, self._access)
        other.name = self.name
        return other

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self.connection_lock:
            if self._users:
                self._users -= 1
                # A signal handler that closes in the middle of a transaction leaves the rest to its end.
                if not self._users and not self._working:
                    self._let_go()

    def _let_go(self) -> None:
        if self._presence is None:
            self._disconnect()
        else:
            self._presence.leave(self._disconnect)
        for lock in (self._writer, self._owner):
            if lock is not None:
                lock.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()

    def disconnect_for_fork(self) -> None:
        if not self._working:
            self._disconnect()


@cache
def _with_rows(sql: str, width: int, count: int) -> str:
    values = "VALUES " + ",".join([f"({','.join('?' * width)})"] * count)
    if sql.endswith("SELECT * FROM {rows}"):
        return sql.removesuffix("SELECT * FROM {rows}") + values
    return sql.replace("{rows}", f"({values}) AS v")
