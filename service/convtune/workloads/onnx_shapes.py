"""The shape of each value in an ONNX model. Importing this needs the `onnx` extra."""

from contextlib import suppress
from math import prod

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from convkernels.errors import InvalidProblem

_MAX_CONSTANT_ELEMENTS = 1024
# What exporters compute sizes and paddings with. Each costs no more than its inputs and output.
_FOLDED = frozenset({
    "Abs", "Add", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div", "Equal",
    "Expand", "Floor", "Gather", "Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul", "Neg",
    "Not", "ReduceProd", "Reshape", "Shape", "Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze",
    "Where",
})  # fmt: skip
_INVALID = (
    DecodeError,
    RuntimeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def inferred(data: bytes, batch: int | None) -> ModelProto:
    """The model without its weights, and with every shape that can be worked out."""
    try:
        model = onnx.load_model_from_string(data)
        for tensor in model.graph.initializer:
            if prod(tensor.dims) > _MAX_CONSTANT_ELEMENTS:  # Inference copies the model twice.
                for field in ("raw_data", "float_data", "int32_data"):
                    tensor.ClearField(field)
        if batch:
            _fill_batch(model.graph, batch)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if all(_fixed(value.type) is not None for value in model.graph.value_info):
            return model
        _fold_constants(model)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except _INVALID as error:
        raise InvalidProblem("model", f"is not valid ONNX: {error!s:.200}") from None


def _fill_batch(graph: GraphProto, batch: int) -> None:
    leading = [axis for value in graph.input for axis in value.type.tensor_type.shape.dim[:1]]
    names = {axis.dim_param for axis in leading} - {""}
    for value in (*graph.input, *graph.value_info, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in names:
                axis.dim_value = batch
            elif axis.dim_value < 0:  # Some exporters write -1 for "unknown".
                axis.ClearField("dim_value")
    for axis in leading:
        axis.dim_value = axis.dim_value or batch


def _fixed(kind: TypeProto) -> list[int] | None:
    axes = kind.tensor_type.shape.dim
    known = kind.tensor_type.HasField("shape") and all(a.HasField("dim_value") for a in axes)
    return [axis.dim_value for axis in axes] if known else None


def _fold_constants(model: ModelProto) -> None:
    """Turn arithmetic on sizes into constants. ONNX's inference follows too little of it: not even
    what PyTorch exports for `F.pad`."""
    graph = model.graph
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    types = {value.name: value.type for value in (*graph.value_info, *graph.input)}
    types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    constants = {
        tensor.name: tensor
        for tensor in graph.initializer
        if prod(tensor.dims) <= _MAX_CONSTANT_ELEMENTS and not tensor.external_data
    }
    for node in graph.node:
        # A node that cannot be followed leaves unknown shapes. They matter only to a layer.
        with suppress(Exception):
            names = list(filter(None, node.input))
            outputs = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
                node,
                {name: types[name] for name in names},
                {name: constants[name] for name in names if name in constants},
            )
            types |= outputs
            shape = _fixed(outputs[node.output[0]])
            small = shape is not None and prod(shape) <= _MAX_CONSTANT_ELEMENTS
            if small and node.op_type in _FOLDED and not node.domain:
                value = constants[node.output[0]] = _evaluate(node, types, constants, opsets)
                node.CopyFrom(helper.make_node("Constant", [], node.output, value=value))


def _evaluate(
    node: NodeProto,
    types: dict[str, TypeProto],
    constants: dict[str, TensorProto],
    opsets: dict[str, int],
) -> TensorProto:
    """Raises unless the node's inputs are known."""
    from onnx.reference import ReferenceEvaluator

    if any(a.t.external_data or a.HasField("sparse_tensor") for a in node.attribute):
        raise LookupError("a model must not make us open files")
    if node.op_type == "Shape" and (shape := _fixed(types[node.input[0]])) is not None:
        inputs = {node.input[0]: np.broadcast_to(False, shape)}
    else:
        inputs = {name: numpy_helper.to_array(constants[name]) for name in node.input if name}
    declare = helper.make_empty_tensor_value_info
    graph = helper.make_graph([node], "fold", [*map(declare, inputs)], [declare(node.output[0])])
    with np.errstate(all="raise"):
        [value] = ReferenceEvaluator(graph, opsets).run(None, inputs)
    return numpy_helper.from_array(np.asarray(value))
