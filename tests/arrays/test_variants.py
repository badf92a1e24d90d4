"""Every variant of the array algorithms and rewrites, against the float64 reference."""

import random

import numpy as np
import pytest

from convkernels.algorithms.catalog import describe, lower, menu
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.variant import Variant
from tests.arrays.compare import assert_matches, relaid, run_variant
from tests.problems import random_problem

SEEDS = range(8)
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
    "split[samples=2,slabs=1](naive)": {},
    "split[samples=1,slabs=3](naive)": {},
    "split[samples=2,slabs=8](naive)": {},
    "merge_groups[by=2](naive)": {},
    "pad_channels(naive)": {},
    "space_to_depth(naive)": {"groups": 1},
    "phases(naive)": {"layout": "channels_last"},
    "sub_grids(naive)": {},
    "block_pixels[by=2](naive)": {"layout": "channels_last", "groups": 1},
    "block_pixels[by=4](naive)": {"layout": "channels_last", "groups": 1},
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


@pytest.mark.parametrize("text", CASES)
def test_variant_matches_the_reference(cpu, text, seed=0):
    variant = Variant.parse(text)
    for problem, form in applicable(cpu, variant, CASES[text], seed, 60):
        assert_matches(form, *run_variant(cpu, form, variant), note=problem.key)


@pytest.mark.parametrize("text", CASES)
def test_other_strides_are_declined_or_right(cpu, text, seed=1):
    variant, rng = Variant.parse(text), random.Random(seed)
    for problem, form in applicable(cpu, variant, CASES[text], seed, 20):
        try:
            outcome = run_variant(cpu, form, variant, views=relaid(form, rng))
        except Unavailable:
            continue
        assert_matches(form, *outcome, note=problem.key)


@pytest.mark.parametrize("text", CASES)
def test_an_inf_spreads_only_as_declared(cpu, text, seed=2):
    variant, rng = Variant.parse(text), random.Random(seed)
    for problem, form in applicable(
        cpu, variant, {**CASES[text], "activation": "identity"}, seed, 20
    ):
        if form.dtype == "int8":
            continue
        role = rng.choice(form.factors)
        found, expected = (t[form.result] for t in run_variant(cpu, form, variant, inf_in=role))
        reached, touched = ~np.isfinite(found), ~np.isfinite(expected)
        assert reached[touched].all(), problem.key
        if (
            "spreads_nonfinite"
            not in describe(form, variant, lower(form, variant, cpu.target)).attributes
        ):
            assert (reached == touched).all(), problem.key
        elif role != "w" and form.result != "w":
            assert reached.any(axis=(1, 2, 3, 4)).sum() <= 1, problem.key


@pytest.mark.parametrize("seed", SEEDS)
def test_every_offer_matches_the_reference(cpu, seed):
    rng = random.Random(seed)
    for _ in range(25):
        problem = random_problem(rng)
        form, ran = Form.of(problem), set()
        for variant, _ in menu(form, cpu.target).offers:
            try:
                outcome = run_variant(cpu, form, variant)
            except Unavailable:
                continue
            assert_matches(form, *outcome, note=f"{problem.key} {variant}")
            ran.add(variant.name)
        assert ran > {"naive"}, problem.key
