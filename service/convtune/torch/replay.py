"""Replay: a plan that runs on PyTorch's tensors, allocator and current stream.

This is the inner loop of a training step, where a microsecond of Python counts. So it calls the
bindings that Inductor's generated code calls, not their public wrappers, and few Python functions.
Plain loops beat `map` and its like here, whose machine code is not in the caches amid a step.
"""

import threading
from collections.abc import Mapping, Sequence
from importlib import import_module
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from convkernels.devices.base import Device
from convkernels.errors import ConvtuneError
from convkernels.problem import Problem
from convkernels.result import Description
from convkernels.view import ALIGNMENT
from convkernels.vocabulary import Dtype, Op
from convtune.runtime import replayable
from convtune.torch.calls import DTYPES, PLAIN, format_for, memory_format
from convtune.torch.guards import Guard, bindings, guard_like, never
from convtune.torch.passes import lower_pass

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A shape, strides and a dtype."""

_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class _Thread(threading.local):
    gpu = -1


_thread = _Thread()


class Mismatch(ConvtuneError):
    """A tensor is not the problem's. Hooks on saved tensors can hand the backward pass anything."""


class Misaligned(ConvtuneError):
    """A tensor does not start where the plan's wide loads need it to."""


class Replay:
    """A pass of one layer: see `lower_pass`. Build it while its GPU is the current one.

    Like PyTorch's convolution, it copies a tensor that is not in the layout.
    """

    def __init__(
        self,
        layer: Problem,
        answers: Mapping[Op, Description],
        device: Device,
        place: torch.device,
        casts: bool = False,
    ) -> None:
        variants = {op: replayable(answer, device.target) for op, answer in answers.items()}
        whole = lower_pass(layer, variants, device.target, casts)
        self.workspace_bytes, self._read = whole.program.workspace_bytes, whole.read
        self._start = device.load(whole.program, [*whole.given, *whole.made]).start
        self._place, self._gpu = place, place.index if place.type == "cuda" else None
        self._empty = getattr(bindings, f"_empty_strided_{place.type}")
        self._format = memory_format(layer)
        self._given, self._made = (
            {v.buffer: self._allocation(whole.shapes[v.buffer], v.dtype) for v in views}
            for views in (whole.given, whole.made)
        )
        if self.workspace_bytes:
            self._made["workspace"] = (self.workspace_bytes,), (1,), torch.uint8
        names = list(self._made)
        self._pick = itemgetter(*(names.index(n) if n in names else -1 for n in whole.returns))
        self._last: tuple[Guard, list[Allocation]] = never, []

    def run(self, first: Tensor, second: Tensor, third: Tensor | None) -> Any:
        """From (input, weight, bias) to (output, cast weight), or from (grad_output, input, weight)
        to the three gradients. What it does not make is None. Raises Mismatch and Misaligned."""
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

        tensors: Sequence[Tensor] = (first, second) if third is None else (first, second, third)
        is_ready, allocations = self._last
        if not is_ready(*tensors):
            tensors, allocations = self._made_ready(tensors)
        addresses, results = [], []
        for tensor in tensors:
            addresses.append(address := tensor.data_ptr())
            if address % ALIGNMENT:
                raise Misaligned
        for shape, strides, dtype in allocations:
            results.append(result := self._empty(shape, strides, dtype))
            addresses.append(result.data_ptr())
        self._start(addresses, stream)
        results.append(None)
        return self._pick(results)

    def _made_ready(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Allocation]]:
        """The plan's inputs in its layout. The next ones that come like this are not looked at."""
        ready = {}
        for tensor, (name, (shape, _, dtype)) in zip(tensors, self._given.items(), strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self._place):
                raise Mismatch
            if type(tensor) not in PLAIN or tensor._is_zerotensor() or tensor.is_neg():
                raise Mismatch  # Its memory need not hold its values.
            needs_layout = name in self._read
            layout = format_for(shape, self._format)
            ready[name] = tensor.contiguous(memory_format=layout) if needs_layout else tensor
        made, weight = dict(self._made), ready["filter"]
        if weight.is_contiguous(memory_format=self._format):
            # DDP's buckets compare even the strides of axes of size 1 with the parameter's.
            for name in made.keys() & {"cast_filter", "grad_filter"}:
                made[name] = tuple(weight.shape), weight.stride(), made[name][2]
        allocations = list(made.values())
        self._last = guard_like(*ready.values()), allocations
        return list(ready.values()), allocations

    def _allocation(self, shape: tuple[int, ...], dtype: Dtype) -> Allocation:
        layout = format_for(shape, self._format)
        strides = torch.empty(shape, device="meta", memory_format=layout).stride()
        return shape, strides, DTYPES[dtype]
