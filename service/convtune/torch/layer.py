"""Layer: a convolution and its gradients, each op run by a plan or else by PyTorch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        self.counts, self._reproducible = counts, reproducible
        self.format, self.dtype = memory_format(problem), DTYPES[problem.dtype]
        self._tf32 = problem.compute == "tf32"
        self._bias_shape = problem.output[1:2] if problem.bias else None
        self.whole_forward, self.whole_backward, self.casts = shortcuts
        data, filter = bool(self._data), bool(self._filter)
        self.planned = data, filter, filter and bool(problem.bias), False
        """Autograd's `needs_input_grad` when the plans make just the gradients that it wants."""
        self.gradient_ops = data + filter

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._forward:
            try:
                self.check_flags(input)
                output: Tensor = self._forward(input, weight, bias)[0]
                self.counts.replayed += 1
                return output
            except Exception as error:
                self.counts.fallbacks[_reason(error)] += 1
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
            self.counts.fallbacks["double backward"] += 1
        elif (data and self._data) or (filter and self._filter):
            if data and filter:  # Each op would make this copy again.
                grad_output = grad_output.contiguous(memory_format=self.format)
            try:
                self.check_flags(input)
                if data and self._data:
                    grad_input, data = self._data(grad_output, input, weight)[0], False
                    self.counts.replayed += 1
                if filter and self._filter:
                    _, grad_weight, of_bias = self._filter(grad_output, input, weight)
                    grad_bias, filter, bias = of_bias if bias else None, False, False
                    self.counts.replayed += 1
            except Exception as error:
                left = bool(data and self._data) + bool(filter and self._filter)
                self.counts.fallbacks[_reason(error)] += left
        if data or filter or bias:
            rest = _convolution_backward(
                grad_output, input, weight, self._bias_shape, *self.geometry, (data, filter, bias)
            )
            grad_input = rest[0] if data else grad_input
            grad_weight = rest[1] if filter else grad_weight
            grad_bias = rest[2] if bias else grad_bias
        return grad_input, grad_weight, grad_bias

    def check_flags(self, input: Tensor) -> None:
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
