"""Questions that a tree has published for someone outside to answer."""

from dataclasses import dataclass, field
from typing import Any, cast

from ..durable import codec, queries
from ..durable.database import Database
from ..durable.records import FINISHED, Event
from . import signals
from .access import Access, in_thread
from .lookups import summary_of

KINDS = ("approval", "tool_request")
_ENDINGS = ("failed", "cancelled")

Asked = dict[str, tuple[str, dict[str, Any]]]


class Questions:
    """What a tree's log leaves unanswered. Each look reads only the events since the last."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._offset = 0
        self._asked: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
        self._interrupted: dict[str, Asked] = {}
        """By run, those that its stopping closed, and that a retry asks again."""

    def open_under(self, db: Database, run: str) -> list[tuple[str, str, str, str, str, Any]]:
        """The public fields of each open request of a run and its descendants."""
        self._catch_up(db)
        askers = {asker for asker, _ in self._asked}
        if askers and self._top != run:
            askers &= queries.descendants(db, run, self._top)
        living = {asker for asker in askers if _lives(db, asker)}
        return [
            (id, kind, asker, data["signal"], str(data.get("tool", "")), data.get("arguments"))
            for (asker, id), (kind, data) in self._asked.items()
            if asker in living and not signals.was_sent(db, asker, id)
        ]

    def is_asked(self, db: Database, run: str, id: str) -> bool:
        self._catch_up(db)
        return (run, id) in self._asked

    def _catch_up(self, db: Database) -> None:
        for event in queries.events_of_kinds(db, self._top, (*KINDS, *_ENDINGS, "answered"), self._offset):
            self._hear(event)
        self._offset = queries.last_offset(db, self._top)

    def _hear(self, event: Event) -> None:
        if event.kind in _ENDINGS:
            self._asked.update(((event.run, id), asked) for id, asked in self._interrupted.pop(event.run, {}).items())
            return
        # Anyone may publish under these kinds, so what has another shape is passed over.
        data = codec.decode(event.data)
        data = cast("dict[str, Any]", data) if isinstance(data, dict) else {}
        if not isinstance(id := data.get("id"), str):
            return
        if event.kind != "answered":
            if isinstance(data.get("signal"), str):
                self._asked[event.run, id] = event.kind, data
        elif (asked := self._asked.pop((event.run, id), None)) and data.get("interrupted") is True:
            self._interrupted.setdefault(event.run, {})[id] = asked


def _lives(db: Database, run: str) -> bool:
    found = queries.summary(db, run)
    return found is not None and found.status not in FINISHED


@dataclass(frozen=True)
class Request:
    """A tool call that waits for an approval, or for its result."""

    _access: Access = field(repr=False, compare=False)
    _questions: Questions = field(repr=False, compare=False)
    id: str
    kind: str
    """approval or tool_request."""
    run_id: str
    """The run that asked, which may be a descendant."""
    signal: str
    tool: str
    arguments: Any = field(hash=False)

    def answer(self, value: Any) -> bool:
        """Stores the answer. False if the request has had one, has timed out, or its run has ended.

        An approval takes {"approved": bool, "reason": str | None}; a tool request, {"result": ...} or {"error": str}.
        """
        asked = self._access.read(self._questions.is_asked, self.run_id, self.id)
        return asked and signals.send(self._access, self.run_id, self.signal, value, self.id)

    aanswer = in_thread(answer)


def open_requests(db: Database, access: Access, run: str) -> list[Request]:
    """Those of a run and its descendants."""
    row = summary_of(db, run)
    if row.status in FINISHED:
        return []
    questions = Questions(row.top)
    return [Request(access, questions, *fields) for fields in questions.open_under(db, run)]
