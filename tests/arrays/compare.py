"""Running a variant on random tensors, and holding its outputs against the reference."""

from dataclasses import replace

import numpy as np

from convkernels.algorithms.catalog import lower
from convkernels.arrays import rounded
from convkernels.measure.reference import logical, reference
from convkernels.program import Scales
from tests.steps.memory import filled, random_view, run, seen

ROUNDOFF = {"float32": 2**-20, "float16": 2**-11, "bfloat16": 2**-8, "int8": 0, "int32": 2**-22}


def relaid(form, rng):
    """The form's views with random strides. Addends keep the result's, as the epilogue needs."""
    views = {r: random_view(rng, r, v.dtype, v.shape) for r, v in form.views().items()}
    result = views[form.result]
    for role in ("bias", "residual"):
        if role in views and len(views[role].shape) > 1:
            offset = result.offset_bytes // result.item_bytes * views[role].item_bytes
            views[role] = replace(views[role], strides=result.strides, offset_bytes=offset)
        elif role in views:
            views[role] = form.views()[role]
    return views


def run_variant(device, form, variant, views=None, inf_in=None):
    """The variant's outputs and the reference's. It checks that nothing else was written."""
    views, rng = views or form.views(), np.random.default_rng(0)
    program = lower(form, variant, device.target, views)
    spread = 40 if form.dtype == "int8" else form.terms**-0.25
    scales = (
        Scales(form.terms**-0.5 / 1600, 0.05, 1 / 16) if spread == 40 else Scales(residual=0.75)
    )
    buffers = {role: filled(view, 0) for role, view in views.items()}
    for role in form.inputs:
        values = rng.normal(size=views[role].shape) * (spread if role in form.factors else 1)
        if role == inf_in:
            values.flat[rng.integers(values.size)] = np.inf
        seen(buffers[role], views[role])[...] = rounded(values, views[role].dtype)
    after = run(device, program, buffers, scales)

    def read(role):
        packed = form.views()[role]
        stored = np.empty(packed.size, after[role].dtype)
        seen(stored, packed)[...] = seen(after[role], views[role])
        return logical(form, role, stored)

    for role in views:
        if role in form.outputs:
            seen(buffers[role], views[role])[...] = seen(after[role], views[role])
        assert after[role].tobytes() == buffers[role].tobytes(), f"stray writes to {role}"
    found = {role: read(role) for role in form.outputs}
    return found, reference(form, {role: read(role) for role in form.inputs}, scales)


def assert_matches(form, found, expected, note, tf32=False):
    """Inputs are scaled so that sums have an RMS of about 1. Only a GPU has `tf32`."""
    for role, values in expected.items():
        dtype = form.views()[role].dtype
        if dtype in ("int8", "int32"):
            values, absolute = values.clip(-128, 127) if dtype == "int8" else values, 0.501
        else:
            absolute = 2**-14 * max(1, np.abs(values).max())
            if tf32 and form.compute == "tf32":
                absolute += 2**-7 * max(1, np.abs(values).max())
            if np.prod(values.shape[1:]) >= 4096:  # Only then may sums be rounded twice.
                absolute += 4 * ROUNDOFF[dtype]
        np.testing.assert_allclose(found[role], values, ROUNDOFF[dtype], absolute, err_msg=note)
