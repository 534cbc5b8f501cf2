import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from bide.engine import (
    Client,
    Engine,
    EngineClosed,
    InvalidArgument,
    Run,
    RunCancelled,
    RunConflict,
    StoreError,
    UnknownAgent,
    UnknownRun,
    Unstorable,
    WaitTimeout,
    WrongType,
    job,
)

from support.processes import finish, running, script, until, until_status

WORKER = """
    import os, sys
    from bide.engine import Engine, job

    @job
    def pid(ctx, label=None):
        return ctx.call(os.getpid)

    @job
    def echo(ctx, count=1):
        return [ctx.receive("word") for _ in range(count)]

    Engine(sys.argv[1], [pid, echo]).serve()
"""


@job
def echo(ctx, count=1):
    return [ctx.receive("word") for _ in range(count)]


@job
def invert(ctx, number):
    ctx.memory.get("never set")
    return 1 / number


@pytest.fixture
def client(store):
    with Client(store) as client:
        yield client


def test_a_client_executes_nothing_and_what_it_stored_is_there_for_a_later_engine(store, client):
    run, cancelled = client.submit(echo, 2), client.submit(echo)
    assert run.send("word", "a") and client.send(run.id, "word", "b") and cancelled.cancel()
    with pytest.raises(WaitTimeout):
        run.result(0.02)
    assert (run.status, client.stats().workers) == ("queued", 0)
    with Engine(store, [echo]):
        assert run.result() == ["a", "b"]
        with pytest.raises(RunCancelled):
            cancelled.result()


def test_a_client_drives_a_worker_process_and_outlives_it(tmp_path, store, client):
    command = script(tmp_path, WORKER)
    with running(command, store) as worker, ThreadPoolExecutor(1) as thread:
        assert client.submit("pid").result() == worker.pid
        doomed = until_status(client.submit("echo"), "waiting")
        assert doomed.cancel()
        until_status(doomed, "cancelled")
        run = until_status(client.submit("echo", count=2), "waiting")
        waiter = thread.submit(run.result, 50)
        run.send("word", "before")
        worker.kill()
        worker.wait()
        run.send("word", "while down")
        with running(command, store) as worker:
            assert waiter.result() == ["before", "while down"]
            worker.terminate()
            assert worker.wait() == 0


def test_processes_that_race_to_create_the_store_and_one_id_share_one_run(tmp_path, store):
    source = """
        import sys
        from bide.engine import Client

        print("ready", flush=True)
        input()
        with Client(sys.argv[1]) as client:
            run = client.submit("echo", 31, id="shared")
            won = run.send("word", "once", id="same")
            for number in range(10):
                run.send("word", (sys.argv[2], number))
            print(won, len(run.result()))
    """
    command = script(tmp_path, source)
    with running(command, store, "a") as a, running(command, store, "b") as b, running(command, store, "c") as c:
        assert [process.stdout.readline() for process in (a, b, c)] == ["ready\n"] * 3
        for process in (a, b, c):
            print(file=process.stdin, flush=True)
        with Engine(store, [echo]) as engine:
            assert sorted(process.stdout.read() for process in (a, b, c)) == ["False 31\n", "False 31\n", "True 31\n"]
            [run] = engine.runs()
            assert [[word[1] for word in run.result() if word[0] == who] for who in "abc"] == [list(range(10))] * 3


def test_a_client_without_the_classes_gets_plain_data_and_a_readable_error(tmp_path, store, client):
    source = """
        import dataclasses, sys
        from bide.engine import Engine, job

        @dataclasses.dataclass
        class Receipt:
            total: int

        class Declined(Exception):
            pass

        @job
        def pay(ctx, total):
            if total > 5:
                raise Declined("too much")
            return Receipt(total)

        with Engine(sys.argv[1], [pay]) as engine:
            engine.submit(pay, 9, id="declined", key="k")
            engine.submit(pay, 3, id="paid", key="k").result()
    """
    finish(script(tmp_path, source), store)
    assert client.get("paid").result() == {"total": 3}
    with pytest.raises(Exception, match="too much"):
        client.get("declined").result()


def test_one_client_serves_many_threads(store, client):
    with Engine(store, [invert]), ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda number: client.submit(invert, number).result(), range(1, 65)))
    assert results == [1 / number for number in range(1, 65)]


def test_arguments_that_only_the_worker_can_check_fail_that_run_alone(store, client):
    with Engine(store, [invert]):
        with pytest.raises(TypeError, match="argument"):
            client.submit("invert", 1, 2).result()
        assert client.submit("invert", number=2).result() == 0.5


def test_an_id_names_one_run_whoever_submits_it(store, client):
    with Engine(store, [invert, echo]) as engine:
        assert engine.submit(invert, 2, id="r").result() == client.submit("invert", 2, id="r").result() == 0.5
        for submit in (engine.submit, client.submit):
            with pytest.raises(RunConflict, match="another input"):
                submit(invert, 3, id="r")
            with pytest.raises(RunConflict, match="the agent invert"):
                submit(echo, 2, id="r")
        assert len(client.runs()) == 1


def test_submit_many_takes_any_iterable_and_is_safe_to_repeat_with_ids(store, client):
    assert client.submit_many(invert, []) == []
    with Engine(store, [invert]) as engine:
        first = client.submit_many(invert, iter([1, 2]), ids=list("ab"))
        again = engine.submit_many(invert, (2**n for n in range(3)), ids=list("abc"))
        assert (again[:2], [run.result() for run in again]) == (first, [1, 0.5, 0.25])


def test_a_bad_input_among_many_refuses_them_all(client):
    with pytest.raises(Unstorable, match="invert's argument 1"):
        client.submit_many(invert, [*range(1500), threading.Lock()])
    assert client.runs() == []


def test_runs_are_listed_newest_first_by_filter_and_by_page(store):
    with Engine(store, [invert, echo]) as engine:
        ids = [engine.submit(invert, number, key=f"k{number % 2}").id for number in range(5)]
        waiting = until_status(engine.submit(echo), "waiting")
        until(lambda: engine.stats().runs["succeeded"] == 4 and engine.stats().runs["failed"])

        def listed(**filters):
            return [run.id for run in engine.runs(**filters)]

        assert listed() == [waiting.id, *ids[::-1]]
        assert listed(status="failed") == ids[:1]
        assert listed(status="succeeded", agent=invert, key="k0") == [ids[4], ids[2]]
        assert listed(agent="invert", limit=2, before=ids[3]) == [ids[2], ids[1]]
        assert listed(agent="nobody") == []


def test_a_read_only_client_looks_and_cannot_change(store, client):
    run = client.submit(echo)
    with Client(store, read_only=True) as reader:
        assert reader.get(run.id).input() == ((), {})
        for change in (lambda: reader.cancel(run.id), lambda: reader.submit(echo), lambda: reader.send(run.id, "x")):
            with pytest.raises(StoreError, match=r"read.?only"):
                change()
    assert client.runs(status="queued") == [run]


def test_closing_a_client_tells_its_waiters_and_leaves_handles_readable(client):
    run = client.submit(echo)
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(run.result, 30)
        client.close()
        assert isinstance(waiter.exception(), EngineClosed)
    assert run.status == "queued"
    with pytest.raises(EngineClosed):
        run.cancel()


@pytest.mark.parametrize("kind", [Client, Engine])
@pytest.mark.parametrize(
    ("use", "error", "cause"),
    [
        (lambda c: c.get("nobody"), UnknownRun, "'nobody'"),
        (lambda c: c.send("nobody", "word"), UnknownRun, "'nobody'"),
        (lambda c: c.cancel("nobody"), UnknownRun, "'nobody'"),
        (lambda c: c.runs(before="nobody"), UnknownRun, "'nobody'"),
        (lambda c: c.get(7), WrongType, "id must be a string"),
        (lambda c: c.send("r", "word", {"a": [threading.Lock()]}), Unstorable, r"signal word.*'a'"),
        (lambda c: c.send("r", ""), InvalidArgument, "empty"),
        (lambda c: c.submit(echo, id=""), InvalidArgument, "id must not be empty"),
        (lambda c: c.submit(echo, delay=-1), InvalidArgument, "delay"),
        (lambda c: c.submit(echo, timeout=float("nan")), InvalidArgument, "timeout"),
        (lambda c: c.submit(echo, priority="high"), WrongType, "priority"),
        (lambda c: c.submit(echo, keey="k"), WrongType, "keey"),
        (lambda c: c.submit(echo.fn), WrongType, "@job"),
        (lambda c: c.submit_many(echo, [1], id="r"), WrongType, "no option 'id'"),
        (lambda c: c.submit_many(echo, [1], ids=list("ab")), InvalidArgument, "1 inputs and 2 ids"),
        (lambda c: c.runs(status="done"), InvalidArgument, "succeeded"),
        (lambda c: c.runs(limit=0), InvalidArgument, "limit"),
        (lambda c: c.get("r").result(-1), InvalidArgument, "timeout"),
        (lambda c: c.get("r").retry(), InvalidArgument, "only a failed or blocked"),
    ],
)
def test_bad_input_is_refused_and_stores_nothing(kind, use, error, cause):
    with kind(":memory:", *[[echo]] * (kind is Engine)) as client:
        run = client.submit(echo, id="r")
        with pytest.raises(error, match=cause):
            use(client)
        assert client.runs() == [run]


def test_an_engine_names_the_agents_that_it_has(store):
    with Engine(store, [echo]) as engine, pytest.raises(UnknownAgent, match=r"ecko.*It has: echo"):
        engine.submit("ecko")


@pytest.mark.parametrize("through", ["engine", "client"])
def test_the_async_forms_do_what_the_plain_ones_do(store, through):
    @job
    def remember(ctx, text):
        ctx.memory["text"] = text
        ctx.transcript.append(text)
        ctx.tally({"texts": 1})
        return ctx.submit(invert, 2).result()

    async def main():
        async with Engine(store, [echo, invert, remember]) as engine, Client(store) as client:
            api = engine if through == "engine" else client
            run = await api.asubmit(echo, 2, id="r")
            assert await run.asend("word", "a") and await api.asend("r", "word", "b")
            assert await (await api.aget("r")).aresult() == ["a", "b"]
            assert (await run.astatus(), await run.ainput(), await run.acancel()) == ("succeeded", ((2,), {}), False)
            assert [record.kind for record in await run.ahistory()].count("receive") == 2

            failed, _ = await api.asubmit_many(invert, [0, 1])
            with pytest.raises(ZeroDivisionError):
                await failed.aresult()
            with pytest.raises(ZeroDivisionError):
                await (await failed.aretry()).aresult()

            run = await api.asubmit(remember, "hi", key="k")
            assert (await run.aresult(), await run.atallies()) == (0.5, {"texts": 1})
            assert await run.achildren() == await api.aruns(parent=run.id) != []
            assert (await api.amemory(remember, "k"), await api.atranscript(remember, "k")) == ({"text": "hi"}, ["hi"])
            assert await api.aforget(remember, "k")

            assert [await api.aschedule(invert, "0 0 1 1 *", 1)] == await api.aschedules()
            assert await api.aunschedule("invert")
            run = await api.asubmit(echo)
            assert await api.acancel(run.id)
            with pytest.raises(RunCancelled):
                await run.aresult()
            assert (await api.astats()).runs["cancelled"] == 1
            assert await api.aprune(0) == 6

    asyncio.run(main())


def test_submissions_that_wait_together_share_a_commit_and_each_hears_its_own_outcome(client, monkeypatch):
    writes, write = [], client._access.db.write
    gate = threading.Event()
    monkeypatch.setattr(client._access.db, "write", lambda work: (writes.append(gate.wait(30)), write(work))[1])

    async def main():
        asked = [("taken", 1), ("taken", 1), ("taken", 2), *((f"r{number}", number) for number in range(40))]
        tasks = [asyncio.create_task(client.asubmit(echo, count, id=id)) for id, count in asked]
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    first, same, conflict, *others = asyncio.run(main())
    assert (first, type(conflict), len(writes) <= 2) == (same, RunConflict, True)
    assert [run.input()[0] for run in others] == [(number,) for number in range(40)]
    assert len(client.runs()) == 41


def test_a_failed_commit_is_reported_to_all_who_shared_it_and_none_of_theirs_is_stored_later(client, monkeypatch):
    async def main():
        return await asyncio.gather(*(client.asubmit(echo) for _ in range(20)), return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(client._access.db, "write", Mock(side_effect=StoreError("The disk is full.")))
        assert {str(error) for error in asyncio.run(main())} == {"The disk is full."}
    assert [client.submit(echo)] == client.runs()


def test_an_interrupt_in_one_submitter_leaves_the_others_to_go_on(client, monkeypatch):
    async def main():
        loop, gate = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, gate.wait, 30)
        other = asyncio.create_task(client.asubmit(echo))
        await asyncio.sleep(0)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(client._access.db, "write", Mock(side_effect=KeyboardInterrupt))
            client.submit(echo)
        gate.set()
        return await other

    assert [asyncio.run(main())] == client.runs()


def test_a_submission_that_is_given_up_before_its_turn_is_never_stored(client):
    async def main():
        loop, gate = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        hog = loop.run_in_executor(None, gate.wait, 30)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.asubmit(echo), 0.01)
        gate.set()
        await hog

    asyncio.run(main())
    assert [client.submit(echo)] == client.runs()


@pytest.mark.parametrize(
    ("kind", "others"), [(Client, {"stream"}), (Engine, {"stream", "start", "serve"}), (Run, {"events"})]
)
def test_every_method_has_an_async_form(kind, others):
    methods = {name: fn for name, fn in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")}
    plain = {name for name, fn in methods.items() if not inspect.iscoroutinefunction(fn)}
    assert {name for name in plain if f"a{name}" not in methods} == others


@pytest.mark.parametrize("through", ["engine", "client"])
def test_async_waiters_hold_no_thread_and_giving_up_leaves_the_run_alone(store, client, through):
    async def main(api):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        run = await api.asubmit(echo)
        waiters = [asyncio.create_task(run.aresult()) for _ in range(50)]
        with pytest.raises(WaitTimeout):
            await run.aresult(0.01)
        waiters.pop().cancel()
        await run.asend("word", "a")
        assert await asyncio.gather(*waiters) == [["a"]] * 49

    with Engine(store, [echo]) as engine:
        asyncio.run(main(engine if through == "engine" else client))


def test_closing_the_engine_tells_async_waiters(store):
    async def main():
        async with Engine(store, [echo]) as engine:
            waiter = asyncio.create_task((await engine.asubmit(echo)).aresult())
            await asyncio.sleep(0)
        with pytest.raises(EngineClosed):
            await waiter

    asyncio.run(main())


def test_an_async_call_can_submit_and_await_through_its_own_engine(store):
    async def delegate(number):
        return await (await engine.asubmit(invert, number)).aresult()

    outer = job(lambda ctx: ctx.call(delegate, 4), name="outer")
    with Engine(store, [outer, invert]) as engine:
        assert engine.submit(outer).result() == 0.25
