"""Seeded random layers, with any subset of their ops replaced, against PyTorch."""

from copy import deepcopy
from itertools import product
from random import Random

import pytest
import torch
from torch import nn

from convkernels.algorithms.catalog import guesses
from convkernels.form import Form
from convtune.json_files import write_json
from convtune.runtime import local_device
from convtune.torch import accelerate, record
from convtune.torch.layer import Layer
from convtune.torch.plans import Entry, Plans
from convtune.workloads import Defaults
from convtune.workloads.files import load
from tests.torch.models import assert_same, step


def random_layer(random):
    rank, groups, transposed = random.randint(1, 3), random.randint(1, 3), random.random() < 0.4

    def each(low, high):
        return [random.randint(low, high) for _ in range(rank)]

    options = {"stride": each(1, 2), "dilation": each(1, 2), "padding": each(0, 1)}
    if transposed:
        options["output_padding"] = [random.randrange(stride) for stride in options["stride"]]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    channels = [groups * random.randint(1, 3) for _ in range(2)]
    layer = kind(*channels, each(1, 3), groups=groups, bias=random.random() < 0.5, **options)
    example = torch.randn(random.randint(1, 2), channels[0], *each(5, 6))
    if rank > 1 and random.random() < 0.5:
        layer.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    if random.random() < 0.5:
        example = example.movedim(1, -1).contiguous().movedim(-1, 1)
    return nn.Sequential(layer, nn.ELU(inplace=True)), example


def plan_with_guesses(path, problems, target):
    entries = {p.key: Entry(answer=next(guesses(Form.of(p), target))) for p in problems}
    write_json(path, Plans(device=target.id, mode="always", entries=entries))


@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_gradients_and_strides_are_pytorchs(place, compiled, tmp_path):
    target, path = local_device(place).target, tmp_path / "file.json"
    seeds = range(6 if compiled else 60 if place == "cpu" else 12)
    for seed, cast in [*product(seeds, [False]), *product(seeds[2::3], [True])]:
        random = Random(seed)
        plain, example = random_layer(random)
        plain, example = plain.to(place), example.to(place).requires_grad_()
        autocast = torch.autocast(place, torch.bfloat16, enabled=cast, cache_enabled=False)
        with record(path), autocast:
            plain(example)
        problems = random.sample(load(str(path), Defaults()).problems, random.randint(1, 3))
        plan_with_guesses(path, problems, target)
        model = deepcopy(plain)
        with autocast:
            report = accelerate(model, example, plans=path)

        def results(each, example=example):
            torch.compiler.reset()
            run = torch.compile(each, backend="aot_eager", fullgraph=True) if compiled else each
            example.grad = None
            return [*step(each, example, run), example.grad]

        with autocast:
            assert_same(results(model), results(plain), 0.05 if cast else 1e-4)
        assert (report.replayed, report.fallbacks) == (len(problems), {}), seed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_filter_gradient_that_is_summed_in_pieces(place, dtype, tmp_path, monkeypatch):
    plain = nn.Conv2d(32, 32, 5, padding=2, groups=32).to(place, memory_format=torch.channels_last)
    size = 40 if place == "cuda" else 6
    example = torch.randn(16, size, size, 32, device=place).movedim(-1, 1).requires_grad_()
    model, path = deepcopy(plain), tmp_path / "file.json"
    with torch.autocast(place, dtype):
        with record(path):
            plain(example)
        plan_with_guesses(path, load(str(path), Defaults()).problems, local_device(place).target)
        accelerate(model, example, plans=path)
        for name in ("forward", "backward"):
            monkeypatch.setattr(Layer, name, lambda *_: pytest.fail("no shortcut was taken"))
        assert_same(step(model, example), step(plain, example), 0.02)
