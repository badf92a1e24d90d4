import json
from pathlib import Path

import pytest

from convkernels.errors import InvalidProblem
from convtune.workloads import Defaults, expand, network, network_names
from convtune.workloads.model import MAX_LAYERS

LAYER = {"input": [1, 4, 8, 8], "filter": [4, 4, 3, 3]}


def ops(body, **defaults):
    return [problem.op for problem in expand(body, Defaults.parse(defaults)).problems]


def test_a_problem_is_forward_and_a_layer_is_every_op():
    assert ops(LAYER) == ops({"problems": [LAYER]}) == ["forward"]
    everything = ["forward", "backward_data", "backward_filter"]
    assert ops({"layers": [LAYER]}) == ops(LAYER, op="ALL") == everything
    assert ops({"layers": [LAYER]}, op="wgrad") == ["backward_filter"]


def test_all_leaves_out_the_ops_that_a_layer_does_not_have():
    assert ops({"layers": [LAYER | {"needs_input_grad": False}]}) == ["forward", "backward_filter"]
    assert ops({"layers": [LAYER]}, dtype="int8") == ["forward"]


def test_a_key_stands_for_the_fields():
    key = "dgrad.f16.nchw.i1x4x8.f4x4x3"
    for body in (key, {"key": key}, {"problems": [key]}, {"layers": [{"key": key, "count": 2}]}):
        assert [problem.key for problem in expand(body, Defaults(dtype="bfloat16")).problems] == [
            key
        ]
    assert len(ops({"key": key, "op": "all"})) == 3


def test_defaults_fill_only_what_is_left_out():
    body = {"problems": [LAYER, LAYER | {"dtype": "half"}, "dgrad.f32.nchw.i1x4x8.f4x4x3"]}
    workload = expand(body, Defaults.parse({"dtype": "torch.bfloat16", "layout": "NHWC"}))
    assert [problem.key for problem in workload.problems] == [
        "fwd.bf16.nhwc.i1x4x8x8.f4x4x3x3",
        "fwd.f16.nhwc.i1x4x8x8.f4x4x3x3",
        "dgrad.f32.nchw.i1x4x8.f4x4x3",
    ]


def test_entries_keep_their_layer_name_and_count():
    body = {"name": "net", "layers": [LAYER, LAYER | {"name": "b", "count": 3}]}
    workload = expand(body, Defaults(op="forward"))
    assert workload.name == "net"
    assert [(e.layer, e.name, e.count) for e in workload.entries] == [(0, None, 1), (1, "b", 3)]


def test_the_shipped_networks_hold_942_problems_and_survive_a_round_trip():
    workloads = [expand(network(name), Defaults(dtype="bfloat16")) for name in network_names()]
    assert [workload.name for workload in workloads] == network_names()
    assert sum(len(workload.problems) for workload in workloads) == 942
    troublesome = json.loads((Path(__file__).parents[1] / "cases/troublesome.json").read_bytes())
    for workload in (*workloads, expand(troublesome)):
        assert expand(workload.body(), Defaults(dtype="float16", op="forward")) == workload


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([LAYER], "body"),
        ({"problems": []}, "problems"),
        ({"problems": LAYER}, "problems"),
        ({"problems": [LAYER] * (MAX_LAYERS + 1)}, "problems"),
        ({"problems": [LAYER, 7]}, "problems[1].problem"),
        ({"problems": [LAYER], "dtype": "bf16"}, "dtype"),
        ({"layers": [LAYER], "problems": [LAYER]}, "problems"),
        ({"layers": [LAYER, LAYER | {"strides": 2}]}, "layers[1].strides"),
        ({"layers": [LAYER | {"count": 0}]}, "layers[0].count"),
        ({"layers": [LAYER | {"name": "a\0"}]}, "layers[0].name"),
        ({"layers": [LAYER], "name": "\ud800"}, "name"),
        (LAYER | {"op": "sideways"}, "op"),
    ],
)
def test_bad_input_names_its_field(body, field):
    with pytest.raises(InvalidProblem) as raised:
        expand(body)
    assert raised.value.field == field
