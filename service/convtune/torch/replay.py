"""Replay: a plan that runs on PyTorch's tensors, allocator and current stream.

This is the inner loop of a training step, where a microsecond of Python counts. So it calls the
bindings that Inductor's generated code calls, not their public wrappers, and few Python functions.
"""

import threading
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
        self._plan, self._device = plan.run, device
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = getattr(bindings, f"_empty_strided_{device.type}")
        self._format, self._dtype = memory_format(problem), DTYPES[problem.dtype]
        self._shapes = [shape for shape, _ in problem.inputs.values()]
        self._first, self._second = [roles(problem)[name] for name in problem.inputs][:2]
        name, (self._shape, _) = next(iter(problem.outputs.items()))
        self._result = roles(problem)[name]
        self._strides = torch.empty(self._shape, device="meta", memory_format=self._format).stride()
        self._op = problem.op
        for_bias = problem.bias and problem.op == "backward_filter"
        self._bias_shape = problem.output[1:2] if for_bias else None
        self._is_ready: Guard = never

    def run(self, first: Tensor, second: Tensor, third: Any) -> Any:
        """Takes (input, weight, bias) or (grad_output, input, weight). The filter gradient comes
        paired with the bias gradient or None."""
        gpu, stream = self._gpu, 0
        if gpu is not None:
            if _current_gpu() != gpu:
                with torch.cuda.device(gpu):
                    return self.run(first, second, third)
            if _thread.gpu != gpu:
                # Autograd's thread has no CUDA context until the runtime has been called on it.
                import_module("cupy").cuda.runtime.setDevice(gpu)
                _thread.gpu = gpu
            stream = _current_stream(gpu)

        op, strides, tensors = self._op, self._strides, [first, second]
        if op == "backward_data":
            tensors[1] = third
        elif op == "backward_filter":
            tensors.reverse()
            # DDP's buckets compare even the strides of axes of size 1 with the parameter's.
            own = third.stride()
            if own != strides and self._is_like_the_result(third):
                strides = own
        elif third is not None:
            tensors.append(third)
        if not self._is_ready(*tensors):
            tensors = self._made_ready(*tensors)

        empty, grad_bias = self._empty, None
        result = empty(self._shape, strides, self._dtype)
        pointers: dict[str, int] = {
            self._first: tensors[0].data_ptr(),
            self._second: tensors[1].data_ptr(),
            self._result: result.data_ptr(),
        }
        if len(tensors) > 2:
            pointers["bias"] = tensors[2].data_ptr()
        elif self._bias_shape:
            grad_bias = empty(self._bias_shape, _UNIT, self._dtype)
            pointers["grad_bias"] = grad_bias.data_ptr()
        if size := self.workspace_bytes:
            workspace = empty((size,), _UNIT, _BYTES)
            self._plan(pointers, workspace.data_ptr(), size, stream)
        else:
            self._plan(pointers, 0, 0, stream)
        return (result, grad_bias) if op == "backward_filter" else result

    def _is_like_the_result(self, weight: Tensor) -> bool:
        return weight.shape == self._shape and weight.is_contiguous(memory_format=self._format)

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
