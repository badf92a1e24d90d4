"""Seeded depthwise problems at awkward sizes, and variants that no search would offer."""

from contextlib import suppress
from math import prod

from convkernels.algorithms.catalog import lower
from convkernels.errors import InvalidProblem, Unavailable
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.variant import Variant


def depthwise_form(rng, family="depthwise"):
    """A small form that the family takes."""
    while True:
        try:
            form = Form.of(Problem.parse(_fields(rng, banded=family == "depthwise_banded")))
        except InvalidProblem:
            continue
        strided_gradient = form.result == "x" and max(form.along("stride")) > 1
        wide = form.axes[-1].window >= 3 * form.axes[-1].stride and form.taps >= 12
        if family == "depthwise" or (wide and not strided_gradient):
            return form


def bias_gradient_form(rng, family="depthwise"):
    """A filter gradient with a bias that is not the plain sum of y."""
    while True:
        form = depthwise_form(rng, family)
        if form.result == "w" and (form.bias == "full" or form.bias_operand == "x"):
            return form


def any_layer(rng):
    """Of any size, from all that the family is to take."""
    while True:
        fields = _fields(rng, banded=False)
        groups, rank = fields["groups"], len(fields["stride"])
        fields["input"] = [rng.choice([1, 7, 64]), groups, *rng.choices([1, 7, 65, 300], k=rank)]
        fields["filter"][2:] = rng.choices([2, 3, 8, 31] + [32, 255, 4096] * (rank == 1), k=rank)
        fields["stride"] = rng.choices([1, 1, 2, 3, 7, 32], k=rank)
        fields["dilation"] = rng.choices([1, 1, 2, 5, 24], k=rank)
        fields["output_padding"] = 0
        fields["padding"] = [
            [rng.choice([-1, 0, window // 2 * step, window * step]) for _ in range(2)]
            for window, step in zip(fields["filter"][2:], fields["dilation"], strict=True)
        ]
        with suppress(InvalidProblem):
            problem = Problem.parse(fields)
            if Form.of(problem).nbytes < 2**36:
                return problem


def wild_variant(rng, family, form, target):
    """Any parameters that `lower` accepts: it must refuse all that it would get wrong."""
    for _ in range(3000):
        vector = rng.choice([1, 1, 2, 4, 8])
        variant = Variant.of(
            family,
            vector=vector,
            tile_h=rng.randint(1, 6),
            tile_w=rng.choice([1, 2, 3, 4, 6, 8, 8, 16, 24]),
            unroll_h=rng.choice([1, 2, 3, 32, 32]),
            unroll_w=rng.choice([1, 2, 4, 8, 32, 32]),
            channels=vector * rng.randint(1, 8),
            **{f"box_{axis}": rng.choice([1, 2, 3, 100]) for axis in "ndhw"},
            slots=rng.choice([1, 2, 5, 16, 32]),
            stages=rng.randint(0, 3),
            buffered=rng.randint(0, 1),
            run=rng.choice([1, 2, 3, 1000]),
        )
        try:
            lower(form, variant, target)
        except Unavailable:
            continue
        return variant
    raise AssertionError(f"no variant of {family} takes {form.key}")


def _fields(rng, banded):
    rank, layout = rng.choice([1, 2, 2, 2, 3]), rng.choice(["nchw", "nhwc"])
    groups, multiplier = rng.choice([2, 3, 4, 8, 16, 17, 24]), rng.choice([1, 1, 1, 2, 3])
    longest, widest = {1: (150, rng.choice([8, 100])), 2: (24, rng.choice([5, 12])), 3: (9, 4)}[
        rank
    ]
    sizes = [
        rng.choice([rng.randint(1, longest), 8 * rng.randint(1, longest // 8)]) for _ in range(rank)
    ]
    window = [rng.randint(1, widest) for _ in sizes]
    stride, dilation = ([rng.choice([1, 1, 1, 2, 2, 3]) for _ in sizes] for _ in range(2))
    if banded:
        window[-1] += 2 * (prod(window) < 12)
    transposed, dtype = (
        rng.random() < 0.25,
        rng.choice(["bf16", "f16", "bf16" if banded else "f32"]),
    )
    return {
        "op": rng.choice(["fwd", "dgrad", "wgrad"]),
        "input": [rng.randint(1, 4), groups, *sizes],
        "filter": [groups, multiplier, *window]
        if transposed
        else [groups * multiplier, 1, *window],
        "groups": groups,
        "transposed": transposed,
        "stride": stride,
        "output_padding": [rng.randrange(n) * transposed for n in stride],
        "dilation": dilation,
        "padding": [
            rng.choice([[n // 2, n // 2], [rng.randint(-1, n + 1), rng.randint(-1, n)]])
            for n in window
        ],
        "dtype": dtype,
        "output_dtype": rng.choice([dtype, dtype, dtype, "f32"]),
        "layout": layout,
        "mode": rng.choice(["convolution", "cross_correlation"]),
        "bias": rng.choice([False, True, True, "full"]),
        "bias_dtype": rng.choice([dtype, "f32"]),
        "residual": rng.random() < 0.3,
        "activation": rng.choice(["identity", "identity", "relu", "silu"]),
    }
