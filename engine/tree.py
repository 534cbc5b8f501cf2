"""What the loaded runs under one lease share."""

from contextvars import Context
from typing import TYPE_CHECKING, Any

from ..durable import codec
from ..durable.queries import FIRST_OFFSET
from ..durable.records import Event
from ..mailbox import Share
from .errors import InvalidArgument

if TYPE_CHECKING:
    from .watchers import Cell

ENGINE_KINDS = frozenset(("started", "succeeded", "failed", "cancelled", "output", "reset"))


def check_event_kind(kind: str) -> None:
    if kind in ENGINE_KINDS:
        raise InvalidArgument(f"Only the engine makes events of the kind {kind!r}. Choose another.")


class Tree(Share):
    __slots__ = (
        "cancelling",
        "cell",
        "changed",
        "context",
        "ended",
        "events",
        "loaded",
        "offset",
        "root",
        "tallied",
        "tallies",
        "top",
    )

    def __init__(self, root: str, top: str | None, context: Context, changed: "dict[Tree, None]") -> None:
        self.root = root
        self.top = top or root
        self.context = context
        """The submitter's context variables."""
        self.changed = changed
        self.rank = 0
        self.loaded = 0
        self.cancelling = 0
        """How many of its runs have a cancel that they have yet to act on."""
        self.ended = False
        self.cell: Cell | None = None
        self.offset = FIRST_OFFSET
        self.events: list[Event] = []
        """Those not yet stored."""
        self.tallies: dict[str, int] | None = None
        self.tallied: set[str] | None = None

    def add(self, event: Event) -> None:
        self.events.append(event)
        self.changed[self] = None

    def tally(self, request: bytes) -> bytes:
        """Adds the amounts and answers with the totals; or with None at a limit, or a name that would overflow."""
        asked: Any = codec.decode(request)
        amounts: dict[str, int] = asked[0]
        limits: dict[str, int] = asked[1]
        tallies = self.tallies = self.tallies or {}
        totals = {name: tallies.get(name, 0) + amounts.get(name, 0) for name in amounts | limits}
        if any(totals[name] > limit for name, limit in limits.items()):
            return codec.encode(None)
        if huge := [name for name, total in totals.items() if abs(total) >= 1 << 63]:
            return codec.encode(huge[0])
        if changed := {name for name, amount in amounts.items() if amount}:
            tallies.update((name, totals[name]) for name in changed)
            self.tallied = changed | (self.tallied or set())
            self.changed[self] = None
        return codec.encode(totals)
