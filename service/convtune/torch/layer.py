"""Layer: a convolution and its gradients, each op run by a plan or else by PyTorch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune.torch.calls import DTYPES, deterministic, geometry_for, memory_format, tf32_allowed
from convtune.torch.replay import Misaligned, Mismatch

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
Run = Callable[..., Any]
"""`Replay.run`, or what stands in for it."""

_convolution_backward = torch.ops.aten.convolution_backward.default


class Counts:
    """Ops that ran on a plan, and the reasons of calls that could not."""

    def __init__(self) -> None:
        self.replayed = 0
        self.fallbacks: Counter[str] = Counter()


class Shortcuts(NamedTuple):
    """Runs that each do a whole pass of a step, at a fraction of the host's time for its parts.

    Whatever they cannot take goes the long way, which also counts the fault.
    """

    forward: Run | None = None
    backward: Run | None = None
    """It makes every gradient that the layer has a plan for."""
    casts: bool = False
    """Whether they are for parameters in float32 under autocast."""


_NO_SHORTCUTS = Shortcuts()


class Layer:
    """With `reproducible`, its runs are allowed under PyTorch's determinism flag."""

    def __init__(
        self,
        problem: Problem,
        runs: Mapping[Op, Run],
        counts: Counts,
        reproducible: bool = False,
        shortcuts: Shortcuts = _NO_SHORTCUTS,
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
        self._whole_forward, self._whole_backward, self.casts = shortcuts
        data, filter = bool(self._data), bool(self._filter)
        self._planned = data, filter, filter and bool(problem.bias), False
        self._gradient_ops = data + filter

    def forward_pass(
        self, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the weight as autocast would hand it to the convolution."""
        dtype = self.dtype
        if self._whole_forward and weight.dtype is not dtype:
            try:
                self._check_flags(input)
                results: tuple[Tensor, Tensor] = self._whole_forward(input, weight, bias)
                self._counts.replayed += 1
                return results
            except Exception:
                pass
        if weight.dtype is not dtype:
            weight = weight.to(dtype=dtype)
        if bias is not None and bias.dtype is not dtype:
            bias = bias.to(dtype=dtype)
        return self.forward(input, weight, bias), weight

    def backward_pass(
        self, grad_output: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool], cast: bool
    ) -> Gradients:
        """`cast` tells whether `weight` is a copy of the parameter in another dtype."""
        if self._whole_backward and wanted == self._planned and cast is self.casts:
            try:
                self._check_flags(input)
                gradients: Gradients = self._whole_backward(grad_output, input, weight)
                self._counts.replayed += self._gradient_ops
                return gradients
            except Exception:
                pass
        return self.backward(grad_output, input, weight, wanted, False)

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._forward:
            try:
                self._check_flags(input)
                output: Tensor = self._forward(input, weight, bias)[0]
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
                    grad_input, data = self._data(grad_output, input, weight)[0], False
                    self._counts.replayed += 1
                if filter and self._filter:
                    _, grad_weight, of_bias = self._filter(grad_output, input, weight)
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
    if isinstance(error, Misaligned):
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
        output, cast = layer.forward_pass(input, weight, bias)
        ctx.own = layer, None if cast is weight else weight
        ctx.save_for_backward(input, cast)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (layer, source), (input, weight) = ctx.own, ctx.saved_tensors
        backward, wanted, cast = layer.backward_pass, ctx.needs_input_grad, source is not None
        if is_grad_enabled():
            if cast:
                weight = weight + (source - source.detach()).to(weight.dtype)  # The missing node.
            return *layer.backward(grad_output, input, weight, wanted, True), None
        if is_dynamo_compiling():  # Compiled autograd would free tensors whose address is in use.
            backward = torch.compiler.disable(backward)  # type: ignore[no-untyped-call]
        return *backward(grad_output, input, weight, wanted, cast), None


# Skips the Python half of `Function.apply`, which serves functorch: that never gets here.
differentiable: Callable[[Tensor, Tensor, Tensor | None, Layer], Tensor]
differentiable = super(torch.autograd.Function, _Convolution).apply
