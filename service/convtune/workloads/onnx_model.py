"""The Conv, ConvTranspose and Gemm nodes of an ONNX model."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from convkernels.errors import InvalidProblem
from convtune.workloads.model import MAX_NAME_LENGTH, Row

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_OPERATORS = ("Conv", "ConvTranspose", "Gemm")
# By TensorProto.DataType. Exporters write float32 whatever a model is run in, so it states nothing.
_STATED_DTYPES = {10: "float16", 11: "float64", 16: "bfloat16"}

Fields = dict[str, object]


class _Value(NamedTuple):
    dtype: int
    shape: Sequence[int | str]
    """An axis of unknown size is its name."""


def rows(data: bytes, batch: int | None) -> list[Row]:
    if find_spec("onnx") is None:
        raise InvalidProblem("model", "reading ONNX needs the `onnx` extra: pip install onnx")
    from convtune.workloads.onnx_shapes import inferred

    model = inferred(data, batch)
    fed = {value.name for value in model.graph.input}
    found = []
    for graph, values in _graphs(model.graph, {}):
        for index, node in enumerate(graph.node):
            if node.op_type not in _OPERATORS or node.domain not in ("", "ai.onnx"):
                continue
            name = str(node.name or f"{node.op_type}_{index}")[-MAX_NAME_LENGTH:]
            try:
                fields = _problem(node, values, batch)
            except InvalidProblem as error:
                raise InvalidProblem(f"node {name}: {error.field}", error.cause) from None
            except (ValueError, TypeError, IndexError, ZeroDivisionError):
                cause = "has attributes or operands that do not fit its operator"
                raise InvalidProblem(f"node {name}", cause) from None
            notes = {"name": name, "needs_input_grad": node.input[0] not in fed}
            found.append(Row(f"node {name}", fields | notes))
    if not found:
        raise InvalidProblem("model", f"has no {', '.join(_OPERATORS)} node")
    return found


def _graphs(
    graph: "GraphProto", outer: Mapping[str, _Value]
) -> Iterator[tuple["GraphProto", Mapping[str, _Value]]]:
    """A graph and the bodies of its If and Loop nodes, each with the values that it can see."""
    own = {}
    for value in (*graph.output, *graph.value_info, *graph.input):
        tensor = value.type.tensor_type
        if tensor.HasField("shape"):
            shape = [a.dim_value if a.dim_value > 0 else a.dim_param for a in tensor.shape.dim]
            own[value.name] = _Value(tensor.elem_type, shape)
    own |= {tensor.name: _Value(tensor.data_type, tensor.dims) for tensor in graph.initializer}
    values = ChainMap(own, outer)  # type: ignore[arg-type]
    yield graph, values
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g, values)


def _problem(node: "NodeProto", values: Mapping[str, _Value], batch: int | None) -> Fields:
    from onnx.helper import get_attribute_value

    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    data, weights = (_shape(name, values, batch) for name in node.input[:2])
    bias = node.input[2] if len(node.input) > 2 else ""
    if node.op_type == "Gemm":
        fields = _gemm(data, weights, attributes)
        per_sample = bias in values and list(values[bias].shape[:-1]) not in ([], [1])
        adds = bool(bias) and attributes.get("beta", 1) != 0
        fields["bias"] = "full" if adds and per_sample else adds
    else:
        fields = _convolution(data, weights, attributes, node.op_type == "ConvTranspose")
        fields["bias"] = bool(bias)
    dtype = _STATED_DTYPES.get(values[node.input[0]].dtype)
    return fields | ({"dtype": dtype} if dtype else {})


def _shape(name: str, values: Mapping[str, _Value], batch: int | None) -> list[int]:
    if name not in values:
        raise InvalidProblem(name, "has a shape that ONNX cannot infer")
    shape = values[name].shape
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        only_batch = batch is None and len(sizes) == len(shape) - 1 and isinstance(shape[0], str)
        fix = "give a batch size (--batch)" if only_batch else "export the model with fixed sizes"
        listed = ", ".join(str(size or "?") for size in shape)
        raise InvalidProblem(name, f"has the dynamic shape [{listed}]: {fix}")
    return sizes


def _gemm(left: list[int], right: list[int], attributes: Mapping[str, Any]) -> Fields:
    return {
        "kind": "inner_product",
        "input": left[::-1] if attributes.get("transA") else left,
        "filter": right if attributes.get("transB") else right[::-1],
    }


def _convolution(
    data: list[int], weights: list[int], attributes: Mapping[str, Any], transposed: bool
) -> Fields:
    rank = len(data) - 2
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    extras = list(attributes.get("output_padding", [0] * rank))
    pads = attributes.get("pads", [0] * 2 * rank)
    auto_pad = attributes.get("auto_pad", b"NOTSET")
    wanted = attributes.get("output_shape", [])[-rank:]
    padding = (
        [(0, 0)] * rank if auto_pad == b"VALID" else [*zip(pads[:rank], pads[rank:], strict=True)]
    )
    if wanted or auto_pad in (b"SAME_UPPER", b"SAME_LOWER"):
        for axis, (size, stride) in enumerate(zip(data[2:], strides, strict=True)):
            span = (weights[2 + axis] - 1) * dilations[axis] + 1
            if transposed:
                output = wanted[axis] if wanted else size * stride
                total = (size - 1) * stride + span + extras[axis] - output
            else:
                total = max((size - 1) // stride * stride + span - size, 0)
            halves = (total // 2, total - total // 2)
            if total >= 0:
                padding[axis] = halves if auto_pad == b"SAME_UPPER" else (halves[1], halves[0])
            elif extras[axis] - total < stride:  # The output goes on past the last window.
                padding[axis], extras[axis] = (0, 0), extras[axis] - total
            else:
                padding[axis] = (0, total)
    return {
        "input": data,
        "filter": weights,
        "stride": strides,
        "dilation": dilations,
        "padding": padding,
        "groups": attributes.get("group", 1),
        "transposed": transposed,
        "output_padding": extras,
    }
