import random
from math import prod

import numpy as np
import pytest

from convkernels.steps.copy import clear, copy
from convkernels.steps.move import Bound
from tests.steps.memory import filled, random_view, run_steps, seen

DTYPES = ["float32", "float16", "bfloat16", "bfloat16", "int8", "int32"]


def random_copy(seed):
    rng = random.Random(seed)
    shape = [10**6]
    while prod(shape) > 60_000:
        shape = rng.choices([1, 2, 2, 3, 4, 8, 8, 16, 24, 49, 72, 600], k=rng.randint(1, 4))
    dtype = rng.choice(DTYPES)
    source = random_view(rng, "source", dtype, shape)
    target = random_view(rng, "target", rng.choice([dtype, dtype, *DTYPES]), shape)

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


@pytest.mark.parametrize("seed", range(60))
def test_copy_writes_what_the_bounds_say_and_nothing_else(device, seed):
    source, target, zero, skip = random_copy(seed)
    buffers = {"source": filled(source, 1), "target": filled(target, 2)}
    after = run_steps(device, lambda p: copy(p, source, target, zero=zero, skip=skip), buffers)
    values = seen(buffers["source"], source).astype(float) * within(zero, source.shape)
    written = within(skip, target.shape)
    seen(buffers["target"], target)[written] = values[written]
    np.testing.assert_array_equal(after["target"].astype(float), buffers["target"].astype(float))


@pytest.mark.parametrize("seed", range(5))
def test_clear_leaves_the_gaps_alone(device, seed):
    _, target, _, _ = random_copy(seed)
    buffers = {"target": filled(target, 2)}
    after = run_steps(device, lambda program: clear(program, target), buffers)
    seen(buffers["target"], target)[...] = 0
    np.testing.assert_array_equal(after["target"].astype(float), buffers["target"].astype(float))
