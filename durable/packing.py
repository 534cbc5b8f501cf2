"""The tagging pass between values and trees that msgpack holds exactly, and the checked bytes of those.

A node is a scalar, a dict of plain data, or `[tag, parts]`. Parts are plain data too, unless the tag
is inverted (`~tag`): then each part is a node.
"""

# This module walks values of any type, so narrowing one leaves its items unknown.
# pyright: reportUnknownVariableType=false, reportUnknownArgumentType=false, reportUnknownMemberType=false

import _thread
from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32
from zoneinfo import ZoneInfoNotFoundError

import msgspec

from .classes import Misfit, Shape, form_of, plain_data, root_of
from .errors import Unreadable
from .forms import ANY_DICT, CLASSES, DICT, ERROR, FIRST_CLASS, FORMS, LIST, Form, Refusal, Standard
from .lookup import ClassName, find_class, name_class

T = TypeVar("T")

MAX_DEPTH = 256
# A run's row holds three values, and both databases limit a row to about 1 GB.
MAX_BYTES = 256 * 2**20
ITEM_BYTES = 8

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NUMBERS = frozenset({type(None), bool, int, float})
_ONLY_STR = frozenset({str})
# Cycles are looked for only this far down, where few values reach.
_WATCH_DEPTH = 8
# A part this large is packed once however often it appears, so `x = [x, x]` in a loop is sized quickly.
_SHARE_BYTES = 4096
# The CRC-32 of any bytes that end in their own CRC-32.
_RESIDUE = 0x2144DF1C

to_msgpack = msgspec.msgpack.Encoder().encode


def _no_extensions(code: int, data: memoryview) -> Any:
    raise ValueError(f"unknown extension type {code}")


_from_msgpack = msgspec.msgpack.Decoder(ext_hook=_no_extensions).decode
_skim = msgspec.msgpack.Decoder(msgspec.Raw).decode
_JOINS = {form.tag: form.join for form in (*FORMS.values(), ANY_DICT)}


class OverLimit(Refusal):
    """The value is too large, too deep, or contains itself."""


def seal(tree: Any) -> bytes:
    body = to_msgpack(tree)
    return body + crc32(body).to_bytes(4, "little")


def unseal(data: bytes) -> Any:
    if crc32(data) != _RESIDUE:
        raise ValueError("its checksum does not match")
    body = data[:-4] if len(data) < 4096 else memoryview(data)[:-4]
    # The decoder allocates the length that an array claims; skimming checks the claim first.
    _skim(body)
    return _from_msgpack(body)


def damaged(error: BaseException) -> Unreadable:
    return Unreadable(
        f"Cannot read a stored value: the record is damaged ({type(error).__name__}: {str(error)[:200]}). "
        "Restore the store from a backup."
    )


def on_fresh_stack(function: Callable[..., T], *args: Any) -> T:
    """Calls `function` on a new thread, so that the depth of the caller's stack cannot change the result."""
    results: list[T] = []
    errors: list[BaseException] = []
    done = _thread.allocate_lock()

    def run() -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        finally:
            done.release()

    done.acquire()
    # `threading` needs several frames of its own, and the caller may have none left.
    _thread.start_new_thread(run, ())
    done.acquire()
    if errors:
        raise errors.pop()
    return results[0]


def is_small_and_plain(value: Any, levels: int = 3) -> bool:
    """Whether the items of a list, tuple or dict need neither tags nor a check of the limits."""
    if len(value) > 32:
        return False
    if type(value) is dict:
        for key in value:
            if type(key) is not str or len(key) > 64:
                return False
        value = value.values()
    item: Any
    for item in value:
        kind: Any = type(item)
        if kind is str:
            # Shorter in the last level, which may have a million items.
            if len(item) > (4096 if levels else 128):
                return False
        elif kind not in _NUMBERS and not (
            (kind is list or kind is dict) and levels and (not item or is_small_and_plain(item, levels - 1))
        ):
            return False
    return True


def _fits_msgpack(value: Any) -> bool:
    try:
        to_msgpack(value)
    except (OverflowError, UnicodeEncodeError):
        return False
    return True


class Packer:
    """Turns one value into a tree, sharing its plain parts."""

    max_depth = MAX_DEPTH

    def __init__(self, pack_error: Callable[[BaseException], Any], max_bytes: int = MAX_BYTES) -> None:
        self.pack_error = pack_error
        self.max_bytes = max_bytes
        self.careful = False

    def dump(self, value: Any, write: Callable[[Any], bytes] = seal) -> bytes:
        try:
            return write(self._tree(value))
        except (OverflowError, UnicodeEncodeError):
            # Huge ints and lone surrogates are too rare to look for the first time.
            self.careful = True
            return write(self._tree(value))

    def _tree(self, value: Any) -> Any:
        self.size = 0
        self.tags: dict[Form, int] = {}
        self.shared: dict[tuple[int, int], tuple[Any, Any, int]] = {}
        self.open: set[int] = set()
        if type(value) in SCALARS:
            self.spend(len(value) if type(value) in (str, bytes) else 0)
            if not self.careful:
                return value
        node = self.pack(value, 1)
        node = (LIST, node) if type(node) is list else node
        names = [name_class(form.cls, form.kind, form.fields) for form in self.tags if isinstance(form, Shape)]
        return (CLASSES, (names, node)) if names else node

    def spend(self, size: int) -> None:
        self.size += size
        if self.size > self.max_bytes:
            raise OverLimit(f"the value grows past {self.max_bytes // 2**20} MiB. Keep it in a file and store the path")

    def split(self, value: Any, form: Form | None) -> tuple[Form, Any, Any]:
        """The form, tag and parts of anything but a list or a dict with string keys."""
        if form is not None:
            tag = form.tag if form.tag >= 0 else self.tags.setdefault(form, FIRST_CLASS + len(self.tags))
            return form, tag, form.split(value)
        cls: type = type(value)
        if issubclass(cls, BaseException):
            return _ERROR_FORM, ERROR, (self.pack_error(value),)
        base = next((base for base in cls.__mro__ if base in FORMS or base in SCALARS), None)
        if base is not None:
            raise Refusal(f"a {cls.__name__} would come back as a plain {base.__name__}. Convert it to one first")
        if callable(getattr(cls, "result", None)):
            raise Refusal(f"a {cls.__name__} is a future, which is not a storable type. Store its result()")
        raise Refusal(
            f"a {cls.__name__} is not a storable type. Use plain data, a dataclass, a named tuple, "
            "an enum, or a msgspec or pydantic model"
        )

    def finish(self, form: Form, tag: Any, parts: Any, nodes: Any) -> Any:
        """The node for `parts`. `nodes` is None if they are plain."""
        if nodes is None:
            return (tag, parts)
        for key, node in nodes.items() if type(nodes) is dict else enumerate(nodes):
            if type(node) is list:
                nodes[key] = (LIST, node)
        return (~tag, nodes)

    def pack(self, value: Any, depth: int) -> Any:
        """The node for `value`: the value itself, if it is plain."""
        cls: Any = type(value)
        careful = self.careful
        if careful and cls in SCALARS and _fits_msgpack(value):
            self.spend(len(value) if cls is str or cls is bytes else 0)
            return value
        if self.shared and (known := self.shared.get((id(value), depth))):
            self.spend(known[2])
            return known[1]
        if depth > _WATCH_DEPTH:
            self._enter(value, depth)

        parts: Any
        if cls is list or (
            cls is dict and _ONLY_STR.issuperset(map(type, value)) and (not careful or _fits_msgpack([*value]))
        ):
            form = FORMS[cls]
            tag, parts = form.tag, value
        else:
            form, tag, parts = self.split(value, ANY_DICT if cls is dict else form_of(cls))

        start = self.size
        keyed = type(parts) is dict
        size = ITEM_BYTES * len(parts) + (sum(map(len, parts)) if keyed else 0)
        nodes: Any = None
        if len(parts) > 32:
            self.spend(size)
            size = 0
            items: Any = parts.values() if keyed else parts
            if not careful and _NUMBERS.issuperset(map(type, items)):
                items = ()
            else:
                items = parts.items() if keyed else enumerate(parts)
        else:
            items = parts.items() if keyed else enumerate(parts)
        for key, item in items:
            kind: Any = type(item)
            if not careful:
                if kind is str or kind is bytes:
                    size += len(item)
                    continue
                if kind in _NUMBERS:
                    continue
            try:
                node = self.pack(item, depth + 1)
            except Refusal as refusal:
                refusal.trail.append((value, form.label(parts, key)))
                raise
            if node is not item:
                if nodes is None:
                    nodes = dict(parts) if keyed else list(parts)
                nodes[key] = node
        self.size += size
        if self.size > self.max_bytes:
            self.spend(0)

        node = value if nodes is None and tag <= DICT else self.finish(form, tag, parts, nodes)
        if depth > _WATCH_DEPTH:
            self.open.discard(id(value))
        if self.size - start > _SHARE_BYTES:
            self.shared[id(value), depth] = (value, node, self.size - start)
        return node

    def _enter(self, value: Any, depth: int) -> None:
        if id(value) in self.open:
            raise OverLimit("it contains itself")
        form = form_of(type(value))
        if depth > self.max_depth and (form is None or form.copied or form is FORMS[frozenset]):
            raise OverLimit(f"it is nested more than {self.max_depth} levels deep. Flatten it")
        self.open.add(id(value))


_ERROR_FORM = Standard(ERROR, tuple, tuple)


class Unpacker:
    """Turns one tree back into its value, reusing the tree's own lists and dicts."""

    def __init__(self, unpack_error: Callable[[Any], Any], strict: bool) -> None:
        self.unpack_error = unpack_error
        self.strict = strict
        self.joins = _JOINS

    def load(self, node: Any) -> Any:
        if type(node) is list and node[0] == CLASSES:
            names, node = node[1]
            found = map(self._builder, msgspec.convert(names, list[ClassName]))
            self.joins = _JOINS | dict(enumerate(found, FIRST_CLASS))
        try:
            return self.unpack(node) if type(node) is list else node
        except ZoneInfoNotFoundError as error:
            raise Unreadable(f"Cannot read a stored value: {error.args[0]}. Install tzdata.") from None

    def unpack(self, node: Any) -> Any:
        tag, parts = node
        if tag < 0:
            tag = ~tag
            for key, part in parts.items() if type(parts) is dict else enumerate(parts):
                if type(part) is list:
                    parts[key] = self.unpack(part)
        if tag == ERROR:
            return self.unpack_error(*parts)
        return self.joins[tag](parts)

    def _builder(self, name: ClassName) -> Callable[[Any], Any]:
        def fields_of(cls: type) -> tuple[str, ...] | None:
            form = form_of(cls)
            return form.fields if isinstance(form, Shape) and form.kind == name.kind else None

        def without_class(state: Any, reason: object) -> Any:
            if self.strict:
                raise Unreadable(f"Cannot rebuild a stored {name}: {reason}.") from None
            return plain_data(name.kind, state)

        cls = find_class(name, root_of(name.kind), fields_of, thorough=self.strict)
        shape = None if cls is None else form_of(cls)
        if not isinstance(shape, Shape):
            reason = (
                f"no such {name.kind} is loaded, nor exactly one of that name with its fields. "
                "Import the module that defines it before the engine opens"
            )
            return lambda state: without_class(state, reason)
        join = shape.builder(name.fields)
        if name.fields and name.fields == shape.fields:
            return join

        def build(state: Any) -> Any:
            try:
                return join(state)
            except Misfit as misfit:
                return without_class(state, misfit)

        return build
