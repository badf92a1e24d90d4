"""What an answer is worth inside this job: against its PyTorch, its flags and its host."""

from collections.abc import Callable
from time import perf_counter

import torch
from torch import Tensor

from convkernels.devices.base import Device, Timing
from convkernels.problem import Problem
from convkernels.vocabulary import OPS
from convtune.torch.calls import with_op
from convtune.torch.layer import Counts, Layer
from convtune.torch.plans import Entry
from convtune.torch.replay import Replay
from convtune.torch.router import Router
from convtune.torch.trial import Run, Trial, on_stream_zero, pytorch_op

# A race repeats one call, so all its code is in the caches. Amid a step PyTorch's code still is,
# since every layer runs it, but ours takes about twice as long.
COLD_FACTOR = 2


def audition(
    entry: Entry, replay: Replay, device: Device, place: torch.device, timed: bool
) -> Entry:
    """Check the plan against PyTorch and, if `timed`, put this job's times in the entry."""
    problem = replay.problem
    timings: list[Timing] = []

    def hear() -> None:
        with on_stream_zero(place):
            trial = Trial(problem, device, place)
            runs: list[Run] = [trial.checked(replay), trial.pytorch]
            if timed and problem.bias and problem.op != "backward_data":
                runs.append(trial.pytorch_without_bias())
            timings.extend(trial.race(runs) if timed else ())

    if problem.op == "forward":
        hear()
    else:
        _on_autograds_thread(hear, place)
    if not timed:
        return entry
    ours, theirs, *bare = timings
    # On the CPU the host's time is the op's own, and the gain has counted each side's once.
    counted_us = theirs.host_us if place.type == "cuda" else ours.host_us
    figures = {
        "time_us": ours.device_us,
        "pytorch_us": theirs.device_us,
        "pytorch_without_bias_us": bare[0].device_us if bare else None,
        "host_added_us": COLD_FACTOR * ours.host_us - counted_us,
    }
    return entry.model_copy(update={name: us and round(us, 2) for name, us in figures.items()})


def _on_autograds_thread(work: Callable[[], None], place: torch.device) -> None:
    """PyTorch keeps what `cudnn.benchmark` found by thread, and would search again in the step."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device=place, requires_grad=True)
        leaf.register_hook(lambda _: work())  # type: ignore[no-untyped-call]
        leaf.clone().backward()  # type: ignore[no-untyped-call]


def measure_overhead_us() -> float:
    """What the router and a Python autograd node add to a layer, forward and backward.

    Both sides run PyTorch's convolution on one number on the CPU, so only the path differs. Ours
    makes the three calls that plans are timed against, which cost more than the two of a step.
    """
    depth, arguments = 32, (1, 0, 1, False, 0, 1)
    problem = Problem.parse({"input": (1, 1, 1), "filter": (1, 1, 1)})
    runs = {op: pytorch_op(with_op(problem, op), bias=False) for op in OPS}
    layer = Layer(problem, runs, Counts(), reproducible=True)
    router = Router(torch.device("cpu"), [layer], Counts(), known=[problem.key])

    def seconds(convolve: Callable[[Tensor, Tensor], Tensor]) -> float:
        weight = torch.ones(1, 1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        output = weight
        start = perf_counter()
        for _ in range(depth):
            output = convolve(output, weight)
        torch.autograd.grad(output, weight, weight.detach())
        return perf_counter() - start

    def routed(input: Tensor, weight: Tensor) -> Tensor:
        output = router.convolve(input, weight, None, arguments)
        return torch.conv1d(input, weight) if output is None else output

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        ours, theirs = zip(
            *[(seconds(routed), seconds(torch.conv1d)) for _ in range(8)], strict=True
        )
    return round(COLD_FACTOR * max(min(ours) - min(theirs), 0) / depth * 1e6, 1)
