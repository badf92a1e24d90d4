"""Between PyTorch's description of a convolution and a Problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from convkernels.errors import InvalidProblem, Unavailable
from convkernels.problem import Problem
from convkernels.vocabulary import Compute, Dtype, Layout, Op

DTYPES: dict[Dtype, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
PLAIN = (Tensor, Parameter, type(None))
"""The types of tensor that a plan may take: a subclass can mean anything."""
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Arguments = tuple[Any, ...]
"""The fields of a Geometry as the caller spelled them: lone numbers, or `padding="same"`."""


class Geometry(NamedTuple):
    """The arguments of `aten.convolution` that follow its tensors."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def geometry_of(window: Sequence[int], arguments: Arguments) -> Geometry | None:
    """None where `padding="same"` is not the same on both sides. Dynamo traces this."""
    stride, padding, dilation, transposed, output_padding, groups = arguments
    rank = len(window)
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    if isinstance(padding, str):
        totals = [0] * rank
        if padding != "valid":
            totals = [(size - 1) * step for size, step in zip(window, dilation, strict=False)]
            if padding != "same" or stride != (1,) * rank or any(total % 2 for total in totals):
                return None
        padding = [total // 2 for total in totals]
    padding, output_padding = _each(padding, rank), _each(output_padding, rank)
    return Geometry(stride, padding, dilation, transposed, output_padding, groups)


def _each(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    return values * rank if len(values) == 1 else values


def geometry_for(problem: Problem) -> Geometry:
    """Raises Unavailable for a problem that is no single call of PyTorch's."""
    obstacles = {
        "an inner product": problem.kind != "convolution",
        "uneven or negative padding": any(a != b or a < 0 for a, b in problem.pads),
        "a flipped filter": problem.mode == "convolution",
        "int8": problem.dtype not in DTYPES,
        "mixed dtypes": not problem.dtype == problem.bias_dtype == problem.output_dtype,
        "a fused epilogue": problem.bias == "full"
        or problem.residual
        or problem.activation != "identity",
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise Unavailable(f"PyTorch has no convolution with {found[0]}")
    padding = tuple(before for before, _ in problem.pads)
    return Geometry(
        problem.stride,
        padding,
        problem.dilation,
        problem.transposed,
        problem.output_padding,
        problem.groups,
    )


def memory_format(problem: Problem) -> torch.memory_format:
    if problem.layout == "channels_first":
        return torch.contiguous_format
    return torch.channels_last if problem.rank == 2 else torch.channels_last_3d


def format_for(shape: Sequence[int], layout: torch.memory_format) -> torch.memory_format:
    """A bias has no layout."""
    return layout if len(shape) > 1 else torch.contiguous_format


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensors as autocast hands them to a convolution."""
    kind = input.device.type
    dtype = autocast_dtype(kind) if kind in ("cpu", "cuda") else None

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.dtype in _NAMES else tensor

    return cast(input), cast(weight), None if bias is None else cast(bias)


def tf32_allowed(kind: str) -> bool:
    # This is `torch.backends.cudnn.conv.fp32_precision`, which `allow_tf32` sets too. Reading
    # `allow_tf32` raises in a job that uses the newer spelling.
    backend = "cuda" if kind == "cuda" else "mkldnn"
    return torch._C._get_fp32_precision_getter(backend, "conv") == "tf32"


def deterministic() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def fields_of(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | None
) -> dict[str, object]:
    """All of a call's Problem but `input`, whose sizes may be symbolic. Raises Unavailable."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if geometry is None:
        raise Unavailable("padding='same' pads one side more")
    if input.dim() != weight.dim() or not 3 <= input.dim() <= 5:
        raise Unavailable("input without a batch axis")
    if input.dtype not in _NAMES:
        raise Unavailable(f"{input.dtype} is not supported")
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise Unavailable("not a dense tensor")
    if any((tensor.dtype, tensor.device) != (input.dtype, input.device) for tensor in tensors):
        raise Unavailable("mixed dtypes or devices")
    tf32 = input.dtype == torch.float32 and tf32_allowed(input.device.type)
    compute: Compute = "tf32" if tf32 else "float32"
    return geometry._asdict() | {
        "filter": tuple(weight.shape),
        "dtype": _NAMES[input.dtype],
        "compute": compute,
        "layout": _layout(input, weight, bias, geometry),
        "bias": bias is not None,
    }


def problem_of(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | None
) -> Problem:
    """The forward problem of a call whose tensors have been through `autocast`.

    Raises Unavailable, also for a call that PyTorch will refuse in words of its own.
    """
    fields = fields_of(input, weight, bias, geometry)
    try:
        problem = Problem.parse({**fields, "input": tuple(input.shape)})
    except InvalidProblem as error:
        raise Unavailable(f"invalid or empty {error.field}") from None
    if bias is not None and bias.shape != problem.output[1:2]:
        raise Unavailable("invalid or empty bias")
    geometry_for(problem)
    return problem


def _layout(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Layout:
    """The layout of PyTorch's own output, on which a later `.view()` may rely."""
    if input.dim() == 3:
        return "channels_first"
    try:
        backend = torch._C._select_conv_backend(input, weight, bias, *geometry)
    except (RuntimeError, TypeError):
        raise Unavailable("invalid arguments") from None
    chosen = torch._C._conv_determine_backend_memory_format(input, weight, backend)
    return "channels_first" if chosen == torch.contiguous_format else "channels_last"


def is_dense(tensor: Tensor) -> bool:
    """Whether some order of the axes leaves neither gaps nor repeats."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def needed_ops(input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Op]:
    """The ops that this call and its backward pass will run."""
    data, parameters = input.requires_grad, [t for t in (weight, bias) if t is not None]
    if torch.is_grad_enabled():
        filter = weight.requires_grad
    elif torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        data = filter = False
    else:
        # The first pass of a reentrant checkpoint, which hides what the second will need.
        data, filter = True, all(t.requires_grad or type(t) is Tensor for t in parameters)
    wanted: dict[Op, bool] = {"forward": True, "backward_data": data, "backward_filter": filter}
    return [op for op, needed in wanted.items() if needed]


def with_op(problem: Problem, op: Op) -> Problem:
    return problem.model_copy(update={"op": op})
