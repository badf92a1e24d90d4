"""Every variant of the array algorithms and rewrites, against the float64 reference."""

import random

import numpy as np
import pytest

from convkernels.algorithms.catalog import describe, lower, menu
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.variant import Variant
from tests.arrays.cases import CASES, applicable
from tests.arrays.compare import assert_matches, relaid, run_variant
from tests.problems import random_problem

SEEDS = range(8)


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
