import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from convkernels.errors import InvalidProblem
from convtune.workloads import Defaults, files


def model(nodes, input, weights, dtype=TensorProto.FLOAT, **more):
    numpy_dtype = helper.tensor_dtype_to_np_dtype(dtype)
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", dtype, input)],
        [helper.make_tensor_value_info(nodes[-1].output[0], dtype, None)],
        [numpy_helper.from_array(np.zeros(s, numpy_dtype), name) for name, s in weights.items()],
    )
    return helper.make_model(graph, **more).SerializeToString()


def network(input, dtype=TensorProto.FLOAT):
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["c"], "stem", strides=[2, 2], pads=[1, 0, 2, 0]),
        helper.make_node("Relu", ["c"], ["r"]),
        helper.make_node("ConvTranspose", ["r", "t"], ["u"], strides=[2, 2], group=2),
        helper.make_node("GlobalAveragePool", ["u"], ["p"]),
        helper.make_node("Flatten", ["p"], ["f"]),
        helper.make_node("Gemm", ["f", "g", "h"], ["y"], "head"),
    ]
    weights = {"w": (64, 3, 3, 3), "b": (64,), "t": (64, 3, 2, 2), "g": (6, 10), "h": (10,)}
    return model(nodes, input, weights, dtype)


@pytest.mark.parametrize("batch_axis", [5, "N", None, -1])
def test_a_network_gives_its_layers(batch_axis):
    workload = files.read("net.onnx", network([batch_axis, 3, 16, 16]), batch=5)
    assert [(entry.name, entry.problem.key) for entry in workload.entries] == [
        ("stem", "fwd.f32.nchw.i5x3x16x16.f64x3x3x3.s2.p1:2x0.bias"),
        ("ConvTranspose_2", "fwd.f32.nchw.i5x64x9x7.f64x3x2x2.s2.g2.transposed"),
        ("head", "fwd.f32.nchw.i5x6.f10x6.ip.bias"),
    ]


def test_the_first_layer_needs_no_input_gradient():
    workload = files.read("upload", network([1, 3, 16, 16]), Defaults(op="all"))
    assert [len(layer.problems) for layer in workload.layers] == [2, 3, 3]


@pytest.mark.parametrize(
    ("stored", "read"), [(TensorProto.FLOAT, "bfloat16"), (TensorProto.FLOAT16, "float16")]
)
def test_only_float32_gives_way_to_the_default_dtype(stored, read):
    workload = files.read("n.onnx", network([1, 3, 16, 16], stored), Defaults(dtype="bfloat16"))
    assert {problem.dtype for problem in workload.problems} == {read}


def test_nodes_inside_functions_are_found():
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    conv = helper.make_node("Conv", ["a", "b"], ["c"], auto_pad="SAME_LOWER")
    block = helper.make_function("own", "Block", ["a", "b"], ["c"], [conv], opsets[:1])
    call = helper.make_node("Block", ["x", "w"], ["y"], domain="own")
    data = model([call], [1, 2, 8], {"w": (3, 2, 4)}, functions=[block], opset_imports=opsets)
    assert files.read("n.onnx", data).problems[0].key == "fwd.f32.nchw.i1x2x8.f3x2x4.p2:1"


@pytest.mark.filterwarnings("ignore")
def test_sizes_that_a_pytorch_export_computes_are_followed():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(4, 2, 3, 2), torch.nn.Linear(2 * 6 * 6, 5)

        def forward(self, x):
            n, c, h, w = x.shape
            x = x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
            x = torch.nn.functional.interpolate(x, scale_factor=2)
            x = self.conv(torch.nn.functional.pad(x, (0, 1, 0, 1)))
            return self.head(x.view(x.size(0), -1))

    file = io.BytesIO()
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(Net(), torch.zeros(1, 4, 6, 6), file, **options)
    assert [problem.key for problem in files.read("n.onnx", file.getvalue(), batch=7).problems] == [
        "fwd.f32.nchw.i7x4x13x13.f2x4x3x3.s2.bias",
        "fwd.f32.nchw.i7x72.f5x72.ip.bias",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (network(["N", 3, 16, 16]), r"node stem: x: .* \[N, 3, 16, 16\]: .*--batch"),
        (network([1, 3, "H", "W"]), "node stem: x: .* fixed sizes"),
        (network([1, 4, 16, 16]), "node stem: filter: takes 3 channels"),
        (network([1, 3, 16, 16])[:500], "is not valid ONNX"),
        (model([helper.make_node("Relu", ["x"], ["y"])], [1], {}), "has no Conv"),
        (model([helper.make_node("Conv", ["x"], ["y"])], [1, 2, 3], {}), "node Conv_0|not valid"),
    ],
    ids=["batch", "sizes", "channels", "cut short", "no layers", "no filter"],
)
def test_a_bad_model_names_its_node_and_cause(data, message):
    with pytest.raises(InvalidProblem, match=message):
        files.read("n.onnx", data)


def test_onnxs_own_cases_are_read_as_the_problems_that_give_their_outputs(conformance):
    torch = pytest.importorskip("torch")
    cases = [json.loads(path.read_bytes()) for path in sorted(conformance.glob("onnx/*.json"))]
    cases = [case for case in cases if case["op"] in ("Conv", "ConvTranspose")]
    assert cases
    for case in cases:
        x, w = (torch.tensor(tensor["data"]) for tensor in case["inputs"][:2])
        node = helper.make_node(case["op"], ["x", "w"], ["y"], **case["attributes"])
        [p] = files.read("n.onnx", model([node], list(x.shape), {"w": w.shape})).problems
        pads = [side for pair in reversed(p.pads) for side in pair]
        padded = x if p.transposed else torch.nn.functional.pad(x, pads)
        y = torch.convolution(
            padded,
            w,
            None,
            p.stride,
            [0] * p.rank,
            p.dilation,
            p.transposed,
            p.output_padding,
            p.groups,
        )
        y = torch.nn.functional.pad(y, [-side for side in pads]) if p.transposed else y
        assert tuple(y.shape) == p.output, case["name"]
        torch.testing.assert_close(y, torch.tensor(case["outputs"][0]["data"]), msg=case["name"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 400), st.binary(min_size=1, max_size=2), st.booleans())
def test_a_damaged_model_is_read_or_refused_but_never_crashes(offset, patch, from_the_end):
    data = bytearray(network(["N", 3, 16, 16]))
    start = len(data) - offset if from_the_end else offset
    data[start : start + len(patch)] = patch
    try:
        assert files.read("n.onnx", bytes(data), batch=2).problems
    except InvalidProblem as error:
        assert error.field.startswith("n.onnx: ")
