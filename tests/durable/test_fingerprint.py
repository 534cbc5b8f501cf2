import collections
import dataclasses
import os
import subprocess
import sys
import threading
from functools import partial
from unittest.mock import Mock

import pydantic
import pytest

from bide.durable import codec
from bide.durable.fingerprint import capture, digest, freeze, name_of


@dataclasses.dataclass
class Job:
    items: object
    lock: object = None

    def run(self):
        pass

    def __call__(self):
        pass


def of(*args, **kwargs):
    return capture(print, args, kwargs)[0]


@pytest.mark.parametrize("seed", ["1", "2"])
def test_digests_are_the_same_in_every_process_and_release(seed):
    script = """
import dataclasses, enum
from bide.durable.fingerprint import capture, digest
Item = dataclasses.make_dataclass("Item", ["tags"])
Flag = enum.Flag("Flag", "A B")
print(capture(print, (1, "a"), {"k": None})[0], digest([Item({"a", "b", "c"}), Flag(3), {1: 2, "x": 2**70}]))
"""
    env = os.environ | {"PYTHONHASHSEED": seed}
    output = subprocess.check_output([sys.executable, "-P", "-c", script], env=env, text=True)
    assert output.strip() == "7117614902809265414 -2991393378356662428"


def test_different_arguments_differ():
    values = [None, 0, False, 0.0, "", b"", [], (), {}, set(), [[]], [0, []], [2, []], {0: 0}, {"0": 0}]
    values += [2**70, 2**71, "\ud800", Job(1), Job(2), Job(1, 2), {"items": 1}, ValueError(1), ValueError(2)]
    values += [
        collections.OrderedDict(a=1, b=2),
        collections.OrderedDict(b=2, a=1),
        threading.Lock(),
        object(),
    ]
    found = [of(value) for value in values] + [of(k=value) for value in values] + [of(), of(0, 0)]
    assert len(set(found)) == len(found)
    assert len({digest(value) for value in values}) == len(values)
    assert all(-(2**63) <= number < 2**63 for number in found)


def test_the_order_of_keywords_and_keys_does_not_count():
    assert of(a=1, b=2) == of(b=2, a=1)
    assert of(a=[1], b={1: 2, 3: 4}) == of(b={3: 4, 1: 2}, a=[1])
    assert digest([[], {"a": (1,), "b": 2}]) == digest([[], {"b": 2, "a": (1,)}])


def test_a_stored_value_digests_like_the_original():
    for value in ([[1], {"a": 2}], Job({1, 2}), [KeyError("k")], list(range(100))):
        assert digest(codec.decode(codec.encode(value))) == digest(value)


def test_a_move_or_a_new_field_at_its_default_does_not_count():
    options = dataclasses.make_dataclass("Options", [("level", int, 1)])
    factories = {"a": list, "b": lambda: ["x"], "c": options}
    added = [(name, object, dataclasses.field(default_factory=made)) for name, made in factories.items()]
    new = dataclasses.make_dataclass("Job", ["items", ("n", int, 5), *added])
    assert of(new(1)) == of(Job(1))
    assert len({of(new(1, **change)) for change in ({}, {"n": 6}, {"b": []}, {"c": options(2)})}) == 4
    old_model = pydantic.create_model("M", x=(int, ...))
    assert of(old_model(x=1)) == of(pydantic.create_model("M", x=(int, ...), y=(list, [1]))(x=1))


def test_a_default_factory_with_effects_is_not_called():
    ids = Mock(return_value=1)
    of(dataclasses.make_dataclass("Row", [("id", int, dataclasses.field(default_factory=ids))])())
    assert ids.call_count == 1


def test_partials_and_lambdas_count_with_what_they_hold():
    def closures(n):
        def named():
            return n

        return [partial(print, [n]), partial(print, k=n), lambda: n, lambda n=n: n, named]

    one, same, two = ([capture(fn, (), {})[0] for fn in closures(n)] for n in (1, 1, 2))
    assert one == same
    assert [a == b for a, b in zip(one, two, strict=True)] == [False, False, False, False, True]


def test_mutable_arguments_are_copied_and_unstorable_ones_shared():
    lock = threading.Lock()
    job, table = Job([{1}], lock), {1: (bytearray(b"a"),)}
    number, (job_copy,), keywords = capture(print, (job,), {"table": table})
    frozen = freeze(partial(print, job, table=table))
    assert number == of(Job([{1}], threading.Lock()), table=table)
    job.items[0].add(2)
    table[1][0].clear()
    assert job_copy == frozen.args[0] == Job([{1}], lock)
    assert keywords == frozen.keywords == {"table": {1: (b"a",)}}
    assert freeze(print) is print


def test_cyclic_and_very_deep_arguments_pass_by_reference():
    cycle, deep = [], []
    cycle += [cycle, cycle]
    for _ in range(5000):
        deep = [deep]
    for value in (cycle, deep):
        assert capture(print, (value,), {})[1][0] is value
        assert of(value, 1) == of(value, 1) != of(value, 2)


def test_names_leave_out_modules_and_enclosing_functions():
    def local():
        pass

    callables = [local, partial(partial(local)), Job(1).run, Job(1), Job, len, lambda: 0, Mock()]
    expected = ["local", "local", "Job.run", "Job", "Job", "len", "<lambda>", "Mock"]
    assert [name_of(fn) for fn in callables] == expected
