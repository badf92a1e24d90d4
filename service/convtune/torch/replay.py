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

from convkernels.form import roles
from convkernels.plan import Plan
from convkernels.problem import Problem
from convtune.torch.calls import DTYPES, memory_format

_guards: Any = torch._C._dynamo.guards


class _Thread(threading.local):
    gpu = -1


_thread = _Thread()


class Replay:
    """One op of one layer. Tensors must have the problem's shapes and dtype, and be on `device`.

    Like PyTorch's convolution, it copies a tensor that is not in the layout. It raises ValueError
    for a misaligned one.
    """

    def __init__(self, problem: Problem, plan: Plan, device: torch.device) -> None:
        self.problem = problem
        self.workspace_bytes = plan.workspace_bytes
        self.run: Callable[..., Any] = getattr(self, f"_{problem.op}")
        """Takes (input, weight, bias) or (grad_output, input, weight)."""
        self._plan = plan.run
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = getattr(_guards, f"_empty_strided_{device.type}")
        self._format, self._dtype = memory_format(problem), DTYPES[problem.dtype]
        self._first, self._second = [roles(problem)[name] for name in problem.inputs][:2]
        name, (self._shape, _) = next(iter(problem.outputs.items()))
        self._result = roles(problem)[name]
        self._strides = torch.empty(self._shape, device="meta", memory_format=self._format).stride()
        self._bias_shape = problem.output[1:2] if problem.bias else None

    def _forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            bias = bias.contiguous()
        return self._launch(input, weight, self._strides, "bias", bias)

    def _backward_data(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return self._launch(grad_output, weight, self._strides, "", None)

    def _backward_filter(
        self, grad_output: Tensor, input: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        # DDP's buckets compare even the strides of axes of size 1 with the parameter's.
        packed = weight.is_contiguous(memory_format=self._format)
        strides = weight.stride() if packed else self._strides
        grad_bias = None if self._bias_shape is None else weight.new_empty(self._bias_shape)
        return self._launch(input, grad_output, strides, "grad_bias", grad_bias), grad_bias

    def _launch(
        self, first: Tensor, second: Tensor, strides: Any, bias_role: str, bias: Tensor | None
    ) -> Tensor:
        gpu, stream = self._gpu, 0
        if gpu is not None:
            if torch._C._cuda_getDevice() != gpu:
                with torch.cuda.device(gpu):
                    return self._launch(first, second, strides, bias_role, bias)
            if _thread.gpu != gpu:
                # Autograd's thread has no CUDA context until the runtime has been called on it.
                import_module("cupy").cuda.runtime.setDevice(gpu)
                _thread.gpu = gpu
            stream = torch._C._cuda_getCurrentRawStream(gpu)
        first = first.contiguous(memory_format=self._format)
        second = second.contiguous(memory_format=self._format)
        result: Tensor = self._empty(self._shape, strides, self._dtype)
        pointers: dict[str, int] = {
            self._first: first.data_ptr(),
            self._second: second.data_ptr(),
            self._result: result.data_ptr(),
        }
        if bias is not None:
            pointers[bias_role] = bias.data_ptr()
        if size := self.workspace_bytes:
            workspace = self._empty((size,), (1,), torch.uint8)
            self._plan(pointers, workspace.data_ptr(), size, stream)
        else:
            self._plan(pointers, 0, 0, stream)
        return result
