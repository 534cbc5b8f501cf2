"""An action's side of the counters that its tree shares."""

from collections.abc import Mapping
from typing import TYPE_CHECKING
from zlib import crc32

from ..durable import codec
from ..durable.records import OK, TALLY, WAIT, Entry, pack
from ..durable.replay import outcome_of
from . import checks
from .errors import InvalidArgument
from .waits import NONE, Verdict

if TYPE_CHECKING:
    from .execution import Execution


def tally(run: "Execution", amounts: Mapping[str, int], limits: Mapping[str, int]) -> dict[str, int] | None:
    request = _checked(amounts), _checked(limits)
    point, own = (run.applied, run.ops), run.locals().suspects
    refusal = own.refusal
    added = sorted(amount for amount in request[0].items() if amount[1])
    if run.tree.top == run.tree.root:
        # One that adds nothing is never the same as one from before a retry.
        digest = crc32(pack(added or (run.replay.retries if run.replay else 0)))
        totals = codec.decode(run.once("tally", lambda _: run.tree.tally(*request), digest))
        asked = point
    else:
        remote = _RemoteTally(run, codec.encode(request), crc32(pack(added)) if added else 0)
        totals, asked = remote.result(), remote.point or point
    if isinstance(totals, str):
        raise InvalidArgument(f"The tally {totals} would pass 2**63. Count in larger units.")
    if totals is None and run.enter().scope is None:
        own.refusal = asked, (run.applied, run.ops)
    elif refusal and refusal[1] == point and not added:
        # It only read the totals, perhaps to say which limit was met.
        own.refusal = refusal[0], (run.applied, run.ops)
    return totals


def _checked(amounts: Mapping[str, int]) -> dict[str, int]:
    return {
        checks.identifier(name, "A name"): int(checks.integer(amount, f"The tally {name}", least=-(1 << 62)))
        for name, amount in amounts.items()
    }


class _RemoteTally(Verdict):
    """A tally asked of the worker that has the top of the tree."""

    __slots__ = ("_request",)

    def __init__(self, run: "Execution", request: bytes, digest: int) -> None:
        super().__init__(run, "tally", digest)
        self._request = request
        self.start()

    def launch(self) -> None:
        run = self.run
        unasked, earlier = self.note_once(WAIT), outcome_of(self.spare())
        if earlier is not None and self.digest and earlier.data != NONE:
            run.deliver(Entry(OK, self.op, run.clock.now(), earlier.data))
        elif unasked or self.spare():
            run.worker.send(run.tree.top, Entry(TALLY, self.op, run.clock.now(), self._request, text=run.id))
