"""Values to bytes and back: equal, and of the same type. docs/values.md gives the format."""

# This module walks values of any type, so narrowing one leaves its items unknown.
# pyright: reportUnknownVariableType=false, reportUnknownArgumentType=false, reportUnknownMemberType=false

from typing import Any

from .display import preview, to_json
from .errors import Unreadable, Unstorable
from .failures import decode_error, encode_error
from .forms import LIST, TUPLE, Refusal
from .packing import (
    MAX_BYTES,
    MAX_DEPTH,
    Packer,
    Unpacker,
    damaged,
    is_small_and_plain,
    on_fresh_stack,
    seal,
    unseal,
)

__all__ = ["MAX_BYTES", "MAX_DEPTH", "decode", "encode", "preview", "to_json"]

_NONE = seal(None)


def encode(value: Any, what: str = "value") -> bytes:
    """Raises `Unstorable`, with a path that starts at `what`, if any part would not come back as it is."""
    if value is None:
        return _NONE
    cls: Any = type(value)
    try:
        if cls is int or cls is bool or cls is float or (cls is str and len(value) < 2**20):
            return seal(value)
        if (cls is list or cls is dict or cls is tuple) and is_small_and_plain(value):
            data = seal(value if cls is dict else (LIST if cls is list else TUPLE, value))
            if len(data) <= MAX_BYTES:
                return data
    except (OverflowError, UnicodeEncodeError, RecursionError, TypeError):
        pass
    try:
        try:
            data = _dump(value)
        except RecursionError:
            data = on_fresh_stack(_dump, value)
    except Refusal as refusal:
        raise Unstorable(f"Cannot store {what}{_explain(refusal)}.") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Unstorable(f"Cannot store {what}: reading it raised {preview(error)}.") from error
    if len(data) > MAX_BYTES:
        raise Unstorable(f"Cannot store {what}: it takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}.")
    return data


def _dump(value: Any) -> bytes:
    return Packer(encode_error).dump(value)


def _explain(refusal: Refusal) -> str:
    labels: list[str] = []
    seen: set[int] = set()
    reason = refusal.reason
    for container, label in reversed(refusal.trail):
        if id(container) in seen:
            reason = "it contains itself. Break the cycle, for example with an id"
            break
        seen.add(id(container))
        labels.append(label)
    if len(labels) > 16:
        labels[8:-8] = ["..."]
    return f"{''.join(labels)}: {reason}"


def decode(data: bytes, *, strict: bool = False) -> Any:
    """Raises `Unreadable` on damage.

    An instance whose class is not loaded, or no longer fits, becomes plain data; with `strict` it is
    `Unreadable` too.
    """
    if data == _NONE:
        return None
    try:
        try:
            return _decode(data, strict)
        except RecursionError:
            return on_fresh_stack(_decode, data, strict)
    except (Unreadable, MemoryError):
        raise
    except Exception as error:
        raise damaged(error) from error


def _decode(data: bytes, strict: bool) -> Any:
    node = unseal(data)
    if type(node) is not list:
        return node
    tag: Any
    parts: Any
    tag, parts = node
    if tag == LIST:
        return parts
    if tag == TUPLE:
        return tuple(parts)
    return Unpacker(_decode_error, strict).load(node)


def _decode_error(data: bytes) -> BaseException:
    return decode_error(data, strict=True)
