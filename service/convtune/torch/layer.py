"""Layer: a convolution and its gradients, each op run by a plan or else by PyTorch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune.torch.calls import DTYPES, deterministic, geometry_for, memory_format, tf32_allowed
from convtune.torch.replay import Mismatch

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_convolution_backward = torch.ops.aten.convolution_backward.default


class Counts:
    """Ops that ran on a plan, and the reasons of calls that could not."""

    def __init__(self) -> None:
        self.replayed = 0
        self.fallbacks: Counter[str] = Counter()


class Layer:
    """`runs` are `Replay.run` or stand in for it. With `reproducible`, they may run under
    PyTorch's determinism flag."""

    def __init__(
        self,
        problem: Problem,
        runs: Mapping[Op, Callable[..., Any]],
        counts: Counts,
        reproducible: bool = False,
    ) -> None:
        self.problem = problem
        self.ops = frozenset(runs)
        self.geometry = geometry_for(problem)
        self._forward = runs.get("forward")
        self._data, self._filter = runs.get("backward_data"), runs.get("backward_filter")
        self._counts, self._reproducible = counts, reproducible
        self.format, self.dtype = memory_format(problem), DTYPES[problem.dtype]
        self._tf32 = problem.compute == "tf32"
        self._bias_shape = problem.output[1:2] if problem.bias else None

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._forward:
            try:
                self._check_flags(input)
                output: Tensor = self._forward(input, weight, bias)
                self._counts.replayed += 1
                return output
            except Exception as error:
                self._counts.fallbacks[_reason(error)] += 1
        return torch.convolution(input, weight, bias, *self.geometry)

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        weight: Tensor,
        wanted: Sequence[bool],
        create_graph: bool,
    ) -> Gradients:
        data, filter, bias = wanted[:3]
        grad_input = grad_weight = grad_bias = None
        if create_graph:
            self._counts.fallbacks["double backward"] += 1
        elif (data and self._data) or (filter and self._filter):
            if data and filter:  # Each op would make this copy again.
                grad_output = grad_output.contiguous(memory_format=self.format)
            try:
                self._check_flags(input)
                if data and self._data:
                    grad_input, data = self._data(grad_output, input, weight), False
                    self._counts.replayed += 1
                if filter and self._filter:
                    grad_weight, of_bias = self._filter(grad_output, input, weight)
                    grad_bias, filter, bias = of_bias if bias else None, False, False
                    self._counts.replayed += 1
            except Exception as error:
                left = bool(data and self._data) + bool(filter and self._filter)
                self._counts.fallbacks[_reason(error)] += left
        if data or filter or bias:
            rest = _convolution_backward(
                grad_output, input, weight, self._bias_shape, *self.geometry, (data, filter, bias)
            )
            grad_input = rest[0] if data else grad_input
            grad_weight = rest[1] if filter else grad_weight
            grad_bias = rest[2] if bias else grad_bias
        return grad_input, grad_weight, grad_bias

    def _check_flags(self, input: Tensor) -> None:
        """PyTorch reads them at each op, and they may change between forward and backward."""
        if not self._reproducible and deterministic():
            raise _Forbidden("determinism was turned on after accelerate")
        if self._tf32 and not tf32_allowed(input.device.type):
            raise _Forbidden("TF32 was turned off")


class _Forbidden(Exception):
    """PyTorch's flags rule the plan out."""


def _reason(error: Exception) -> str:
    if isinstance(error, _Forbidden):
        return str(error)
    if isinstance(error, ValueError) and "aligned" in str(error):
        return "misaligned view"
    if isinstance(error, Mismatch):
        return "a tensor changed its shape, dtype or device"
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    # Without its figures, so that the reasons stay few.
    words = "".join(char for char in str(error).partition("\n")[0] if not char.isdigit())
    return f"the plan failed: {words:.100}"


class _Convolution(torch.autograd.Function):
    """Saves what PyTorch's convolution saves, so that a checkpoint may recompute with either.

    It makes autocast's copies of the weight and bias itself, which spares each a node of its own.
    Autograd converts a gradient to its tensor's dtype anyway.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer
    ) -> Tensor:
        source, dtype = None, layer.dtype
        if weight.dtype is not dtype:
            source, weight = weight, weight.to(dtype=dtype)
        ctx.own = layer, source
        if bias is not None and bias.dtype is not dtype:
            bias = bias.to(dtype=dtype)
        ctx.save_for_backward(input, weight)
        return layer.forward(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (layer, source), (input, weight) = ctx.own, ctx.saved_tensors
        backward, create_graph = layer.backward, is_grad_enabled()
        if create_graph and source is not None:
            weight = weight + (source - source.detach()).to(weight.dtype)  # The missing node.
        if is_dynamo_compiling():  # Compiled autograd would free tensors whose address is in use.
            backward = torch.compiler.disable(backward)  # type: ignore[no-untyped-call]
        return *backward(grad_output, input, weight, ctx.needs_input_grad, create_graph), None


# Skips the Python half of `Function.apply`, which serves functorch: that never gets here.
differentiable: Callable[[Tensor, Tensor, Tensor | None, Layer], Tensor]
differentiable = super(torch.autograd.Function, _Convolution).apply
