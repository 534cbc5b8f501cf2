"""A conversation, kept in the run's transcript, and the part of it that a model is sent."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, overload

import msgspec

from ..engine import Client, Definition, Transcript
from .messages import Message, Reply, ToolCall, ToolResult, UserMessage, from_stored, to_stored

OUTCOME_UNKNOWN = "Interrupted: outcome unknown. The tool may or may not have taken effect."


def conversation(client: Client, agent: Definition | str, key: str) -> list[Message]:
    """The whole conversation that an LlmAgent has had under a key. `client` may be an Engine."""
    return [from_stored(entry) for entry in client.transcript(agent, key)]


def unknown_outcome(call: ToolCall) -> ToolResult:
    return ToolResult(call.name, OUTCOME_UNKNOWN, call.id, is_error=True)


def as_text(value: object) -> str:
    """A prompt or a tool's result as a model reads it: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return str.__str__(value)  # A subclass may not be storable.
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return _encode(value).decode()
    return repr(value)


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


class Conversation:
    """Reads only the transcript's end, so a turn costs the same however many came before it."""

    def __init__(self, transcript: Transcript, prompt: str) -> None:
        self._transcript = transcript
        self._read: dict[int, Message] = {}
        self._close_calls()
        self._prompt = len(transcript)
        self.append(UserMessage(prompt))

    def append(self, message: Message) -> None:
        """Never suspends."""
        self._transcript.append(to_stored(message))
        self._read[len(self._transcript) - 1] = message

    def at(self, position: int) -> Message:
        # The same object each time, since a model may keep what it has made of one.
        if position not in self._read:
            self._read[position] = from_stored(self._transcript[position])
        return self._read[position]

    def _close_calls(self) -> None:
        """Answers the last reply's open calls. A run that was cancelled while blocked had no chance to."""
        for results, position in enumerate(reversed(range(len(self._transcript)))):
            if not isinstance(message := self.at(position), ToolResult):
                for call in message.tool_calls[results:] if isinstance(message, Reply) else ():
                    self.append(unknown_outcome(call))
                return

    def window(self, max_messages: int | None) -> Sequence[Message]:
        """The latest messages, cut so that it starts with a prompt and parts no result from its call.

        This turn's prompt and the latest reply are in it, however many messages that takes.
        """
        end = len(self._transcript)
        start = 0 if max_messages is None else max(0, end - max_messages)
        if start <= self._prompt:
            while start and not (isinstance(first := self.at(start), UserMessage) and not first.is_repair):
                start += 1
            return _Window(self, range(0), range(start, end))
        # The prompt takes one place.
        later, earlier = range(start + 1, end), range(start, self._prompt, -1)
        start = next(position for position in chain(later, earlier) if isinstance(self.at(position), Reply))
        return _Window(self, range(self._prompt, self._prompt + 1), range(start, end))


class _Window(Sequence[Message]):
    """Two stretches of a conversation. Making one copies and decodes nothing, and later appends do not show in it."""

    def __init__(self, conversation: Conversation, head: range, tail: range) -> None:
        self._at, self._head, self._tail = conversation.at, head, tail

    def __len__(self) -> int:
        return len(self._head) + len(self._tail)

    def __iter__(self) -> Iterator[Message]:
        return map(self._at, chain(self._head, self._tail))

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index] - len(self._head)
        return self._at(self._head[at] if at < 0 else self._tail[at])

    def __repr__(self) -> str:
        return repr(list(self))
