"""Checks of what users pass, made where they pass it."""

import re
from datetime import timedelta
from typing import Any

from ..durable.codec import preview
from .errors import InvalidArgument, WrongType

Duration = float | timedelta

MOST_ID_BYTES = 1024
MOST_NAME_BYTES = 256
MOST_SECONDS = 1000 * 365 * 86400.0
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def seconds(value: Any, what: str) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise WrongType(f"{what} must be a number of seconds or a timedelta, not {preview(value)}.")
    if not 0 <= value <= MOST_SECONDS:
        raise InvalidArgument(f"{what} must be between 0 seconds and 1,000 years, not {preview(value)}.")
    return float(value)


def optional_seconds(value: Any, what: str) -> float | None:
    return None if value is None else seconds(value, what)


def integer(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise WrongType(f"{what} must be a whole number, not {preview(value)}.")
    if not least <= value < 1 << 62:
        raise InvalidArgument(f"{what} must be at least {least} and below 2**62, not {preview(value)}.")
    return value


def optional_integer(value: Any, what: str, least: int = 1) -> int | None:
    return None if value is None else integer(value, what, least)


def identifier(value: Any, what: str, most_bytes: int = MOST_ID_BYTES) -> str:
    if type(value) is str and 0 < len(value) <= most_bytes and value.isascii() and value.isprintable():
        return value
    if not isinstance(value, str):
        raise WrongType(f"{what} must be a string, not {preview(value)}.")
    if not value:
        raise InvalidArgument(f"{what} must not be empty.")
    if len(value) > most_bytes or len(value.encode(errors="replace")) > most_bytes:
        raise InvalidArgument(f"{what} must be at most {most_bytes:,} bytes long: {preview(value)}.")
    if _UNPRINTABLE.search(value):
        raise InvalidArgument(f"{what} must hold no control characters or lone surrogates: {preview(value)}.")
    return str.__str__(value) if type(value) is not str else value


def name(value: Any, what: str) -> str:
    return identifier(value, what, MOST_NAME_BYTES)


def storable_text(text: str, most: int = 8000) -> str:
    """Text that any database takes."""
    return text[:most].encode(errors="backslashreplace").decode().replace("\x00", "\\x00")
