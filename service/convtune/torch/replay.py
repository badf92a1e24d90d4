"""Replay: a plan that runs on PyTorch's tensors, allocator and current stream.

This is the inner loop of a training step, where a microsecond of Python counts. So it calls the
bindings that Inductor's generated code calls, not their public wrappers.
"""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from convkernels.errors import ConvtuneError
from convkernels.form import roles
from convkernels.plan import Plan
from convkernels.problem import Problem
from convtune.torch.calls import DTYPES, PLAIN, memory_format
from convtune.torch.guards import Guard, bindings, guard_like, never

_UNIT, _BYTES = (1,), torch.uint8
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class _Thread(threading.local):
    gpu = -1


_thread = _Thread()


class Mismatch(ConvtuneError):
    """A tensor is not the problem's. Hooks on saved tensors can hand the backward pass anything."""


class Replay:
    """One op of one layer.

    Like PyTorch's convolution, it copies a tensor that is not in the layout. It raises ValueError
    for a misaligned one, and Mismatch for one of another shape, dtype or device.
    """

    def __init__(self, problem: Problem, plan: Plan, device: torch.device) -> None:
        self.problem = problem
        self.workspace_bytes = plan.workspace_bytes
        self.run: Callable[..., Any] = getattr(self, f"_{problem.op}")
        """Takes (input, weight, bias) or (grad_output, input, weight). The filter gradient comes
        paired with the bias gradient or None."""
        self._plan, self._device = plan.run, device
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = getattr(bindings, f"_empty_strided_{device.type}")
        self._format, self._dtype = memory_format(problem), DTYPES[problem.dtype]
        self._shapes = [shape for shape, _ in problem.inputs.values()]
        self._first, self._second = [roles(problem)[name] for name in problem.inputs][:2]
        name, (self._shape, _) = next(iter(problem.outputs.items()))
        self._result = roles(problem)[name]
        self._strides = torch.empty(self._shape, device="meta", memory_format=self._format).stride()
        self._for_filter = problem.op == "backward_filter"
        self._bias_shape = problem.output[1:2] if problem.bias and self._for_filter else None
        self._is_ready: Guard = never

    def _forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if bias is None:
            if not self._is_ready(input, weight):
                input, weight = self._made_ready(input, weight)
        elif not self._is_ready(input, weight, bias):
            input, weight, bias = self._made_ready(input, weight, bias)
        return self._launch(input, weight, bias, self._strides)

    def _backward_data(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> Any:
        if not self._is_ready(grad_output, weight):
            grad_output, weight = self._made_ready(grad_output, weight)
        return self._launch(grad_output, weight, None, self._strides)

    def _backward_filter(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> Any:
        if not self._is_ready(input, grad_output):
            input, grad_output = self._made_ready(input, grad_output)
        # DDP's buckets compare even the strides of axes of size 1 with the parameter's.
        strides = weight.stride()
        if strides != self._strides and not (
            weight.shape == self._shape and weight.is_contiguous(memory_format=self._format)
        ):
            strides = self._strides
        return self._launch(input, grad_output, None, strides)

    def _made_ready(self, *tensors: Tensor) -> list[Tensor]:
        """The plan's inputs in its layout. The next ones that come like this are not looked at."""
        ready = []
        for tensor, shape in zip(tensors, self._shapes, strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, self._dtype, self._device):
                raise Mismatch
            if type(tensor) not in PLAIN or tensor._is_zerotensor() or tensor.is_neg():
                raise Mismatch  # Its memory need not hold its values.
            layout = self._format if len(shape) > 1 else torch.contiguous_format
            ready.append(tensor.contiguous(memory_format=layout))
        self._is_ready = guard_like(*ready)
        return ready

    def _launch(self, first: Tensor, second: Tensor, bias: Tensor | None, strides: Any) -> Any:
        gpu, stream = self._gpu, 0
        if gpu is not None:
            if _current_gpu() != gpu:
                with torch.cuda.device(gpu):
                    return self._launch(first, second, bias, strides)
            if _thread.gpu != gpu:
                # Autograd's thread has no CUDA context until the runtime has been called on it.
                import_module("cupy").cuda.runtime.setDevice(gpu)
                _thread.gpu = gpu
            stream = _current_stream(gpu)
        result: Tensor = self._empty(self._shape, strides, self._dtype)
        pointers: dict[str, int] = {
            self._first: first.data_ptr(),
            self._second: second.data_ptr(),
            self._result: result.data_ptr(),
        }
        if bias is not None:
            pointers["bias"] = bias.data_ptr()
        elif self._bias_shape:
            bias = self._empty(self._bias_shape, _UNIT, self._dtype)
            pointers["grad_bias"] = bias.data_ptr()
        if size := self.workspace_bytes:
            workspace = self._empty((size,), _UNIT, _BYTES)
            self._plan(pointers, workspace.data_ptr(), size, stream)
        else:
            self._plan(pointers, 0, 0, stream)
        return (result, bias) if self._for_filter else result
