"""What replay compares of a call: the callable's name, and a digest of its arguments.

Digests are on disk. They must not depend on the process, the hash seed or the Python version.
"""

# This module walks values of any type, so narrowing one leaves its items unknown.
# pyright: reportUnknownVariableType=false, reportUnknownArgumentType=false, reportUnknownMemberType=false

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import blake2b
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast
from zlib import adler32, crc32

import msgspec

from .classes import EXTRA, Default, Shape, form_of
from .display import message_of
from .forms import FIRST_CLASS, FORMS, LIST, OPAQUE, Form, Members, Pairs, Refusal, Standard
from .lookup import short_name
from .packing import MAX_DEPTH, SCALARS, OverLimit, Packer, is_small_and_plain, on_fresh_stack

F = TypeVar("F", bound=Callable[..., Any])

_canonical = msgspec.msgpack.Encoder(order="sorted").encode
_new_hash = blake2b(digest_size=8).copy
_TAGGED = _canonical((0, 0))[0]
_OPAQUE = Standard(OPAQUE, tuple, tuple)
_EMPTY_FACTORIES = (
    list,
    dict,
    set,
    frozenset,
    tuple,
    str,
    bytes,
    int,
    float,
    bool,
    deque,
    Counter,
    OrderedDict,
)


def _hash(data: bytes) -> int:
    state = _new_hash()
    state.update(data)
    return int.from_bytes(state.digest(), signed=True)


def _type_name(value: object) -> str:
    return short_name(type(value).__qualname__)


def _is_constant(factory: Any) -> bool:
    """Whether a default factory surely has no effect, and gives the same in every process."""
    if type(factory) is not FunctionType:
        return any(factory is empty for empty in _EMPTY_FACTORIES)
    code = factory.__code__
    nested = any(type(constant) is CodeType for constant in code.co_consts)
    if code.co_argcount or code.co_kwonlyargcount or code.co_freevars or nested:
        return False
    harmless = {cls.__name__ for cls in (*_EMPTY_FACTORIES, defaultdict)} | {"Decimal", "timedelta", "Path"}
    return harmless.issuperset(code.co_names)


@lru_cache(maxsize=2048)
def _usual_values(shape: Shape) -> dict[str, Any]:
    """For each field whose default is known without running user code of unknown effect, that default."""

    def known(default: Default) -> bool:
        return default.factory is None or _is_constant(default.factory)

    return {name: default.make({}) for name, default in shape.defaults.items() if known(default)}


class _Canonical(Packer):
    """Packs equal values alike: classes by name, without defaults, and unordered things sorted."""

    def __init__(self) -> None:
        super().__init__(lambda error: [_type_name(error), message_of(error)])

    def split(self, value: Any, form: Form | None) -> tuple[Form, Any, Any]:
        try:
            if isinstance(form, Shape):
                return form, FIRST_CLASS, self._state(form, value, 0) | {"": _type_name(value)}
            return super().split(value, form)
        except Refusal as refusal:
            if isinstance(refusal, OverLimit):
                raise
            return _OPAQUE, OPAQUE, (_type_name(value),)

    def _state(self, shape: Shape, value: Any, depth: int) -> dict[str, Any]:
        state = shape.split(value)
        if not shape.fields and not shape.copied:
            return {"name": state["name"]} if "name" in state else state
        defaults = shape.defaults
        return {
            name: state[name]
            for name in shape.fields
            if name in state and not (name in defaults and self._is_default(shape, name, state[name], depth))
        } | (state.get(EXTRA) or {})

    def _is_default(self, shape: Shape, name: str, value: Any, depth: int) -> bool:
        cls: Any = type(value)
        usual = _usual_values(shape)
        if name in usual:
            default = usual[name]
            if value is default or cls is not type(default):
                return value is default
            if cls in SCALARS:
                return value == default
            with suppress(ValueError, TypeError):
                # Equality alone would take [1] for [1.0].
                return value == default and (not value or _dump(value) == _dump(default))
            return False
        # With `default_factory=Options`, the default is an Options with nothing but defaults.
        inner = form_of(cls)
        return (
            shape.defaults[name].factory is cls
            and isinstance(inner, Shape)
            and depth < MAX_DEPTH
            and not self._state(inner, value, depth + 1)
        )

    def finish(self, form: Form, tag: Any, parts: Any, nodes: Any) -> Any:
        tag, nodes = super().finish(form, tag, parts, nodes)
        if isinstance(form, Members):
            nodes = sorted(map(_canonical, nodes))
        elif isinstance(form, Pairs) and form is not FORMS[OrderedDict]:
            nodes = sorted(_canonical(nodes[at : at + 2]) for at in range(0, len(nodes), 2))
        return tag, nodes


def _copy(value: Any, depth: int, copies: dict[int, tuple[Any, Any]]) -> Any:
    cls: Any = type(value)
    form = form_of(cls)
    if form is None or not form.copied:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if depth > MAX_DEPTH:
        raise OverLimit("too deep")
    try:
        parts = form.split(value)
    except Refusal:
        return value
    keyed = isinstance(parts, dict)
    parts = cast(Any, parts.copy() if keyed else list(parts))
    # Keys and members stay the same objects, since some are found by identity.
    if not isinstance(form, Members) and not SCALARS.issuperset(map(type, parts.values() if keyed else parts)):
        step = 2 if isinstance(form, Pairs) else 1
        for key in parts if keyed else range(step - 1, len(parts), step):
            if type(parts[key]) not in SCALARS:
                parts[key] = _copy(parts[key], depth + 1, copies)
    result = form.join(parts)
    copies[id(value)] = (value, result)
    return result


def _or_else(function: Callable[..., Any], *args: Any, fallback: Any) -> Any:
    try:
        try:
            return function(*args)
        except RecursionError:
            return on_fresh_stack(function, *args)
    except MemoryError:
        raise
    except Exception:
        return fallback


def _copied(value: Any) -> Any:
    return value if type(value) in SCALARS else _or_else(_copy, value, 1, {}, fallback=value)


def _dump(value: Any) -> bytes:
    return _Canonical().dump(value, _canonical)


def digest(value: Any) -> int:
    """A signed 64-bit digest. What cannot be stored counts by the name of its type."""
    cls: Any = type(value)
    try:
        if cls in SCALARS:
            return _hash(_canonical(value))
        if (cls is list or cls is dict) and is_small_and_plain(value):
            return _hash(_canonical(value if cls is dict else (LIST, value)))
    except (OverflowError, UnicodeEncodeError, RecursionError, TypeError):
        pass
    data = _or_else(_dump, value, fallback=None)
    return _hash(_canonical((OPAQUE, [_type_name(value)])) if data is None else data)


def short_digest(value: Any, data: bytes) -> int:
    """32 bits, of a value that has been encoded. Its checksum serves, unless it has tags: a set's order can change."""
    return digest(value) & 0xFFFFFFFF if data[0] == _TAGGED else int.from_bytes(data[-4:])


def _bound(fn: Any) -> list[Any]:
    """The arguments that travel inside a callable."""
    found: list[Any] = []
    while isinstance(fn, partial):
        wrapper = cast(Any, fn)
        found.append(_digest_each(wrapper.args, wrapper.keywords))
        fn = wrapper.func
    if type(fn) is FunctionType and fn.__code__.co_name == "<lambda>":
        captured = [
            *(fn.__defaults__ or ()),
            *(value for _, value in sorted((fn.__kwdefaults__ or {}).items())),
        ]
        for cell in fn.__closure__ or ():
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                captured.append(cell.cell_contents)
        found.extend(digest(value) for value in captured if type(value) in SCALARS)
    return found


def _digest_each(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    # One by one, so that an argument that contains itself does not hide the others.
    return [
        [digest(value) for value in args],
        [[digest(name), digest(kwargs[name])] for name in sorted(kwargs)],
    ]


def _flat_digest(args: tuple[Any, ...], kwargs: dict[str, Any], more: object) -> int:
    """Of arguments that are all scalars, and otherwise 0. Two checksums take a fifth of the time of one hash."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in SCALARS:
            return 0
    try:
        data = _canonical((args, kwargs or None, more))
    except (OverflowError, UnicodeEncodeError):
        return 0
    return crc32(data) << 31 ^ adler32(data)


def _deep_digest(args: tuple[Any, ...], kwargs: dict[str, Any], more: object) -> int:
    return _hash(_canonical((_digest_each(args, kwargs), more)))


def digest_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], more: object) -> int:
    """`more` is plain data that counts along with them."""
    return _flat_digest(args, kwargs, more) or _deep_digest(args, kwargs, more)


def capture(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """The digest of a call's arguments, and copies of the values, which the caller can no longer change."""
    bound = () if type(fn) is FunctionType and fn.__code__.co_name != "<lambda>" else _bound(fn)
    if flat := _flat_digest(args, kwargs, bound):
        return flat, args, kwargs
    return (
        _deep_digest(args, kwargs, bound),
        tuple([_copied(value) for value in args]),
        {name: _copied(value) for name, value in kwargs.items()},
    )


def freeze(fn: F) -> F:
    """A partial with copies of its bound arguments; any other callable as it is."""
    if not isinstance(fn, partial):
        return fn
    bound = cast(Any, fn)
    keywords = {name: _copied(value) for name, value in bound.keywords.items()}
    new: Any = partial.__new__
    frozen = new(type(bound), freeze(bound.func), *map(_copied, bound.args), **keywords)
    vars(frozen).update(vars(bound))
    return frozen


def name_of(fn: Any) -> str:
    """A callable's name, which stays the same when it moves to another module."""
    if type(fn) is FunctionType:
        return short_name(fn.__qualname__)
    while isinstance(fn, partial):
        fn = cast(Any, fn).func
    if type(fn) is MethodType:
        owner = fn.__self__
        # The instance's class, so that moving a method to a base class changes nothing.
        cls = owner if isinstance(owner, type) else type(owner)
        return f"{short_name(cls.__qualname__)}.{name_of(fn.__func__).rpartition('.')[2]}"
    try:
        name = fn.__qualname__
    except Exception:
        name = None
    return short_name(name) if type(name) is str else _type_name(fn)
