"""Views with random strides, and a way to run steps on them."""

from dataclasses import replace

import numpy as np

from convkernels.arrays import NUMPY_DTYPES, array_at
from convkernels.plan import UNSCALED
from convkernels.program import Program
from convkernels.view import View


def random_view(rng, buffer, dtype, shape):
    """Any axis order; now and then with gaps, a reversed axis or an odd offset."""
    padded = [size + rng.choice([0] * 8 + [1, 8]) for size in shape]
    order = rng.choice([None, rng.sample(range(len(shape)), len(shape))])
    view = replace(View.packed(buffer, dtype, padded, order), shape=tuple(shape))
    if shape and rng.random() < 0.1:
        view = view.flip(rng.randrange(len(shape)))
    shift = rng.choice([0] * 5 + [1, 2, 4]) * view.item_bytes
    return replace(view, offset_bytes=view.offset_bytes + shift)


def filled(view, seed):
    """A buffer of small whole numbers that holds the view, with room to spare."""
    size = view.offset_bytes // view.item_bytes + view.span + 16
    return np.random.default_rng(seed).integers(-4, 5, size).astype(NUMPY_DTYPES[view.dtype])


def seen(buffer, view):
    return array_at(buffer.ctypes.data + view.offset_bytes, view)


def run_steps(device, write_steps, buffers):
    program = Program(device.target)
    write_steps(program)
    return run(device, program, buffers)


def run(device, program, buffers, scales=UNSCALED):
    """The buffers' contents after the program."""
    plan = device.load(program, [View.packed(name, "int8", [1]) for name in buffers])
    memory = {name: device.allocate(values.nbytes) for name, values in buffers.items()}
    workspace = device.allocate(plan.workspace_bytes)
    device.set_bytes(workspace.address, 0xFF, workspace.nbytes)
    for name, values in buffers.items():
        device.write(memory[name].address, values)
    plan.run({name: held.address for name, held in memory.items()}, *workspace[:2], 0, scales)
    after = {name: np.empty_like(values) for name, values in buffers.items()}
    for name, values in after.items():
        device.read(memory[name].address, values)
    return after
