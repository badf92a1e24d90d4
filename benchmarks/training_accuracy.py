"""How close the two sides of benchmarks/training.py come to a float64 run."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional
from training_models import Task


def outputs_and_gradients(job: Task, exact: bool) -> list[Tensor]:
    """From one pass without randomness. The exact one goes in halves where batch norm allows it,
    since float64 takes four times the memory."""
    model = deepcopy(job.model).double() if exact else job.model
    model.zero_grad()
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.eval()
    coupled = any(isinstance(m, nn.BatchNorm2d | nn.BatchNorm3d) for m in model.modules())
    parts, outputs = 2 if exact and not coupled else 1, []
    with torch.backends.cudnn.flags(enabled=True, benchmark=not exact):
        for input, labels in zip(job.input.chunk(parts), job.labels.chunk(parts), strict=True):
            with job.autocast():
                output = model(input.double() if exact else input)
                loss = functional.cross_entropy(output, labels) / parts
            loss.backward()  # type: ignore[no-untyped-call]
            outputs.append(output.detach())
    job.model.train()
    return [torch.cat(outputs), *(p.grad for p in model.parameters() if p.grad is not None)]


def accuracy(plain: Task, ours: Task) -> dict[str, float]:
    """Our distance from a float64 run over PyTorch's, in the Euclidean norm."""
    exact = outputs_and_gradients(plain, exact=True)

    def errors(job: Task) -> Tensor:
        pairs = zip(outputs_and_gradients(job, exact=False), exact, strict=True)
        return torch.stack([(own.double() - true).norm() for own, true in pairs])

    theirs, own = errors(plain), errors(ours)
    each = (own[1:] / theirs[1:]).nan_to_num(1.0)
    # A few numbers' errors are mostly chance, which favours either side as often.
    large = each[[gradient.numel() >= 1000 for gradient in exact[1:]]]
    return {
        "output": float(own[0] / theirs[0]),
        "gradients": float(own[1:].norm() / theirs[1:].norm()),
        "median_parameter": float(each.median()),
        "best_parameter": float(each.min()),
        "worst_parameter": float(each.max()),
        "size_of_worst": exact[1 + int(each.argmax())].numel(),
        "worst_of_1000_values_or_more": float(large.max()),
    }
