"""Slack: how much more the host could do in an eager step before the GPU had to wait for it."""

from statistics import median
from time import perf_counter

import torch
from torch import nn

from convtune.torch.trace import rehearsing

# The first also refills the allocator, which the search of `cudnn.benchmark` empties.
PASSES = 4
# On the host and on the GPU alike, a training step is about this many forward passes.
PASSES_IN_A_STEP = 3
# The loss, the optimizer and the rest of a loop cost the host more than they cost the GPU.
MARGIN = 0.1
# Any step spares this share of its host time: it gets the GPU's gain whenever it reads a result.
LEAST = 0.01


def measure_slack_us(model: nn.Module, example: object, place: torch.device, trains: bool) -> float:
    """From how far the GPU is behind when PyTorch's own forward pass returns."""
    synchronize, spare_s = torch.get_device_module(place).synchronize, []
    for _ in range(PASSES):
        with rehearsing(model, example, place) as run:
            synchronize(place)
            start = perf_counter()
            run()
            returned = perf_counter()
            synchronize(place)
            host_s, behind_s = returned - start, perf_counter() - returned
            spare_s.append(max(behind_s - MARGIN * host_s, LEAST * host_s))
    return round(median(spare_s[1:]) * (PASSES_IN_A_STEP if trains else 1) * 1e6)
