"""What LLM agents cost, and how fast a cancel reaches the model's socket.

    .venv/bin/python -P tests/benchmarks/llm.py [--quick] [PART ...]

The part `peers` needs the environment that tests/benchmarks/setup.sh builds. Every store is a SQLite file with the
default durability, in a temporary folder: set TMPDIR to choose the disk. The loopback servers share this process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from llm_contenders import CONTENDERS  # noqa: E402

from bide.agents import LlmAgent, LlmCallsLimitExceeded, ParallelAgent, ToolCall, escalate  # noqa: E402
from bide.agents.testing import ScriptedModel  # noqa: E402
from bide.engine import Engine, RunCancelled, job  # noqa: E402

from support.processes import until  # noqa: E402
from support.providers import PROTOCOLS, Call, Pause, Provider, Stall  # noqa: E402

PEERS_PYTHON = HERE.parents[1] / ".venv-bench" / "bin" / "python"
missed = []


def report(figure, value, target=None, met=True):
    print(f"{figure}: {value}" + (f" (target: {target}{'' if met else ', MISSED'})" if target else ""), flush=True)
    if not met:
        missed.append(figure)


@contextmanager
def engine_for(*agents):
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(Path(folder, "runs.db"), agents, num_async_threads=1) as engine,
    ):
        yield engine


def fetch() -> str:
    """Returns one page."""
    return "x" * 1024


def flat(quick):
    steps = 1_000 if quick else 20_000
    depths, times = set(), []

    def note(*_):
        frame, depth = sys._getframe(), 0
        while frame := frame.f_back:
            depth += 1
        depths.add(depth)
        times.append(time.perf_counter())

    model = ScriptedModel(lambda _: ToolCall("fetch"))
    agent = LlmAgent("endless", model, tools=[fetch], max_llm_calls=steps, before_model=note)
    with engine_for(agent) as engine, suppress(LlmCallsLimitExceeded):
        engine.submit(agent, "go", key="user").result()
        raise AssertionError("the run ended without reaching its limit")
    assert model.requests == steps
    report(f"stack depths over {steps:,} steps", len(depths), "1", len(depths) == 1)
    tenth = steps // 10
    first, last = (times[tenth] - times[0]) / tenth, (times[-1] - times[-1 - tenth]) / tenth
    report("step, first and last tenth", f"{first * 1e3:.2f} and {last * 1e3:.2f} ms", "under 1.5x", last < 1.5 * first)


def cancel(quick):
    @job
    def finder(ctx):
        ctx.receive("found")
        escalate()

    for protocol in PROTOCOLS:
        for moment in ("mid-stream", "stalled", "before the headers", "escalate"):
            delays = _cancel_delays(protocol, moment, finder, 3 if quick else 20)
            figure = f"median {statistics.median(delays) * 1e3:.1f} ms, worst {max(delays) * 1e3:.1f} ms"
            report(f"cancel to close, {protocol}, {moment}", figure, "under 50 ms", max(delays) < 0.05)


def _cancel_delays(protocol, moment, finder, rounds):
    def turn(_):
        if moment == "mid-stream":
            return ["word ", Pause(0.002)] * 10_000
        return [Stall()] if moment == "before the headers" else ["word ", Stall()]

    delays = []
    with Provider(protocol, turn) as server:
        race = ParallelAgent("race", [LlmAgent("talker", server.model()), finder])
        with engine_for(race) as engine:
            for number in range(1, rounds + 1):
                run = engine.submit(race, "go")
                exchange = server.wait_for_request(number)
                if moment != "before the headers":
                    next(event for event in run.events() if event.kind == "text")
                sibling = next(child for child in run.children() if child.agent == "finder")
                began = time.perf_counter()
                assert sibling.send("found") if moment == "escalate" else run.cancel()
                assert exchange.closed.wait(10)
                delays.append(exchange.closed_at - began)
                with suppress(RunCancelled):
                    run.result()
    return delays


def peers(quick):
    if not PEERS_PYTHON.exists():
        report("side by side", "not measured: run tests/benchmarks/setup.sh first", "measured", False)
        return
    steps, rounds = (100, 1) if quick else (500, 5)
    results = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, found in results.items():
            with tempfile.TemporaryDirectory() as folder:
                command = [PEERS_PYTHON, "-P", HERE / "llm_contenders.py", name, str(steps), folder]
                done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, f"{name} failed:\n{done.stderr}"
            found.append(json.loads(done.stdout.splitlines()[-1]))
    each = {name: statistics.median(one["seconds"] for one in found) / steps for name, found in results.items()}
    for name, (found, *_) in results.items():
        report(
            f"{name} {found['version']}, {steps} steps",
            f"{each[name] * 1e3:.2f} ms a step, {found['bytes'] / 1e6:.2f} MB",
        )
    # The peers' steps slow down as the conversation grows, so the targets hold at full size only.
    for name in list(CONTENDERS)[1:]:
        ratio = each[name] / each["bide"]
        report(f"faster than {name}", f"{ratio:.1f}x", "15x at 500 steps", quick or ratio >= 15)
    size = results["bide"][0]["bytes"]
    report("stored", f"{size / 1e6:.2f} MB", "under 1.5 MB at 500 steps", size < 1.5e6)


def adapter(quick):
    steps = 30 if quick else 500
    for protocol in PROTOCOLS:
        for max_messages in (20, None):
            # The first request pays for the SDK's imports, so it gets a run of its own.
            script = ["warm", *[Call("fetch", {})] * steps, "done"]
            with Provider(protocol, script) as server:
                agent = LlmAgent("a", server.model(), tools=[fetch], max_messages=max_messages, max_llm_calls=steps + 1)
                with engine_for(agent) as engine:
                    assert engine.submit(agent, "go").result() == "warm"
                    began = time.perf_counter()
                    assert engine.submit(agent, "go", key="user").result() == "done"
                    seconds = time.perf_counter() - began
            sent = "the whole conversation" if max_messages is None else f"max_messages={max_messages}"
            report(f"through the adapter, {protocol}, {steps} steps, {sent}", f"{seconds / steps * 1e3:.1f} ms a step")


def streams(quick):
    count, stall = 100 if quick else 1_000, Stall()
    with Provider("openai", lambda _: ["One ", stall, "two."]) as server:
        agent = LlmAgent("talker", server.model())
        with engine_for(agent) as engine:
            began = time.perf_counter()
            runs = engine.submit_many(agent, ["go"] * count)
            until(lambda: stall.waiting == count, 120)
            for run in runs:
                next(event for event in run.events() if event.kind == "text")
            at_once = server.open_connections
            stall.release()
            assert [run.result() for run in runs] == ["One two."] * count
            seconds = time.perf_counter() - began
    report(
        "streams open at once, on a pool of one",
        f"{at_once:,}, all done in {seconds:.1f} s",
        f"{count:,}",
        at_once >= count,
    )


PARTS = {part.__name__: part for part in (flat, cancel, peers, adapter, streams)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {min(unknown)}")
    for name in options.parts or PARTS:
        PARTS[name](options.quick)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
