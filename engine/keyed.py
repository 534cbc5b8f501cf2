"""A run's view of what its key holds."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

from ..durable import codec
from ..durable.errors import Unreadable
from ..durable.keys import KeyChange, KeyState
from ..durable.records import KEY, Entry
from .errors import WrongPlace

if TYPE_CHECKING:
    from .execution import Execution


class Transcript(Sequence[Any]):
    """A key's append-only log, kept however its runs end. Without a key it lasts for the run.

    An entry is decoded when it is first read, so a long transcript costs a run only what it reads.
    """

    def __init__(self, run: "Execution", stored: list[bytes], length: int) -> None:
        self._run = run
        self._stored = stored
        self._length = length
        self._decoded: dict[int, Any] = {}
        self.unsaved: int | None = None
        """The position of the first entry that the store lacks."""

    def append(self, value: Any) -> None:
        """Never suspends."""
        self._run.enter()
        data = codec.encode(value, "the transcript's entry")
        position = self._length
        self._length += 1
        # Replay finds its own entries there already.
        if self._stored[position : position + 1] != [data]:
            self._stored[position:] = [data]
            self.unsaved = position if self.unsaved is None else min(position, self.unsaved)
            self._run.worker.touched[self._run] = None

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(self._length)[index]]
        position = range(self._length)[index]
        if position not in self._decoded:
            try:
                self._decoded[position] = codec.decode(self._stored[position], strict=True)
            except Unreadable as error:
                if not self._run.is_current():
                    raise
                raise self._run.halt(f"entry {position} of its transcript cannot be read. {error}") from None
        return self._decoded[position]


class NoMemory(MutableMapping[Any, Any]):
    """The memory of a run without a key: empty, and refusing what would be lost."""

    def __getitem__(self, name: Any) -> NoReturn:
        raise KeyError(name)

    def __setitem__(self, name: Any, value: Any) -> NoReturn:
        raise WrongPlace("Only a run with a key has memory. Submit it with key=..., or use ctx.state.")

    __delitem__ = __getitem__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0


class Keyed:
    def __init__(self, run: "Execution", state: KeyState) -> None:
        self._run = run
        self.state = state
        self._found = run.replay and run.replay.key
        self._memory: dict[Any, Any] | None = None
        self._transcript: Transcript | None = None
        self._saved: int | None = None
        """The transcript's length when this last saved it."""

    def is_stale(self) -> bool:
        """Whether other runs have changed the key since this one read it, which only a retry can meet."""
        return self._found is not None and self.state.version not in (self._found.text, self._run.token)

    def memory(self) -> dict[Any, Any]:
        if self._memory is None:
            self._find()
            try:
                memory: dict[Any, Any] = codec.decode(self.state.memory, strict=True) if self.state.memory else {}
            except Unreadable as error:
                raise self._run.halt(f"its key's memory cannot be read. {error}") from None
            self._memory = memory
        return self._memory

    def transcript(self) -> Transcript:
        if self._transcript is None:
            self._transcript = Transcript(self._run, self.state.transcript, self._find().op)
        return self._transcript

    def _find(self) -> Entry:
        if self._found is None:
            self._found = Entry(KEY, len(self.state.transcript), self._run.clock.now(), text=self.state.version)
            self._run.record(self._found)
        return self._found

    def save_transcript(self, changes: list[KeyChange]) -> None:
        transcript = self._transcript
        if transcript is not None and (start := transcript.unsaved) is not None:
            transcript.unsaved = None
            entries, follows = self.state.transcript[start:], start == self._saved
            self._saved = start + len(entries)
            changes.append(self._change(start=start, entries=entries, follows=follows))

    def save_memory(self, changes: list[KeyChange]) -> None:
        """Raises Unstorable."""
        if self._memory is not None and (self._memory or self.state.memory):
            data = codec.encode(self._memory, "ctx.memory")
            if data != self.state.memory:
                self.state.memory = data
                changes.append(self._change(memory=data))

    def _change(self, **what: Any) -> KeyChange:
        self.state.version = self._run.token
        return KeyChange(self.state.gate, self._run.id, self._run.token, **what)
