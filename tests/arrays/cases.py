"""The variants under test, and random problems that each takes."""

import random

import pytest

from convkernels.algorithms.catalog import lower
from convkernels.errors import Unavailable
from convkernels.form import Form
from tests.problems import random_problem

# Each variant, and the fields that make it likely to apply.
CASES = {
    "naive": {},
    "gemm[kernel=0,pack=0,split=1]": {},
    "gemm[kernel=0,pack=1,split=4]": {},
    "im2col[kernel=0,pack=0,split=8]": {},
    "im2col[kernel=0,pack=1,split=1]": {},
    "tap_gemm": {},
    "fft[spans=2]": {},
    "fft[spans=8]": {},
    "unfused(naive)": {},
    "through_float32(naive)": {"dtype": "bfloat16"},
    "channels_last(naive)": {"layout": "channels_first"},
    "channels_first(naive)": {"layout": "channels_last", "dtype": "float32"},
    "from_nchw4(naive)": {"layout": "NCHW4", "dtype": "int8"},
    "group_loop(naive)": {},
    "crop(naive)": {},
    "split[rounded=0,samples=2,slabs=1](naive)": {},
    "split[rounded=0,samples=1,slabs=3](naive)": {},
    "split[rounded=0,samples=2,slabs=8](naive)": {},
    "split[rounded=0,samples=2,slabs=3](channels_last(naive))": {"layout": "channels_first"},
    "split[rounded=1,samples=2,slabs=2](naive)": {"output_dtype": "float32"},
    "merge_groups[by=2](naive)": {},
    "pad_channels(naive)": {},
    "space_to_depth(naive)": {"groups": 1},
    "phases(naive)": {"layout": "channels_last"},
    "sub_grids(naive)": {},
    "mirror(naive)": {"stride": 1},
    "block_pixels[by=2](naive)": {"layout": "channels_last", "groups": 1},
    "block_pixels[by=4](naive)": {"layout": "channels_last", "groups": 1},
}
PLANAR_CASES = {
    f"planar_gemm[columns={columns},rows={rows}]": {"layout": "channels_first", "groups": 1}
    for rows, columns in ((128, 256), (128, 128), (192, 192), (256, 128))
}
SEQUENCE_CASES = {
    f"sequence_gemm[columns={columns},taps={taps}]": {
        "layout": "channels_first",
        "groups": 1,
        "rank": 1,
        "dtype": dtype,
    }
    for columns, taps, dtype in ((256, 1, "bfloat16"), (64, 3, "float16"), (48, 2, "bfloat16"))
}


def applicable(device, variant, fixed, seed, count):
    """Random forms that the variant takes."""
    rng = random.Random(f"{variant} {seed}")
    for _ in range(200 * count):
        problem = random_problem(rng, **fixed)
        try:
            lower(Form.of(problem), variant, device.target)
        except Unavailable:
            continue
        yield problem, Form.of(problem)
        if not (count := count - 1):
            return
    pytest.fail(f"{variant} takes too few of the random problems")
