"""How close the two sides of benchmarks/training.py come to a float64 run."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from training_models import Task

BATCH_NORMS = nn.BatchNorm2d, nn.BatchNorm3d
# A fresh deep network with batch norm is chaotic: bfloat16 gets its gradients wrong by over 100%,
# which would hide any fault of ours. With this bias few ReLUs sit at their kink.
CALMING_BIAS = 2.0
# In one batch, chance decides the error of a parameter that has few values.
BATCHES = 4


def outputs_and_gradients(job: Task, exact: bool, cudnn: bool = True) -> list[Tensor]:
    """From one pass without randomness. The exact one goes in halves where batch norm allows it,
    since float64 takes four times the memory."""
    model = deepcopy(job.model).double() if exact else job.model
    model.zero_grad()
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.eval()
    coupled = any(isinstance(m, BATCH_NORMS) for m in model.modules())
    parts, outputs = 2 if exact and not coupled else 1, []
    with torch.backends.cudnn.flags(enabled=cudnn, benchmark=not exact):
        for input, labels in zip(job.input.chunk(parts), job.labels.chunk(parts), strict=True):
            with job.autocast():
                output = model(input.double() if exact else input)
                loss = functional.cross_entropy(output, labels) / parts
            loss.backward()  # type: ignore[no-untyped-call]
            outputs.append(output.detach())
    job.model.train()
    return [torch.cat(outputs), *(p.grad for p in model.parameters() if p.grad is not None)]


def accuracy(plain: Task, other: Task, cudnn: bool = True) -> dict[str, Any]:
    """The other's distance from a float64 run over the plain one's, in the Euclidean norm.

    `cudnn` is whether the other may use it. Both models are changed.
    """
    for module in (*plain.model.modules(), *other.model.modules()):
        if isinstance(module, BATCH_NORMS):
            nn.init.constant_(module.bias, CALMING_BIAS)
    generator, distances = torch.Generator(plain.input.device).manual_seed(0), []
    for _ in range(BATCHES):
        input = torch.empty_like(plain.input).normal_(generator=generator)
        jobs = [job._replace(input=input) for job in (plain, other)]
        exact = outputs_and_gradients(jobs[0], exact=True)
        rows = [[true.norm() for true in exact]]
        for job, flag in zip(jobs, (True, cudnn), strict=True):
            pairs = zip(outputs_and_gradients(job, exact=False, cudnn=flag), exact, strict=True)
            rows.append([(found.double() - true).norm() for found, true in pairs])
        distances.append(torch.stack([torch.stack(row) for row in rows]))
    sizes, theirs, own = torch.stack(distances).norm(dim=0)
    each = (own[1:] / theirs[1:]).nan_to_num(1.0)
    names = [name for name, p in plain.model.named_parameters() if p.grad is not None]
    return {
        "output": float(own[0] / theirs[0]),
        "gradients": float(own[1:].norm() / theirs[1:].norm()),
        "median_parameter": float(each.median()),
        "best_parameter": float(each.min()),
        "worst_parameter": float(each.max()),
        "beyond_twice": [name for name, ratio in zip(names, each, strict=True) if ratio > 2],
        "pytorchs_median_relative_error": float((theirs[1:] / sizes[1:]).nanmedian()),
    }
