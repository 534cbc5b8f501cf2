"""The shapes of what is stored: a run's row, and the entries of its journal."""

import zlib
from enum import StrEnum
from operator import attrgetter
from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from .errors import Unreadable

Buffer = TypeVar("Buffer", bytes, memoryview)
Item = TypeVar("Item", "Entry", "Event")


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in FINISHED


FINISHED: Final = frozenset(("succeeded", "failed", "cancelled"))

# The kinds of entry. The numbers are stored, so they never change.
# Steps are applied to a run in journal order, and decide all that its actions can observe.
OK: Final = 0  # an operation gave the value in `data`
ERROR: Final = 1  # it raised the error in `data`
WITHDRAWN: Final = 2  # a guarded call was cancelled, and is known to have had no effect
SIGNAL: Final = 3  # the signal `name` came, with `data`
CANCEL: Final = 4  # the run is to stop; `name` is "" for a cancel, "timeout", or "cycle"
DETACHED: Final = 5  # the detached child `text` ended; `name` is its status
# Notes say how far an operation got. Their order among the steps means nothing.
WRITTEN: Final = 8  # a person wrote its result as the text in `data`, to be read by the callable's annotation
SEEN: Final = 9  # a marked callable, which replay may skip, dealt with its outcome
CHILD: Final = 10  # the sub-agent with the id in `data` was started
TIMER: Final = 11  # it ends at `time`
WAIT: Final = 12  # it waits for a signal, or for an answer from the top of its tree
PENDING: Final = 13  # a guarded call may be about to run
CLEAR: Final = 14  # that call is known not to have run
RETRY: Final = 15  # an attempt that began at `since` raised `data`, and the next is due at `time`
UNKNOWN: Final = 16  # nobody knows whether that call ran; `data` says why, and `time` counts the notes before it
CLOSED: Final = 17  # the action cancelled it, or took its signal
PUBLISHED: Final = 18  # an attempt published an event
DONE: Final = 19  # it took effect at once, and gave `data`
# Marks are about the whole run.
PATCH: Final = 30  # the run took the patch `name`
STOP: Final = 31  # the run began to fail or to be cancelled; `data` is where a retry goes on from
REWIND: Final = 32  # a retry went on from the point in `data`
CONTINUED: Final = 33  # the journal began at `continue_as`
KEY: Final = 34  # the run found its key at version `text`, with `op` entries in the transcript
# Remarks are for people. Replay skips them.
LATE_OK: Final = 40  # a call returned after it had been given up
LATE_ERROR: Final = 41
SLOW: Final = 42  # a call has been open for a while; `time` is when it began, or 0 if it is queued
# These pass through an inbox and reach no journal.
EVENTS: Final = 50  # events for the tree's log, from a part of it on another worker
TALLY: Final = 51  # a request to add to the tree's tallies, from the run `text`
WAKE: Final = 52  # try a blocked run again

UNBLOCKING: Final = frozenset((OK, ERROR, WRITTEN, CLEAR, WAKE))


class Entry(Struct, array_like=True, gc=False, omit_defaults=True):
    kind: int
    op: int
    """The operation's number in its run, from 1. Negative inside a marked callable."""
    at: float
    data: bytes = b""
    name: str = ""
    """What the operation was, such as "call download". Empty where an earlier entry has said so."""
    digest: int = 0
    text: str = ""
    """A short view of the arguments."""
    # Whole zeros, which take one byte where a float takes nine.
    time: float = 0
    """A deadline, or when a call's attempt began."""
    since: float = 0
    """When a call was asked for."""


class Setup(Struct, array_like=True, gc=False, omit_defaults=True, frozen=True):
    """What a run is given besides its input. Most runs have the default, which is stored as no bytes."""

    timeout: float | None = None
    root_key: str | None = None
    under: str | None = None
    """The gate of the nearest keyed ancestor that waits for this run."""
    detached: bool = False
    shared: bytes = b""
    trace: bytes = b""
    """The span that submitted it: a trace id, a span id and flags."""


class RunRow(Struct, gc=False):
    """A run, as a worker needs it."""

    id: str
    agent: str
    input: bytes
    created: float
    root: str
    """The run whose lease covers this one: its top-level ancestor, or a spread or detached one."""
    top: str | None = None
    """The run that keeps this one's events and tallies, where that is not `root`."""
    parent: str | None = None
    op: int = 0
    priority: int = 0
    setup: bytes = b""
    key: str | None = None
    token: str | None = None
    """What sets this life of the run apart from any other, where its id does not."""
    digest: int | None = None
    """Of the input, where the submitter chose the id."""
    wake: float | None = None
    status: str = "queued"
    started: float | None = None
    reason: str | None = None
    ready: int | None = None
    slot: int | None = None
    crashes: int = 0
    strikes: int = 0


class Event(Struct, array_like=True, gc=False, omit_defaults=True):
    run: str
    """Stored as "" for the top of the tree."""
    agent: str
    kind: str
    data: bytes = b""
    op: int = 0


class Point(Struct, array_like=True, gc=False, omit_defaults=True):
    """Where a retry of a run goes on from."""

    steps: int
    """How many stay applied."""
    ops: int
    """How many operations had been begun by then."""
    failed: list[int] = []
    """Operations to do again, though their failures may be among those steps, since no action had noticed yet."""


class Page(Struct, array_like=True, gc=False):
    """The entries that one commit added to a journal."""

    applied: int
    """How many steps the run's actions had wholly acted on by then; -1 before their first wait."""
    entries: list[Entry]


pack = msgspec.msgpack.Encoder().encode
unpack_entry = msgspec.msgpack.Decoder(Entry).decode
unpack_events = msgspec.msgpack.Decoder(list[Event]).decode
unpack_point = msgspec.msgpack.Decoder(Point).decode
_unpack_page = msgspec.msgpack.Decoder(Page).decode
_unpack_setup = msgspec.msgpack.Decoder(Setup).decode
DEFAULT_SETUP: Final = Setup()
UNDECODABLE: Final = (msgspec.DecodeError, TypeError, UnicodeDecodeError)

_SQUEEZE_FROM, _SQUEEZE_TO = 900, 4096
_PAGE_ITEMS = 512
_PAGE_BYTES = 1 << 20
_data_of = attrgetter("data")


def is_cancel(message: bytes) -> bool:
    """False for a damaged one, which blocks its run when that is claimed."""
    try:
        return unpack_entry(message).kind == CANCEL
    except UNDECODABLE:
        return False


def pack_setup(setup: Setup) -> bytes:
    return b"" if setup == DEFAULT_SETUP else pack(setup)


def unpack_setup(data: bytes) -> Setup:
    return _unpack_setup(data) if data else DEFAULT_SETUP


def paginate(items: list[Item]) -> list[list[Item]]:
    """Cuts `items` so that no row is huge."""
    if len(items) <= _PAGE_ITEMS and sum(map(len, map(_data_of, items))) <= _PAGE_BYTES:
        return [items]
    pages: list[list[Item]] = [[]]
    size = 0
    for item in items:
        if len(pages[-1]) == _PAGE_ITEMS or size > _PAGE_BYTES:
            pages.append([])
            size = 0
        pages[-1].append(item)
        size += len(item.data)
    return pages


def squeeze(data: bytes) -> bytes:
    """Compresses rows of middling size, which would leave much of a SQLite page empty."""
    # Stored data is MessagePack, in which 0xc1 never starts a value.
    if not _SQUEEZE_FROM < len(data) < _SQUEEZE_TO:
        return data
    # Setting up zlib's usual window would take longer than the work.
    # The filter leaves out short matches, which in ids and hashes cost more than they save.
    packer = zlib.compressobj(level=4, wbits=12, memLevel=5, strategy=zlib.Z_FILTERED)
    return min(data, b"\xc1" + packer.compress(data) + packer.flush(), key=len)


def expand(data: Buffer) -> bytes | Buffer:
    try:
        return zlib.decompress(data[1:]) if data[:1] == b"\xc1" else data
    except zlib.error:
        # Whoever decodes it finds the damage, and that stops one run rather than a whole claim.
        return data


def pack_page(applied: int, entries: list[Entry]) -> bytes:
    body = squeeze(pack(Page(applied, entries)))
    return zlib.crc32(body).to_bytes(4) + body


def unpack_page(data: bytes) -> Page:
    try:
        body = memoryview(data)[4:]
        if zlib.crc32(body).to_bytes(4) != data[:4]:
            raise Unreadable("A page of the journal is damaged: its checksum does not match.")
        return _unpack_page(expand(body))
    except (msgspec.DecodeError, TypeError) as error:
        raise Unreadable(f"A page of the journal is damaged: {error}.") from None
