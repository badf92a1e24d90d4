"""Trial: plans beside PyTorch's own convolution, on the same tensors and by the same clock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from convkernels.devices.base import Device, Timing, shuffled
from convkernels.errors import ConvtuneError
from convkernels.problem import Problem
from convtune.torch.calls import DTYPES, format_for, geometry_for, memory_format
from convtune.torch.replay import Replay

Run = Callable[[], Any]

MIN_RUNS, MAX_RUNS = 3, 25
TIME_FOR_EACH_US = 10_000
# Of the largest value. Both sides round, and some of PyTorch's engines round partial sums too. The
# worker's check against float64 is the strict one: this one finds a plan that replays differently.
_TOLERANCES = {"bfloat16": 2**-5, "float16": 2**-7, "tf32": 2**-7, "float32": 2**-10}


class Disagreement(ConvtuneError):
    """A plan's result is not PyTorch's."""


@contextmanager
def on_stream_zero(place: torch.device) -> Iterator[None]:
    """`Device.time` watches stream 0, and a trial's tensors already have their dtype."""
    with ExitStack() as stack, torch.no_grad(), torch.autocast(place.type, enabled=False):
        if place.type == "cuda":
            stack.enter_context(torch.cuda.device(place))
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(place)))
        yield


class Trial:
    """Use it inside `on_stream_zero`. Raises Unavailable for a problem that PyTorch lacks."""

    def __init__(self, problem: Problem, device: Device, place: torch.device) -> None:
        self.problem, self._device = problem, device
        pytorch = _pytorch_op(problem, bool(problem.bias))
        generator = torch.Generator(place).manual_seed(0)
        dtype, layout = DTYPES[problem.dtype], memory_format(problem)

        def random(shape: Sequence[int], scale: float = 1.0) -> Tensor:
            order = format_for(shape, layout)
            tensor = torch.empty(shape, dtype=dtype, device=place, memory_format=order)
            # Filling in memory order is several times faster.
            tensor.as_strided([tensor.numel()], [1]).normal_(0, scale, generator=generator)
            return tensor

        input = random(problem.input)
        weight = random(problem.filter, prod(problem.filter[1:]) ** -0.5)
        if problem.op == "forward":
            self._tensors = input, weight, random(problem.output[1:2]) if problem.bias else None
        else:
            self._tensors = random(problem.output, 0.25), input, weight
        self.pytorch = partial(pytorch, *self._tensors)
        device.synchronize()
        start = perf_counter()
        self._expected = _tensors(self.pytorch())
        device.synchronize()
        self.search_s = perf_counter() - start
        """PyTorch's first call, in which `cudnn.benchmark` searches."""

    def pytorch_without_bias(self) -> Run:
        run = partial(_pytorch_op(self.problem, bias=False), *self._tensors)
        run()
        return run

    def checked(self, replay: Replay) -> Run:
        """Raises Disagreement."""
        run = partial(replay.run, *self._tensors)
        precision = self.problem.compute if self.problem.compute != "float32" else None
        tolerance = max(_TOLERANCES[name] for name in (self.problem.dtype, precision) if name)
        for ours, theirs in zip(_tensors(run()), self._expected, strict=True):
            difference, largest = _largest(ours.sub_(theirs)), _largest(theirs)
            if not difference <= tolerance * largest:
                raise Disagreement(
                    f"differs from PyTorch by {difference:.3g} in values up to {largest:.3g}"
                )
        return run

    def race(self, runs: Sequence[Run]) -> list[Timing]:
        """The median of interleaved runs, with fewer repeats of the slow."""
        timings: list[list[Timing]] = [[] for _ in runs]
        for _ in range(MAX_RUNS):
            for run, taken in shuffled([*zip(runs, timings, strict=True)]):
                if len(taken) < MIN_RUNS or sum(t.device_us for t in taken) < TIME_FOR_EACH_US:
                    taken.append(self._device.time(run))
        return [Timing(*map(median, zip(*taken, strict=True))) for taken in timings]


def _pytorch_op(problem: Problem, bias: bool) -> Callable[..., Any]:
    """PyTorch's own op, which takes and returns what `Replay.run` does."""
    aten, geometry, op = torch.ops.aten, geometry_for(problem), problem.op
    convolve, differentiate = aten.convolution.default, aten.convolution_backward.default
    sizes, data = problem.output[1:2] if bias else None, op == "backward_data"
    mask = [data, not data, bias and not data]

    def forward(input: Tensor, weight: Tensor, values: Tensor | None) -> Any:
        return convolve(input, weight, values if bias else None, *geometry), None

    def backward(*tensors: Tensor) -> Any:
        # Some backends also return gradients that the mask leaves out.
        gradients = differentiate(*tensors, sizes, *geometry, mask)
        return [each if wanted else None for each, wanted in zip(gradients, mask, strict=True)]

    return forward if op == "forward" else backward


def _tensors(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in results if tensor is not None]


def _largest(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, float("inf")))
