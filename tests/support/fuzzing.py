"""Seeded inputs that are nearly right, and caps on what reading one may cost. `make test-slow` tries many more."""

import gc
import os
import random
import time
import tracemalloc
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

# Hypothesis mixes in the constants of whichever of our modules are loaded, so a seed alone would not fix its cases.
providers._get_local_constants = providers.Constants

TIMES = 25 if os.environ.get("SPECFLEET_SLOW_TESTS") else 1
# Far above what any case takes. Processor time, which other work on the machine does not add to.
CAP_SECONDS = 60
CAP_BYTES = 2**29

EDGES = [None, True, False, 0, 1, -1, 2**31, 2**63, 10**30, 10**400, 0.5, -0.5, 1e308, -1e308, 1e-320]
EDGES += [
    float("inf"),
    float("nan"),
    "",
    " ",
    "0",
    "x",
    "\0",
    "\n",
    "\xe9",
    "\U0001f600",
    "x" * 300,
    [],
    {},
    [[]],
    [{}],
]
SCALARS = st.sampled_from(EDGES) | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


def fuzz(examples=100):
    return settings(
        max_examples=examples * TIMES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


def changed(value, path, how, new):
    """A copy in which the member at `path` is replaced, dropped or renamed."""
    if not path:
        return new
    key, copy = path[0], value.copy()
    if path[1:] or how == "replace":
        copy[key] = changed(value[key], path[1:], how, new)
    else:
        member = copy.pop(key)
        if how == "rename" and isinstance(copy, dict):
            copy[str(new)] = member
    return copy


def alterations(value, most, others=EDGES):
    """Each member in turn as each of `others`, dropped, and renamed. Past `most` of those, a seeded sample."""
    ways = [*(("replace", other) for other in others), ("drop", None), *(("rename", new) for new in ("x", 999_999))]
    every = [(path, *way) for path in _places(value) for way in ways]
    for path, how, new in random.Random(0).sample(every, min(len(every), most * TIMES)):
        print(path, how, repr(new)[:40])  # pytest shows it if the test fails
        yield changed(value, path, how, new)


@st.composite
def altered(draw, value, others=JSON):
    """`value`, which is JSON, with a member or two changed."""
    for _ in range(draw(st.integers(1, 2))):
        path = draw(st.sampled_from([*_places(value)][::-1]))
        value = changed(value, path, draw(st.sampled_from(["replace"] * 4 + ["drop", "rename"])), draw(others))
    return value


@st.composite
def damaged(draw, data):
    """`data`, which is bytes, with a few stretches cut, doubled or overwritten."""
    marks = st.sampled_from([b"", b'"', b"\\", b"\n", b"\r", b"\0", b",", b"[", b"{", b"\xff", b"\\ud800", b"9" * 30])
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 2, 8, len(data)]))
        data = data[:start] + draw(marks | st.binary(max_size=4) | st.just(data[start:end] * 2)) + data[end:]
    return data


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map(pieces[0][:0].join)


@st.composite
def cut(draw, whole):
    """In pieces, as it might arrive."""
    edges = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[start:end] for start, end in zip([0, *edges], [*edges, len(whole)], strict=True)]


class Cost:
    seconds = bytes = 0


@contextmanager
def capped(memory=True):
    """Memory is Python's own, at its peak. Tracing it takes several times as long as the work."""
    cost = Cost()
    gc.disable()  # a collection's time depends on all the tests that have run before
    if memory:
        tracemalloc.start()
    started = time.process_time()
    try:
        yield cost
    finally:
        cost.seconds, cost.bytes = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        gc.enable()
    assert cost.seconds < CAP_SECONDS and cost.bytes < CAP_BYTES, vars(cost)


def assert_linear(work, make, size):
    """Ten times the input may cost forty times as much, and a little more. A square would cost a hundred."""
    inputs = make(size), make(10 * size)
    for _ in range(3):  # a square fails every time, and noise does not
        costs = []
        for given in inputs:
            with capped() as cost:
                work(given)
            costs.append(cost)
        small, large = costs
        if large.seconds < 40 * small.seconds + 0.1 and large.bytes < 40 * small.bytes + 2**20:
            return
    raise AssertionError(f"{vars(small)} grew to {vars(large)}")
