"""What an action can do."""

import hashlib
import random
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import copy_context
from datetime import UTC, datetime
from functools import cached_property, partial
from types import FunctionType, MappingProxyType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    NoReturn,
    ParamSpec,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    cast,
    overload,
)
from uuid import UUID
from zlib import crc32

from msgspec.structs import replace

from ..durable import codec, fingerprint
from ..durable.records import PATCH, SIGNAL, Entry
from . import checks, logs, tallies
from .arguments import summarize
from .calls import Call
from .checks import Duration
from .children import Child
from .definitions import Agent, Definition, encode_input, name_of_agent
from .errors import Continue, WrongPlace, WrongType
from .futures import Future, Outcome, RunFuture
from .groups import Group, lazy_map
from .guarded import GuardedCall
from .keyed import NoMemory, Transcript
from .stepcalls import StepCall
from .steps import Step
from .suspects import Suspects
from .tree import check_event_kind
from .waits import Receive, Sleep

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from .execution import Execution

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

MAP_LIMIT = 100


class ChildOptions(TypedDict, total=False):
    key: str | None
    timeout: Duration | None
    detach: bool


class Locals:
    """What the actions of a run share, and replay builds again."""

    def __init__(self, run: "Execution") -> None:
        self._run = run
        self.state: dict[Any, Any] = {}
        self.outputs: list[Any] = []
        self.patches: dict[str, bool] = {}
        self.uuids = self.unread_maps = 0

    @cached_property
    def suspects(self) -> Suspects:
        return Suspects()

    @cached_property
    def random(self) -> random.Random:
        return random.Random(self._run.token)

    @cached_property
    def transcript(self) -> Transcript:
        return Transcript(self._run, [], 0)


class Context:
    """An action's handle on its run. Only that run's actions can use it, and not inside their calls."""

    __slots__ = ("_run",)

    def __init__(self, run: "Execution") -> None:
        self._run = run

    @overload
    def call(self, fn: Callable[P, Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def call(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs `fn` and records its outcome, or returns the recorded one. May suspend."""
        run = self._run
        call = make_call(run, fn, args, kwargs)
        call.caller = run.task
        return call.result()

    @overload
    def start(self, fn: Callable[P, Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]: ...
    @overload
    def start(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]: ...
    def start(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `call`, without waiting."""
        return make_call(self._run, fn, args, kwargs)

    @overload
    def submit(
        self, agent: "Callable[[Context, *Ts], R]", /, *args: *Ts, **options: Unpack[ChildOptions]
    ) -> RunFuture[R]: ...
    @overload
    def submit(
        self, agent: "Callable[Concatenate[Context, P], R]", /, *args: P.args, **kwargs: P.kwargs
    ) -> RunFuture[R]: ...
    @overload
    def submit(self, agent: Agent, value: Any = None, /, **options: Unpack[ChildOptions]) -> RunFuture[list[Any]]: ...
    @overload
    def submit(self, agent: str, /, *args: Any, **kwargs: Any) -> RunFuture[Any]: ...
    def submit(self, agent: Any, /, *args: Any, **kwargs: Any) -> RunFuture[Any]:
        """Starts a sub-agent, without waiting. Keywords other than the options go to its job."""
        run = self._run
        run.enter()
        name = name_of_agent(agent)
        options = (
            {option: kwargs.pop(option) for option in ChildOptions.__optional_keys__ & kwargs.keys()} if kwargs else {}
        )
        if definition := run.worker.agents.get(name):
            definition.check_input(args, kwargs, options)
        if not options:
            return Child(run, name, args, kwargs)
        key = options.get("key")
        key = None if key is None else checks.identifier(key, "A key")
        timeout = checks.optional_seconds(options.get("timeout"), "timeout")
        return Child(run, name, args, kwargs, key, timeout, bool(options.get("detach")))

    def combine(self, futures: Iterable[Future[T]]) -> Group[T]:
        self._run.enter()
        return Group(self._run, futures)

    @overload
    def map(
        self, target: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T], /, limit: int = MAP_LIMIT
    ) -> Iterator[tuple[T, Outcome[R]]]: ...
    @overload
    def map(
        self, target: "Callable[[Context, T], R] | Callable[[T], R]", items: Iterable[T], /, limit: int = MAP_LIMIT
    ) -> Iterator[tuple[T, Outcome[R]]]: ...
    @overload
    def map(
        self, target: Agent | str, items: Iterable[T], /, limit: int = MAP_LIMIT
    ) -> Iterator[tuple[T, Outcome[Any]]]: ...
    def map(self, target: Any, items: Iterable[T], /, limit: int = MAP_LIMIT) -> Iterator[tuple[T, Outcome[Any]]]:
        """Runs an agent or a callable on each item, at most `limit` ahead of the reader. Each step may suspend."""
        own = self._locals
        start: Any = self.submit if isinstance(target, Definition | str) else self.start
        outcomes = lazy_map(own, partial(start, target), iter(items), checks.integer(limit, "ctx.map's limit"))
        own.unread_maps += 1
        return outcomes

    def sleep(self, duration: Duration) -> None:
        """A durable timer. Suspends."""
        Sleep(self._run, "sleep", checks.seconds(duration, "ctx.sleep's duration")).result()

    def signal(self, name: str) -> Future[Any]:
        """The next signal of this name, as a future."""
        return Receive(self._run, checks.name(name, "A signal's name"))

    def receive(self, name: str, timeout: Duration | None = None) -> Any:
        """The next signal of this name, or raises WaitTimeout. May suspend."""
        seconds = checks.optional_seconds(timeout, "timeout")
        signal = self.signal(name)
        try:
            return signal.result(seconds)
        except BaseException:
            # A signal that comes later is for a later wait.
            if not self._run.unwinding:
                signal.cancel()
            raise

    def send(self, run_id: str, name: str, value: Any = None) -> None:
        """Signals another run, once. One that is unknown or has ended does not get it, unless it is retried."""
        run = self._run
        checks.identifier(run_id, "A run's id")
        data = codec.encode(value, f"the signal {checks.name(name, 'A name')}")
        digest = crc32(run_id.encode(), fingerprint.short_digest(value, data))
        signal = Entry(SIGNAL, 0, run.clock.now(), data, name)
        run.once(f"send {name}", lambda _: run.worker.send(run_id, signal), digest)

    def emit(self, event: object) -> None:
        """Triggers this run's actions for the event. They start when this one next waits. Never suspends."""
        run = self._run
        task = run.enter()
        if not isinstance(run.definition, Agent):
            raise WrongPlace(f"{run.definition.name} is a job, which has no actions to trigger. Use ctx.publish.")
        for action in run.definition.actions:
            if isinstance(event, action.event_type) and (action.when is None or action.when(event)):
                run.spawn(partial(run.run_action, action.fn, event), copy_context(), task.shields)

    def output(self, value: Any) -> None:
        """Adds to the run's outputs, which are events, and the result of an `Agent`."""
        run = self._run
        data = codec.encode(value, "the output")
        announce = partial(run.announce, "output", data)
        run.once("output", announce, fingerprint.digest(value), summarize((value,), {}), exact=True)
        if isinstance(run.definition, Agent):
            run.locals().outputs.append(codec.decode(data))

    def publish(self, value: Any, *, kind: str = "published") -> None:
        """Adds an event to the run's log, once."""
        check_event_kind(checks.name(kind, "An event's kind"))
        data = codec.encode(value, "the published value")
        self._run.once(
            f"publish {kind}", partial(self._run.announce, kind, data), fingerprint.short_digest(value, data)
        )

    def tally(self, amounts: Mapping[str, int], limits: Mapping[str, int] | None = None) -> dict[str, int] | None:
        """Adds to counters that the whole tree shares, and returns their totals. May suspend.

        If a total would then be over its limit, adds nothing and returns None.
        """
        self._run.enter()
        return tallies.tally(self._run, amounts, limits or {})

    @property
    def run_id(self) -> str:
        self._run.enter()
        return self._run.id

    @property
    def key(self) -> str | None:
        self._run.enter()
        return self._run.row.key

    @property
    def state(self) -> dict[Any, Any]:
        """Shared by this run's actions. Replay rebuilds it, so it may hold anything."""
        return self._locals.state

    @property
    def memory(self) -> MutableMapping[Any, Any]:
        """What this agent and key keep across runs. Stored when the run succeeds."""
        run = self._run
        run.enter()
        return NoMemory() if run.keyed is None else run.keyed.memory()

    @property
    def transcript(self) -> Transcript:
        """This agent and key's append-only log, kept however the run ends."""
        keyed = self._run.keyed
        fallback = self._locals
        return fallback.transcript if keyed is None else keyed.transcript()

    @property
    def shared(self) -> Mapping[str, Any]:
        """What this run and its ancestors have passed to `share`."""
        self._run.enter()
        data = self._run.heritage.shared
        return MappingProxyType(codec.decode(data) if data else {})

    def share(self, name: str, value: Any) -> None:
        """Adds to `shared`, for this run and for the sub-agents that it starts from now on. Never suspends."""
        shared = codec.encode({**self.shared, checks.name(name, "A name"): value}, "ctx.shared")
        self._run.heritage = replace(self._run.heritage, shared=shared)

    def now(self) -> datetime:
        """The time, in UTC, of the last thing that the run heard. It moves only across waits."""
        self._run.enter()
        return datetime.fromtimestamp(self._run.now, UTC)

    def uuid(self) -> UUID:
        """A new UUID, the same on replay. It follows from the run's id, so it is no secret."""
        seed = self._seed_in_marked()
        if seed is None:
            own = self._locals
            own.uuids += 1
            seed = f"{self._run.token}/{own.uuids}"
        return UUID(bytes=hashlib.blake2b(seed.encode(), digest_size=16).digest(), version=4)

    @property
    def random(self) -> random.Random:
        seed = self._seed_in_marked()
        return self._locals.random if seed is None else random.Random(seed)

    def _seed_in_marked(self) -> str | None:
        """A marked callable draws apart from its action, since replay may skip it."""
        run = self._run
        task = run.enter()
        return None if task.scope is None else f"{run.token}/{task.number_apart()}"

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger bound to the run. It is silent on replay."""
        run = self._run
        run.enter()
        return logs.logger(lambda: run.repeating, run=run.id, agent=run.row.agent)

    @contextmanager
    def shield(self) -> Generator[None]:
        """Holds off cancellation: waits inside return as usual, and work started inside is not cancelled."""
        task = self._run.enter()
        task.shields += 1
        try:
            yield
        finally:
            task.shields -= 1

    def patched(self, name: str) -> bool:
        """False for a run that had passed this point before the patch existed, and otherwise True. Never suspends."""
        run, patches = self._run, self._locals.patches
        if checks.name(name, "A patch's name") not in patches:
            known = run.replay is not None and name in run.replay.patches
            patches[name] = known or not run.replaying
            if patches[name] and not known:
                run.record(Entry(PATCH, 0, run.clock.now(), name=name))
        return patches[name]

    def continue_as(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Ends this action. Once the run has nothing open, it starts over with these arguments and an empty journal."""
        run = self._run
        run.begin_operation()
        run.definition.check_input(args, kwargs, ())
        run.successor = encode_input(run.definition.name, args, kwargs)
        raise Continue

    @property
    def _locals(self) -> Locals:
        self._run.enter()
        return self._run.locals()


def make_call(run: "Execution", fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if fn.__class__ is not FunctionType:
        if isinstance(fn, Step):
            return _call_step(run, cast("Step[..., Any]", fn), args, kwargs)
        if fn.__class__ is partial and fn.func.__class__ is Step:
            return _call_step(run, fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
        _check_callable(fn)
        fn = fingerprint.freeze(fn)
    name = f"call {fingerprint.name_of(fn)}"
    digest, args, kwargs = fingerprint.capture(fn, args, kwargs)
    return Call(run, name, digest, summarize(args, kwargs), run.worker.stand_in(fn, None), args, kwargs)


def _call_step(run: "Execution", step: "Step[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    fn, digest, text = fingerprint.freeze(step.fn), 0, ""
    if step.check_arguments:
        digest, args, kwargs = fingerprint.capture(fn, args, kwargs)
        text = summarize(args, kwargs)
    kind = GuardedCall if step.guarded else StepCall
    return kind(step, run, f"call {step.name}", digest, text, run.worker.stand_in(fn, step), args, kwargs)


def _check_callable(fn: object) -> None:
    if isinstance(fn, Definition):
        raise WrongType(f"{fn.name} is an agent. Start it with ctx.submit({fn.name}, ...).")
    if not callable(fn):
        given = summarize((fn,), {})
        raise WrongType(f"A call needs a callable, not {given}. Write ctx.call(fn, x), not ctx.call(fn(x)).")
