import random
from dataclasses import replace
from math import prod

import numpy as np
import pytest

from convkernels.program import Program
from convkernels.steps.copy import Copy, clear, copy, copy_all
from convkernels.steps.move import Bound
from convkernels.view import View
from tests.steps.memory import filled, random_view, run_steps, seen
from tests.targets import H100

DTYPES = ["float32", "float16", "bfloat16", "bfloat16", "int8", "int32"]


def random_copy(seed, only=None):
    rng = random.Random(seed)
    shape = [10**6]
    while prod(shape) > 60_000:
        shape = rng.choices([1, 2, 2, 3, 4, 8, 8, 16, 24, 49, 72, 600], k=rng.randint(1, 4))
    dtype = only or rng.choice(DTYPES)
    source = random_view(rng, "source", dtype, shape)
    target = random_view(rng, "target", only or rng.choice([dtype, dtype, *DTYPES]), shape)

    def bound():
        steps = tuple(rng.choice([0, 0, 0, 1, 1, 8, -1]) for _ in shape)
        return Bound(steps, rng.choice([0, 0, -1, -8, 3]), rng.choice([3, 8, 16, 40]))

    zero, skip = ([bound() for _ in range(rng.choice([0, 0, 0, 1, 2]))] for _ in range(2))
    return source, target, zero, skip


def within(bounds, shape):
    inside = np.ones(shape, bool)
    for steps, start, limit in bounds:
        inside &= np.isin(start + np.tensordot(steps, np.indices(shape), 1), range(limit))
    return inside


def assert_copied(before, after, made):
    source, target, zero, skip = made
    values = seen(before[source.buffer], source).astype(float) * within(zero, source.shape)
    expected, written = before[target.buffer].copy(), within(skip, target.shape)
    seen(expected, target)[written] = values[written]
    np.testing.assert_array_equal(after[target.buffer].astype(float), expected.astype(float))


@pytest.mark.parametrize("seed", range(60))
def test_copy_writes_what_the_bounds_say_and_nothing_else(device, seed):
    source, target, zero, skip = random_copy(seed)
    buffers = {"source": filled(source, 1), "target": filled(target, 2)}
    after = run_steps(device, lambda p: copy(p, source, target, zero=zero, skip=skip), buffers)
    assert_copied(buffers, after, Copy(source, target, zero, skip))


@pytest.mark.parametrize("seed", range(10))
def test_copies_that_share_a_launch_keep_to_their_own_routes(device, seed):
    copies, buffers = [], {}
    for i in range(3):
        source, target, zero, skip = random_copy(3 * seed + i, "bfloat16")
        source, target = replace(source, buffer=f"source{i}"), replace(target, buffer=f"target{i}")
        copies.append(Copy(source, target, zero, skip))
        buffers |= {source.buffer: filled(source, i), target.buffer: filled(target, 3 + i)}
    after = run_steps(device, lambda program: copy_all(program, copies), buffers)
    for each in copies:
        assert_copied(buffers, after, each)
    on_gpu = Program(H100)
    copy_all(on_gpu, copies)
    assert len(on_gpu.steps) == 2


def unaligned_transposition(seed):
    """[sample, row, position], with rows adjacent in the source and positions in the target."""
    rng = random.Random(seed)
    length = rng.choice([3, 6, 9, 49, 196, 301, 315, 504, 1021, 2500])
    rows = rng.choice([n for n in (4, 30, 40, 65, 136, 704, 4100) if 2048 <= n * length < 90_000])
    shape, dtype, gap = (rng.randint(1, 2), rows, length), rng.choice(DTYPES), rng.choice([0, 0, 1])
    source = View.packed("source", dtype, shape, (0, 2, 1))
    rounded_to = rng.choice([dtype, dtype, *DTYPES])
    target = View.packed("target", rounded_to, (*shape[:2], length + gap)).narrow(2, gap, length)
    return Copy(source, target)


@pytest.mark.parametrize("seed", range(30))
def test_transposes_into_rows_of_any_alignment(device, seed, monkeypatch):
    monkeypatch.setattr("convkernels.steps.realign._FEWEST_BYTES", 0)
    made = unaligned_transposition(seed)
    buffers = {"source": filled(made.source, 1), "target": filled(made.target, 2)}
    after = run_steps(device, lambda program: copy_all(program, [made]), buffers)
    assert_copied(buffers, after, made)


@pytest.mark.parametrize("seed", range(5))
def test_clear_leaves_the_gaps_alone(device, seed):
    _, target, _, _ = random_copy(seed)
    buffers = {"target": filled(target, 2)}
    after = run_steps(device, lambda program: clear(program, target), buffers)
    seen(buffers["target"], target)[...] = 0
    np.testing.assert_array_equal(after["target"].astype(float), buffers["target"].astype(float))
