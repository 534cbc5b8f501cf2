"""What a conversation is made of: small, immutable, storable values that name no provider."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

FinishReason: TypeAlias = Literal["stop", "tool_call", "length", "content_filter"]


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens spent. `cached_tokens` is the part of `input_tokens` that the provider's cache served."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A model's request to run a tool.

    `arguments` is a mapping, or the model's raw text, which may be cut off or not JSON at all.
    `id` is the model's own label: it may be missing or repeated, so it is never a key.
    """

    name: str
    arguments: str | Mapping[str, Any] = ""
    id: str | None = None


class _Message(Struct, frozen=True, omit_defaults=True, tag_field="role"):
    pass


class UserMessage(_Message, frozen=True, tag="user"):
    """A prompt, which begins a turn; or, with `is_repair`, what the model is told of an answer that did not fit."""

    text: str
    is_repair: bool = False


class Reply(_Message, frozen=True, weakref=True, tag="assistant"):
    """A model's whole answer to one request.

    `opaque` is what the provider needs sent back (thinking, signatures, the order of the parts), and
    only the model that wrote it reads it. It holds no second copy of the text or the arguments.
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    finish_reason: FinishReason = "stop"
    opaque: str | None = None


class ToolResult(_Message, frozen=True, tag="tool"):
    """The answer to one `ToolCall`, whose `name` and `id` it repeats.

    A reply's results come straight after it, one for each call, in the order of the calls.
    """

    name: str
    content: str
    call_id: str | None = None
    is_error: bool = False


Message: TypeAlias = UserMessage | Reply | ToolResult


def to_stored(message: Message) -> dict[str, Any]:
    """Plain data, which spares each record a description of these classes and reads the same without them."""
    stored = msgspec.to_builtins(message)
    if "tool_calls" in stored:
        # A tuple would take the codec off its fast path.
        stored["tool_calls"] = list(stored["tool_calls"])
    return stored


def from_stored(stored: object) -> Message:
    return stored if isinstance(stored, Message) else msgspec.convert(stored, Message)
