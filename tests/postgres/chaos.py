"""Four worker processes under load, while workers are killed, one is frozen past its lease, and the server crashes.

python -P tests/postgres/chaos.py [--runs 20000] [--lease 8]
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bide.engine import Client, Engine, NotExecuted, current_call, job, step

KEYS = 50


def stamp(number):
    """No two executions return the same, so a result shows which of them was recorded."""
    began = time.time()
    time.sleep(0.02)
    return number, os.getpid(), began


def look_up(number):
    # A kill may come between making the file and writing it.
    ledger = current_call().deps / f"paid-{number}"
    if not (ledger.exists() and ledger.read_text()):
        raise NotExecuted
    return "paid"


@step(reconciler=look_up)
def pay(number):
    with (current_call().deps / f"paid-{number}").open("a") as ledger:
        ledger.write(f"{current_call().idempotency_key} {os.getpid()}\n")
    return "paid"


@job(spread=True)
def plain(ctx, number):
    return [ctx.call(stamp, number) for _ in range(3)]


@job
def keyed(ctx, number):
    found = ctx.call(stamp, number)
    ctx.memory.setdefault("order", []).append(number)
    return [found]


@job
def paying(ctx, number):
    before = ctx.call(stamp, number)
    assert ctx.call(pay, number) == "paid"
    return [before]


@job
def parent(ctx, number):
    return [found[0] for found in ctx.combine([ctx.submit(plain, number) for _ in range(3)]).results()]


AGENTS = [plain, plain, plain, keyed, paying, parent]


def serve(url, folder, lease):
    with Engine(url, AGENTS, lifespan=contextlib.nullcontext(Path(folder)), lease=float(lease), grace=1) as engine:
        engine.serve()


def main(server, count, lease):
    """Returns a line of what happened. Raises AssertionError if a guarantee broke."""
    url = server.url
    with tempfile.TemporaryDirectory() as folder, Client(url) as client, contextlib.ExitStack() as stack:

        def spawn():
            process = subprocess.Popen([sys.executable, "-P", __file__, "--serve", url, folder, str(lease)])
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def submit(numbers):
            for number in numbers:
                agent = AGENTS[number % len(AGENTS)]
                runs.append(client.submit(agent, number, key=f"k{number % KEYS}" if agent is keyed else None))

        def await_workers(expected):
            deadline = time.monotonic() + 60
            while client.stats().workers != expected:
                assert time.monotonic() < deadline, f"There are not {expected} workers."
                time.sleep(0.05)

        def await_takeover():
            """By the row, which a worker that is frozen inside a transaction keeps past its lease."""
            deadline = time.monotonic() + 60
            while client._access.read(lambda db: db.all("SELECT count(*) FROM workers")) != [(3,)]:
                assert time.monotonic() < deadline, "The lost worker is never replaced."
                time.sleep(0.05)

        runs, workers, began = [], [spawn() for _ in range(4)], time.monotonic()
        parts = [range(start, min(count, start + count // 5 + 1)) for start in range(0, count, count // 5 + 1)]
        await_workers(4)
        for index, part in enumerate(parts):
            submit(part)
            if index in (0, 3):
                workers[index].kill()
                workers[index].wait()
                await_takeover()
                workers[index] = spawn()
                await_workers(4)
            elif index == 1:
                frozen, stopped = workers[1], time.time()
                frozen.send_signal(signal.SIGSTOP)
                await_takeover()
                takeover = time.time() - stopped
                client.submit(plain, -1).result()
                time.sleep(1)
                thawed = time.time()
                frozen.send_signal(signal.SIGCONT)
                await_workers(4)
            elif index == 2:
                server.restart("immediate")

        for number, run in enumerate(runs):
            stamps = run.result(timeout=300)
            assert [found[0] for found in stamps] == [number] * (3 if run.agent in ("plain", "parent") else 1), run
            recorded = [child.result()[0] for child in run.children()] if run.agent == "parent" else None
            records = [record for record in run.history() if record.name == "stamp"]
            assert stamps == (recorded or [record.value for record in records]), f"{run} has another's result."
            for record in records:
                _, pid, called = record.value
                assert record.attempts == 1, f"{run} has two outcomes for one call."
                stale = pid == frozen.pid and called < stopped and record.finished.timestamp() > thawed
                assert not stale, f"{run} has a write from the frozen worker."
        for key in range(KEYS):
            expected = [n for n in range(count) if AGENTS[n % len(AGENTS)] is keyed and n % KEYS == key]
            assert client.memory(keyed, f"k{key}").get("order", []) == expected, f"The key k{key} is out of order."
        doubled = 0
        for number in range(AGENTS.index(paying), count, len(AGENTS)):
            payments = [line.split() for line in Path(folder, f"paid-{number}").read_text().splitlines()]
            # Only a worker frozen inside the call can repeat it, and then under the same key.
            assert len({key for key, _ in payments}) == 1
            assert len(payments) == 1 or str(frozen.pid) in [pid for _, pid in payments], f"{number} was paid twice."
            doubled += len(payments) > 1
        stats = client.stats()
        assert stats.runs["succeeded"] == sum(stats.runs.values()) == count + 1 + 3 * (count // len(AGENTS))
        assert all(worker.poll() is None for worker in workers), "A worker has exited."
    return (
        f"{count:,} runs right after 2 kills, a freeze and a server crash, in {time.monotonic() - began:.0f} s. "
        f"The frozen worker's lease ended after {takeover:.1f} s, and it repeated {doubled} payments."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--lease", type=float, default=8)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
    else:
        sys.path.insert(0, str(Path(__file__).parents[1]))
        from support.postgres import cluster

        with cluster() as server:
            print(main(server, options.runs, options.lease))
