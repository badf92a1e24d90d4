"""The networks of benchmarks/training.py, at the input shapes of the shipped workloads."""

from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

INPUTS = {
    "mednext": (2, 1, 128, 128, 128),
    "regnet_y_1_6gf": (64, 3, 224, 224),
    "convnext_tiny": (64, 3, 224, 224),
    "r3d_18": (16, 3, 16, 112, 112),
    "resnet50": (128, 3, 224, 224),
}


class Block(nn.Module):
    """A 5x5x5 depthwise layer and a pointwise bottleneck. It halves or doubles the resolution if
    it adds or drops channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.up = outputs < inputs
        kind, stride = nn.ConvTranspose3d if self.up else nn.Conv3d, 1 if inputs == outputs else 2
        self.branch = nn.Sequential(
            kind(inputs, inputs, 5, stride, padding=2, groups=inputs),
            nn.GroupNorm(inputs, inputs),
            nn.Conv3d(inputs, 2 * inputs, 1),
            nn.GELU(),
            nn.Conv3d(2 * inputs, outputs, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else kind(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        x = self.branch(x) + self.shortcut(x)
        return functional.pad(x, (1, 0) * 3) if self.up else x


class MedNeXt(nn.Module):
    """A U-Net with the convolutions of the shipped mednext_s_k5."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 14) -> None:
        super().__init__()

        def stage(width: int) -> nn.Module:
            return nn.Sequential(Block(width, width), Block(width, width))

        self.stem = nn.Conv3d(1, widths[0], 1)
        self.encoders = nn.ModuleList(map(stage, widths))
        self.downs = nn.ModuleList(Block(width, 2 * width) for width in widths)
        self.bottom = stage(2 * widths[-1])
        self.ups = nn.ModuleList(Block(2 * width, width) for width in reversed(widths))
        self.decoders = nn.ModuleList(map(stage, reversed(widths)))
        self.head = nn.ConvTranspose3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.bottom(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(up(x) + skips.pop())
        output: Tensor = self.head(x)
        return output


class Task(NamedTuple):
    model: nn.Module
    input: Tensor
    labels: Tensor

    def autocast(self) -> torch.autocast:
        """Without its cache, which CUDA graphs forbid and a weight used once never hits."""
        return torch.autocast(self.input.device.type, torch.bfloat16, cache_enabled=False)


def import_models(names: Iterable[str]) -> None:
    """torchvision takes seconds to import, which can pass while something else starts."""
    if set(names) - {"mednext"}:
        import_module("torchvision.models")


def task(name: str, place: torch.device, small: bool) -> Task:
    """The same weights and batch each time, channels-last. `small` only shows that all runs."""
    torch.manual_seed(0)
    shape = INPUTS[name]
    if small:
        shape = (2, shape[1], *(min(size, 8 if name == "mednext" else 32) for size in shape[2:]))
    if name == "mednext":
        model, label_shape = MedNeXt((8,)) if small else MedNeXt(), (shape[0], *shape[2:])
    else:
        model, label_shape = import_module("torchvision.models").get_model(name), shape[:1]
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    model.to(place, memory_format=layout)  # type: ignore[call-overload]
    input = torch.randn(shape, device=place).to(memory_format=layout)
    return Task(model, input, torch.randint(14, label_shape, device=place))
