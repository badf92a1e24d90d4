"""What an answer is worth inside this job: against its PyTorch, its flags and its host."""

from collections.abc import Callable
from time import perf_counter

import torch
from torch import Tensor

from convkernels.devices.base import Device
from convkernels.problem import Problem
from convtune.torch.layer import Counts, Layer
from convtune.torch.plans import Entry
from convtune.torch.replay import Replay
from convtune.torch.router import Router
from convtune.torch.trial import Trial, on_stream_zero


def audition(
    entry: Entry, replay: Replay, device: Device, place: torch.device, timed: bool
) -> Entry:
    """Check the plan against PyTorch and, if `timed`, put this job's times in the entry."""
    with on_stream_zero(place):
        trial = Trial(replay.problem, device, place)
        runs = [trial.checked(replay), trial.pytorch]
        if not timed:
            return entry
        if replay.problem.bias and replay.problem.op != "backward_data":
            runs.append(trial.pytorch_without_bias())
        ours, theirs, *bare = trial.race(runs)
    figures = {
        "time_us": ours.device_us,
        "pytorch_us": theirs.device_us,
        "pytorch_without_bias_us": bare[0].device_us if bare else None,
        # On the CPU the host's time is the op's own, which is counted already.
        "host_added_us": ours.host_us - theirs.host_us if place.type == "cuda" else 0.0,
    }
    return entry.model_copy(update={name: us and round(us, 2) for name, us in figures.items()})


def measure_overhead_us() -> float:
    """What the router and a Python autograd node add to a layer, forward and backward.

    Both sides run PyTorch's convolution on one number on the CPU, so only the path differs.
    """
    depth, arguments = 32, (1, 0, 1, False, 0, 1)
    problem = Problem.parse({"input": (1, 1, 1), "filter": (1, 1, 1)})
    layer = Layer(problem, {}, Counts())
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
    return round(max(min(ours) - min(theirs), 0) / depth * 1e6, 1)
