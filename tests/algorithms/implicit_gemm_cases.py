"""Seeded layers at awkward sizes, with tilings that no search would pick."""

import random

from convkernels.algorithms import catalog
from convkernels.algorithms.registry import FAMILIES
from convkernels.errors import InvalidProblem, Unavailable
from convkernels.form import Form
from convkernels.variant import Variant
from tests.problems import random_problem

KNOBS = {
    "tile_n": (1, 1, 2, 3),
    "tile_d": (1, 1, 2),
    "tile_h": (1, 2, 3, 4),
    "tile_w": (4, 7, 8, 16, 24),
    "warp_rows": (1, 2, 3, 4, 4),
    "warp_columns": (1, 1, 2),
    "columns": (1, 2, 3, 4, 8),
    "groups": (1, 1, 2, 3),
    "units": (1, 2, 3, 4, 8),
    "depth": (1, 2, 3),
    "weights": (0, 0, 1, 2, 3),
    "fold": (0, 1),
    "loaders": (0, 4),
    "warpgroups": (0, 1, 1),
    "slide": (0,),
    "relief": (0, 1),
    "teams": (1, 2, 3),
    "octets": (1, 2, 3, 4),
    "rows": (1, 2, 3),
    "blocks": (0, 1, 2),
}
SLIDING = {"slide": (1,), "tile_w": (8, 16, 24, 32), "tile_h": (2, 3, 4)}


def family_of(form):
    return FAMILIES["implicit_gemm_filter" if form.result == "w" else "implicit_gemm"]


def random_case(seed, target, dtype=None, **set_knobs):
    """A problem, its form, and a variant that takes it."""
    rng = random.Random(seed)
    dtype = dtype or rng.choice(["bfloat16"] * 4 + ["float16"] * 2 + ["float32"] * 2 + ["int8"])
    fixed = {"dtype": dtype, "layout": rng.choice(["channels_first", "channels_last"])}
    fixed |= {"kind": "convolution", "compute": "tf32" if dtype == "float32" else "float32"}
    while True:
        problem = random_problem(rng, **fixed)
        try:
            problem = _widened(rng, problem)
        except InvalidProblem:
            continue
        form = Form.of(problem)
        family = family_of(form)
        slides = rng.random() < 0.5
        for attempt in range(80):
            choices = KNOBS | SLIDING if slides and attempt < 40 else KNOBS
            knobs = {name: rng.choice(choices[name]) for name in family.parameters}
            variant = Variant.of(family.name, **knobs | set_knobs)
            try:
                catalog.lower(form, variant, target)
            except Unavailable:
                continue
            return problem, form, variant


def _widened(rng, problem):
    """With channels and rows that reach the vector paths as well."""
    near, far = (rng.choice([1, 2, 3, 4, 4, 6, 8, 12, 16, 19, 24, 32, 40]) for _ in range(2))
    groups, (batch, _, *sizes) = problem.groups, problem.input
    sizes[-1] = rng.choice([sizes[-1], 8, 14, 20, 32])
    weights = [groups * near, far] if problem.transposed else [groups * far, near]
    return problem.replace(
        input=[batch, groups * near, *sizes], filter=[*weights, *problem.filter[2:]]
    )
