"""A form as a cuDNN operation graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convkernels.algorithms.cudnn.library import Handle, frontend
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Role, Views
from convkernels.program import Scales
from convkernels.view import View

ROLE_IDS: dict[Role, int] = {"x": 1, "w": 2, "y": 3, "bias": 4, "residual": 5}
SCALAR_IDS = range(6, 11)
PRODUCT_SCALE, RESIDUAL_SCALE, INVERSE_OUTPUT_SCALE, SIXTH, HALF = SCALAR_IDS
"""The ids of float32 scalars on the host."""

_TYPES = {
    "float32": "FLOAT",
    "tf32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BFLOAT16",
    "int8": "INT8",
    "int32": "INT32",
}


def scalars(scales: Scales) -> list[float]:
    """The values that go with SCALAR_IDS."""
    return [scales.product, scales.residual, 1 / scales.output, 1 / 6, 1 / 2]


def padding_after(axis: Axis) -> int:
    """Any padding that gives y's size will do. Most engines need it equal on both sides."""
    least, most = max(axis.pad_after, 0), axis.pad_after + stride(axis) - 1
    if axis.pad < 0 or most < least:
        raise Unavailable("cannot crop its input")
    return axis.pad if least <= axis.pad <= most else least


def stride(axis: Axis) -> int:
    """A form has stride 1 where y has one position. cuDNN needs one that leaves no second."""
    return axis.stride if axis.y > 1 else max(1, axis.x + 2 * axis.pad - axis.span + 1)


@contextmanager
def declining() -> Iterator[None]:
    """cuDNN says no in many ways."""
    try:
        yield
    except (frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise Unavailable(f"cuDNN declines: {' '.join(str(error).split())[:300]}") from None


def operation_graph(form: Form, views: Views, handle: Handle) -> Any:
    """A graph with no plans yet."""
    return _Builder(form, views, handle).build()


class _Builder:
    def __init__(self, form: Form, views: Views, handle: Handle) -> None:
        self._form, self._views = form, views
        self._rank = max(form.rank, 2)
        self._graph = frontend().backend_graph(
            io_data_type=_type(form.dtype),
            intermediate_data_type=_type("float32"),
            compute_data_type=_type("float32"),
            handle=handle.raw,
        )

    def build(self) -> Any:
        form = self._form
        shape, strides = self._geometry(self._views[form.result])
        result = self._contraction().set_dim(shape).set_stride(strides)
        if form.has_epilogue:
            result.set_data_type(_type("int32" if form.dtype == "int8" else "float32"))
            result = self._epilogue(result).set_dim(shape).set_stride(strides)
        result.set_output(True).set_uid(ROLE_IDS[form.result])
        result.set_data_type(_type(form.result_dtype))
        self._graph.validate()
        self._graph.build_operation_graph()
        return self._graph

    def _contraction(self) -> Any:
        form, modes = self._form, frontend().convolution_mode
        axes = form.axes[-self._rank :]
        operation = {"y": "conv_fprop", "x": "conv_dgrad", "w": "conv_wgrad"}[form.result]
        names = {"x": "image", "w": "weight" if form.result == "y" else "filter", "y": "loss"}
        return getattr(self._graph, operation)(
            **{names[role]: self._tensor(role) for role in form.factors},
            pre_padding=[axis.pad for axis in axes],
            post_padding=[padding_after(axis) for axis in axes],
            stride=[stride(axis) for axis in axes],
            dilation=[axis.dilation for axis in axes],
            convolution_mode=modes.CONVOLUTION if form.flip else modes.CROSS_CORRELATION,
            compute_data_type=_type(form.compute),
        )

    def _epilogue(self, value: Any) -> Any:
        form, graph = self._form, self._graph
        if form.dtype == "int8":
            value = graph.mul(value, self._scalar(PRODUCT_SCALE))
        if form.bias:
            value = graph.add(value, self._tensor("bias"))
        if form.residual:
            residual = graph.mul(self._tensor("residual"), self._scalar(RESIDUAL_SCALE))
            value = graph.add(value, residual)
        if form.activation == "h_swish":
            gate = graph.relu(value, lower_clip=-3.0, upper_clip=3.0)
            gate = graph.add(graph.mul(gate, self._scalar(SIXTH)), self._scalar(HALF))
            value = graph.mul(value, gate)
        elif form.activation != "identity":
            value = getattr(graph, form.activation.replace("silu", "swish"))(value)
        if form.dtype == "int8":
            value = graph.mul(value, self._scalar(INVERSE_OUTPUT_SCALE))
        return value

    def _tensor(self, role: Role) -> Any:
        view = self._views[role]
        shape, strides = self._geometry(view)
        kind = _type(view.dtype)
        return self._graph.tensor(shape, strides, kind, name=role, uid=ROLE_IDS[role])

    def _scalar(self, uid: int) -> Any:
        ones = [1] * (2 + self._rank)
        kind = _type("float32")
        return self._graph.tensor(ones, ones, kind, is_pass_by_value=True, name=f"s{uid}", uid=uid)

    def _geometry(self, view: View) -> tuple[list[int], list[int]]:
        """cuDNN reads the layout from the strides, even those of axes of size 1."""
        if len(view.shape) == 1:
            ones, (channels,) = [1] * self._rank, view.shape
            spatial = [channels] * self._rank if self._form.layout == "channels_last" else ones
            return [1, channels, *ones], [channels, 1, *spatial]
        kept = [0, 1, *range(5 - self._rank, 5)]
        return [view.shape[axis] for axis in kept], [view.strides[axis] for axis in kept]


def _type(name: str) -> Any:
    return getattr(frontend().data_type, _TYPES[name])
