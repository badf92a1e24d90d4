import random

import pytest

from convkernels.errors import InvalidProblem
from convkernels.problem import Problem
from convkernels.variant import Variant
from tests.problems import random_problem

BASE = {"input": [8, 64, 56, 56], "filter": [128, 64, 3, 3]}


def problem(**fields):
    return Problem.parse({**BASE, **fields})


def test_a_key_parses_back_to_its_problem():
    rng = random.Random(0)
    for _ in range(500):
        drawn = random_problem(rng)
        assert Problem.from_key(drawn.key).model_dump() == drawn.model_dump()
        assert Problem.model_validate_json(drawn.model_dump_json()).key == drawn.key


def test_usual_spellings_give_one_key():
    spelt = {"input": "8x64x56x56", "filter": "(128, 64, 3, 3)", "dtype": "torch.bfloat16"}
    spelt |= {"layout": "NHWC", "op": "wgrad", "padding": "same", "stride": "1"}
    plain = problem(dtype="bfloat16", layout="channels_last", op="backward_filter", padding=1)
    assert Problem.parse(spelt).key == plain.key


@pytest.mark.parametrize(
    ("fields", "pads", "output"),
    [
        ({"padding": [1, 2]}, ((1, 1), (2, 2)), (56, 58)),
        ({"padding": [[1, 2], [0, -3]]}, ((1, 2), (0, -3)), (57, 51)),
        ({"padding": "1,0:2"}, ((1, 1), (0, 2)), (56, 56)),
        ({"padding": "(1, 2), (0, -3)"}, ((1, 2), (0, -3)), (57, 51)),
        ({"padding": "[[1, 2], [0, -3]]"}, ((1, 2), (0, -3)), (57, 51)),
        ({"padding": "same", "stride": 2}, ((0, 1), (0, 1)), (28, 28)),
        ({"padding": "valid", "dilation": [2, 3]}, ((0, 0), (0, 0)), (52, 50)),
        (
            {"filter": [64, 128, 3, 3], "transposed": True, "stride": 2, "output_padding": [1, 0]},
            ((0, 0), (0, 0)),
            (114, 113),
        ),
    ],
)
def test_padding_and_output(fields, pads, output):
    assert (problem(**fields).pads, problem(**fields).output) == (pads, (8, 128, *output))


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"filter": [128, 64, 57, 3]}, "filter", "more than the padded input"),
        ({"filter": [128, 32, 3, 3]}, "filter", "input has 64"),
        ({"input": [8, 56, 56, 64]}, "input", "NHWC"),
        ({"filter": [128, 56, 3, 3]}, "input", "takes 56 channels (filter[1] * groups), but"),
        ({"input": [0] * 10**6}, "input", "too many entries"),
        ({"stride": "1x" * 10**6}, "stride", "too many entries"),
        ({"input": [0, 64, 56, 56]}, "input", "greater than or equal to 1"),
        ({"input": [8, 64, -1, 56]}, "input", "greater than or equal to 1"),
        ({"input": [8, 64, 5.5, 56]}, "input", "whole number"),
        ({"input": [2**30, 64, 2**15, 56]}, "input", "2^48"),
        ({"strides": 2}, "strides", "unknown field"),
        ({"stride": True}, "stride", "whole number"),
        ({"stride": [1, 1, 1]}, "stride", "3 entries"),
        ({"groups": 3}, "groups", "does not divide"),
        ({"dtype": "float64"}, "dtype", "not one of"),
        ({"dtype": "int8", "op": "dgrad"}, "op", "only the forward"),
        ({"layout": "NCHW4"}, "layout", "int8 only"),
        ({"output_padding": 1}, "output_padding", "transposed"),
        ({"output_dtype": "float16"}, "output_dtype", "must be float32"),
        ({"kind": "inner_product"}, "filter", "cover its input"),
    ],
)
def test_bad_input_names_field_and_cause(fields, field, cause):
    with pytest.raises(InvalidProblem) as raised:
        problem(**fields)
    assert raised.value.field == field
    assert cause in raised.value.cause


def test_a_variant_parses_back_from_its_text():
    text = "merge_groups[by=4](cudnn[engine=62,tile_size=-4])"
    assert str(Variant.parse(text)) == text
    for bad in ("", "a[b]", "a[b=1.5]", "a(b", "A", "a(" * 9 + "b" + ")" * 9):
        with pytest.raises(InvalidProblem):
            Variant.parse(bad)
