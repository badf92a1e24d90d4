"""Small models, and a step to compare them by. Tests share shapes, so each is tuned once."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional

from convtune.torch import accelerate

FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}


class Functional(nn.Module):
    """A convolution with a computed filter, beside a stock one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 1, 3, 3) / 3)
        self.mix = nn.Conv2d(8, 8, 1, bias=False)

    def forward(self, image, gain=2.0):
        return self.mix(functional.conv2d(image, self.weight * gain, padding=[1], groups=8))


def network():
    """Four convolutions and 11 ops: the first needs no data gradient."""
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        Functional(),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
    )


def single():
    """The network's first layer."""
    return nn.Sequential(nn.Conv2d(4, 8, 3, stride=2, padding=1))


def image(place="cpu", layout="first", batch=2):
    return torch.randn(batch, 4, 12, 12, device=place).contiguous(memory_format=FORMATS[layout])


def twins(build, url, place="cpu", layout="first", example=None, **options):
    """An accelerated model, a plain copy of it, the input and the report."""
    plain = build().to(place, memory_format=FORMATS[layout])
    model, example = deepcopy(plain), image(place, layout) if example is None else example
    return model, plain, example, accelerate(model, example, url, **{"mode": "always", **options})


def step(model, example, run=None):
    """The output and every gradient."""
    model.zero_grad()
    output = (model if run is None else run)(example)
    with torch.autocast(output.device.type, enabled=False):
        output.float().sin().sum().backward()
    return [output.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_same(ours, theirs, tolerance=1e-4):
    scale = max(float(tensor.abs().max()) for tensor in theirs)
    for own, other in zip(ours, theirs, strict=True):
        atol = tolerance * max(float(other.abs().max()), 0.05 * scale)
        # The stride of an axis of size 1 means nothing.
        torch.testing.assert_close(
            own.squeeze(), other.squeeze(), atol=atol, rtol=0, check_stride=True
        )
        assert own.shape == other.shape
