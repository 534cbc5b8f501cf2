"""What the loaded runs under one lease share."""

from collections.abc import Mapping
from contextvars import Context
from typing import TYPE_CHECKING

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
        self.tallied: dict[str, int] | None = None
        """Those not yet stored."""

    def add(self, event: Event) -> None:
        self.events.append(event)
        self.changed[self] = None

    def tally(self, amounts: Mapping[str, int], limits: Mapping[str, int]) -> bytes:
        """Adds the amounts and answers with the totals; or with None at a limit, or a name that would overflow."""
        tallies = self.tallies = self.tallies or {}
        totals = {name: tallies.get(name, 0) + amounts.get(name, 0) for name in (*amounts, *limits)}
        for name, limit in limits.items():
            if totals[name] > limit:
                return codec.encode(None)
        for name, total in totals.items():
            if abs(total) >= 1 << 63:
                return codec.encode(name)
        for name, amount in amounts.items():
            if amount:
                self.tallied = self.tallied or {}
                self.tallied[name] = tallies[name] = totals[name]
                self.changed[self] = None
        return codec.encode(totals)
