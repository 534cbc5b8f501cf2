import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pytest

from bide.engine import (
    Agent,
    Client,
    Engine,
    Input,
    InvalidArgument,
    KeyChanged,
    KeyCycle,
    RunBlocked,
    RunCancelled,
    RunConflict,
    RunTimeout,
    Unstorable,
    WrongPlace,
    WrongType,
    job,
)
from bide.engine.testing import TestEngine

from support.processes import running, script


@job
def note(ctx, text, then="return"):
    notes = ctx.memory.setdefault("notes", [])
    notes.append(text)
    if then == "wait":
        then = ctx.receive("go")
    if then == "raise":
        raise ValueError(text)
    return notes


@job
def touch(ctx, keys, wait=False):
    if wait:
        ctx.receive("go")
    if not keys:
        return "end"
    return ctx.submit(touch, keys[1:], key=keys[0]).result()


@pytest.fixture
def engine(store):
    with TestEngine([note, touch], store=store) as engine:
        yield engine


def statuses(engine, runs):
    engine.settle()
    return [run.status for run in runs]


def test_runs_of_a_key_go_one_at_a_time_in_order_and_other_keys_go_on(engine):
    runs = [engine.submit(note, text, "wait", key="k") for text in "abc"]
    assert engine.submit(note, "x", key="other").result() == ["x"]
    assert statuses(engine, runs) == ["waiting", "queued", "queued"]
    for run in reversed(runs):
        run.send("go", "return")
    assert [run.result() for run in runs] == [["a"], ["a", "b"], ["a", "b", "c"]]


def test_a_keys_order_holds_for_a_backlog_larger_than_the_engine_takes_at_once(store):
    with Client(store) as client:
        runs = client.submit_many(note, range(300), key="k")
        with Engine(store, [note], max_active=8):
            assert runs[-1].result() == list(range(300))


def test_a_priority_passes_no_run_that_has_joined_the_keys_queue(engine):
    holder = engine.submit(note, "holder", "wait", key="k")
    engine.submit(note, "low", key="k")
    engine.settle()
    high = engine.submit(note, "high", key="k", priority=9)
    holder.send("go", "return")
    assert high.result() == ["holder", "low", "high"]


def test_a_delayed_run_joins_its_keys_queue_when_it_is_due(engine):
    late = engine.submit(note, "late", key="k", delay=60)
    assert engine.submit(note, "now", key="k").result() == ["now"]
    assert late.result() == ["now", "late"]


def test_many_submitters_lose_no_update_and_each_keeps_its_order(store):
    def submit(who):
        with Client(store) as client:
            return [client.submit(note, (who, n), key="k") for n in range(10)]

    with Engine(store, [note]) as engine, ThreadPoolExecutor(4) as threads:
        list(threads.map(submit, range(4)))
        notes = engine.submit(note, ("last", 0), key="k").result()
    assert [[n for by, n in notes if by == who] for who in range(4)] == [list(range(10))] * 4


def test_agents_do_not_share_a_key(store):
    twin = job(note.fn, name="twin")
    with TestEngine([note, twin], store=store) as engine:
        engine.submit(note, "held", "wait", key="k")
        assert engine.submit(twin, "mine", key="k").result() == ["mine"]


@pytest.mark.parametrize("ending", [ValueError, RunCancelled, RunTimeout])
def test_a_run_that_does_not_succeed_leaves_memory_as_it_was_and_frees_the_key(engine, ending):
    engine.submit(note, "kept", key="k")
    run = engine.submit(note, "lost", "wait", key="k", timeout=60)
    after = engine.submit(note, "next", key="k")
    engine.settle()
    assert engine.memory(note, "k") == {"notes": ["kept"]}
    if ending is ValueError:
        run.send("go", "raise")
    elif ending is RunCancelled:
        run.cancel()
    with pytest.raises(ending):
        run.result()
    assert after.result() == ["kept", "next"]


def test_a_cancel_that_races_the_ending_and_memory_agree(store):
    with Engine(store, [note]) as engine, Client(store) as client:
        kept = []
        for number in range(30):
            run = engine.submit(note, number, key="k")
            kept += [] if client.cancel(run.id) else [number]
            with contextlib.suppress(RunCancelled):
                run.result()
        assert engine.submit(note, "end", key="k").result() == [*kept, "end"]


def test_cancelling_a_queued_run_neither_frees_nor_jams_the_key(engine):
    runs = [engine.submit(note, text, "wait", key="k") for text in "abc"]
    engine.settle()
    assert runs[1].cancel()
    assert statuses(engine, runs) == ["waiting", "cancelled", "queued"]
    for run in runs:
        run.send("go", "return")
    assert runs[2].result() == ["a", "c"]


@pytest.mark.parametrize("interruption", ["crash", "restart", "unload"])
def test_replay_does_not_apply_a_change_twice_or_let_the_queue_past(engine, interruption):
    engine.submit(note, "a", key="k")
    runs = [engine.submit(note, "b", "wait", key="k"), engine.submit(note, "c", key="k")]
    engine.settle()
    if interruption == "unload":
        engine.advance(3600)
        assert engine.stats().loaded == 0
    else:
        getattr(engine, interruption)()
    assert statuses(engine, runs) == ["waiting", "queued"]
    runs[0].send("go", "return")
    assert runs[1].result() == ["a", "b", "c"]


def test_a_key_counts_each_run_once_across_sigkills(tmp_path, store):
    source = """
        import sys, time
        from bide.engine import Engine, job

        @job
        def note(ctx, text):
            ctx.memory.setdefault("notes", []).append(text)
            ctx.call(time.sleep, 0.005)

        Engine(sys.argv[1], [note]).serve()
    """
    with Client(store) as client:
        runs = client.submit_many("note", range(30), key="k")
        for run in runs[9::10]:
            with running(script(tmp_path, source), store):
                run.result()
        assert client.memory("note", "k") == {"notes": list(range(30))}


def test_a_blocked_run_keeps_its_key_until_it_is_cancelled(engine):
    runs = [engine.submit(note, "a", "wait", key="k"), engine.submit(note, "b", key="k")]
    engine.settle()
    engine.restart([job(lambda ctx, *args: ctx.call(len, args), name="note")])
    with pytest.raises(RunBlocked):
        runs[0].result()
    assert statuses(engine, runs) == ["blocked", "queued"]
    runs[0].cancel()
    assert runs[1].result() == 1


@dataclass
class Cart:
    total: Decimal


def test_memory_keeps_types_deletions_and_emptiness(store):
    @job
    def replace(ctx, new):
        old = dict(ctx.memory)
        ctx.memory.clear()
        ctx.memory.update(new)
        return old

    first = {(1, 2): Cart(Decimal("1.10")), "tags": {"a"}}
    with Engine(store, [replace]) as engine:
        runs = engine.submit_many(replace, [first, {"tags": ()}, {}, {}], key="k")
        assert [run.result() for run in runs] == [{}, first, {"tags": ()}, {}]


def test_memory_that_cannot_be_stored_fails_the_run_and_is_not_kept(store):
    @job
    def spoil(ctx, bad):
        ctx.memory["thing"] = threading.Lock() if bad else 1

    with Engine(store, [spoil]) as engine:
        _, run = engine.submit_many(spoil, [False, True], key="k")
        with pytest.raises(Unstorable, match=r"ctx\.memory.*thing"):
            run.result()
        assert engine.memory(spoil, "k") == {"thing": 1}


def test_the_actions_of_an_agent_share_its_memory(store):
    counter = Agent("counter")
    counter.action(Input)(lambda ctx, event: [ctx.emit(number) for number in event.value])

    @counter.action(int)
    def add(ctx, number):
        ctx.memory["sum"] = ctx.call(abs, number) + ctx.memory.get("sum", 0)

    with Engine(store, [counter]) as engine:
        engine.submit_many(counter, [[1, 2], [3, 4]], key="k")[-1].result()
        assert engine.memory("counter", "k") == {"sum": 10}


def test_continuing_keeps_the_key_and_its_memory(store):
    @job
    def count(ctx, left):
        ctx.memory["lives"] = ctx.memory.get("lives", 0) + 1
        ctx.sleep(1)
        if left:
            ctx.continue_as(left - 1)
        return ctx.memory["lives"]

    with TestEngine([count], store=store) as engine:
        runs = engine.submit_many(count, [3, 0], key="k")
        engine.advance(2.5)
        engine.crash()
        assert [run.result() for run in runs] == [4, 5]


def test_a_run_without_a_key_has_no_memory_to_write(engine):
    with pytest.raises(WrongPlace, match="key="):
        engine.submit(note, "a").result()


def test_keyed_children_share_a_queue_and_memory_with_top_level_runs(store):
    @job
    def parent(ctx):
        results = ctx.combine([ctx.submit(note, text, key="k") for text in "bcd"]).results()
        return results[-1], dict(ctx.memory)

    with TestEngine([parent, note], store=store, num_async_threads=1) as engine:
        holder = engine.submit(note, "a", "wait", key="k")
        engine.settle()
        run = engine.submit(parent, key="k")
        engine.advance(3600)
        engine.crash()
        holder.send("go", "return")
        assert run.result() == (list("abcd"), {})


@pytest.mark.parametrize("keys", ["a", "ba", "bca", "bcb"])
def test_a_descendant_that_needs_its_ancestors_key_fails_at_once(engine, keys):
    with pytest.raises(KeyCycle, match=repr(keys[-1])):
        engine.submit(touch, keys, key="a").result()
    assert engine.submit(touch, "bc", key="a").result() == "end"


def test_a_cycle_is_seen_through_a_run_without_a_key(engine):
    with pytest.raises(KeyCycle):
        engine.submit(touch, [None, None, "a"], key="a").result()


@pytest.mark.parametrize(
    "wait",
    [lambda ctx, child: child.result(), lambda ctx, child: ctx.combine([ctx.start(int), child]).await_all()],
    ids=["alone", "in a group"],
)
def test_waiting_for_a_detached_child_that_needs_your_key_raises_and_the_child_goes_on(store, wait):
    @job
    def relay(ctx, first):
        if first:
            child = ctx.submit(relay, False, key=ctx.key, detach=True)
            assert not child.wait(timeout=1).ok
            assert ctx.submit(relay, False, key="other", detach=True).result() == "ran"
            wait(ctx, child)
        return "ran"

    with TestEngine([relay], store=store) as engine:
        run = engine.submit(relay, True, key="k")
        with pytest.raises(KeyCycle, match="would never end"):
            run.result()
        assert [child.result() for child in run.children()] == ["ran", "ran"]


@pytest.mark.parametrize("ring", ["ab", "abc"])
def test_of_trees_that_need_each_others_keys_one_fails_and_the_rest_finish(engine, ring):
    runs = [engine.submit(touch, ring[index - 1], True, key=key) for index, key in enumerate(ring)]
    engine.settle()
    for run in runs:
        engine.crash()
        run.send("go")
    assert sorted(statuses(engine, runs)) == ["failed"] + ["succeeded"] * (len(ring) - 1)


def test_a_detached_child_may_queue_for_its_parents_key(store):
    @job
    def again(ctx, first):
        ctx.memory["runs"] = ctx.memory.get("runs", 0) + 1
        return ctx.submit(again, False, key=ctx.key, detach=True).id if first else ctx.memory["runs"]

    with TestEngine([again], store=store) as engine:
        assert engine.get(engine.submit(again, True, key="k").result()).result() == 2


def test_forgetting_erases_one_key_and_says_whether_it_held_anything(engine):
    for key in "kj":
        engine.submit(note, "a", key=key).result()
    assert [engine.forget(note, "k"), engine.forget(note, "k"), engine.forget(note, "never")] == [True, False, False]
    assert [engine.memory(note, key) for key in "kj"] == [{}, {"notes": ["a"]}]
    assert engine.submit(note, "b", key="k").result() == ["b"]


def test_forgetting_a_held_key_waits_for_its_run_and_erases_that_runs_changes_too(engine):
    engine.submit(note, "a", key="k")
    holder, after = engine.submit(note, "b", "wait", key="k"), engine.submit(note, "c", key="k")
    engine.settle()
    assert engine.forget(note, "k")
    assert engine.memory(note, "k") == {}
    engine.crash()
    holder.send("go", "return")
    assert (holder.result(), after.result()) == (["a", "b"], ["c"])


def test_a_failed_run_is_retried_only_while_its_key_is_as_it_found_it(store):
    errors = [OSError(), OSError()]

    def flaky(text):
        if text == "flaky" and errors:
            raise errors.pop()

    @job
    def careful(ctx, text):
        note(ctx, text)
        ctx.call(flaky, text)
        return ctx.memory["notes"]

    with TestEngine([careful], store=store) as engine:
        untouched, overtaken = (engine.submit(careful, "flaky", key=key) for key in "ab")
        assert engine.submit(careful, "later", key="b").result() == ["later"]
        engine.settle()
        assert untouched.retry().result() == ["flaky"]
        with pytest.raises(KeyChanged):
            overtaken.retry().result()
        assert engine.submit(careful, "last", key="b").result() == ["later", "last"]


def test_an_id_belongs_to_its_key(engine):
    engine.submit(note, "a", id="r", key="k")
    assert engine.submit(note, "a", id="r", key="k").result() == ["a"]
    with pytest.raises(RunConflict, match="key"):
        engine.submit(note, "a", id="r", key="j")


def test_any_printable_text_is_a_key_of_its_own(engine):
    keys = ["k", "K", "k ", "%", "?", "'; DROP TABLE keys; --", "{rows}", "é", "e\u0301", "🔑" * 256]
    assert [engine.submit(note, key, key=key).result() for key in keys] == [[key] for key in keys]
    assert [len(engine.runs(key=key)) for key in keys] == [1] * len(keys)


@pytest.mark.parametrize(
    ("key", "error"), [(7, WrongType), ("", InvalidArgument), ("a\0b", InvalidArgument), ("x" * 2000, InvalidArgument)]
)
def test_a_bad_key_is_refused_wherever_it_is_given(engine, key, error):
    for use in (engine.memory, engine.forget, engine.transcript, lambda agent, key: engine.submit(agent, 1, key=key)):
        with pytest.raises(error, match="A key"):
            use(note, key)
    with pytest.raises(error, match="A key"):
        engine.submit(touch, [key]).result()
    assert len(engine.runs()) == 1
