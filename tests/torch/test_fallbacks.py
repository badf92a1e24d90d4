"""Whatever a plan cannot take goes to PyTorch, and is counted."""

import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from convtune import Client
from convtune.torch import accelerate, router
from tests.servers import free_port, wait_for
from tests.torch.models import assert_same, image, network, single, step, twins


class Tagged(torch.Tensor):
    pass


def _shifted(example):
    return example.new_empty(example.numel() + 1)[1:].view_as(example).copy_(example)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x.repeat(1, 1, 1, 2)[..., ::2], "strided view"),
        (_shifted, "misaligned view"),
        (lambda x: x[:1], "unseen shape"),
        (lambda x: x[0], "input without a batch axis"),
        (lambda x: x.as_subclass(Tagged), "tensor subclass"),
    ],
)
def test_an_odd_input(url, place, change, reason):
    model, plain, example, report = twins(single, url, place)
    assert_same(step(model, change(example)), step(plain, change(example)))
    assert (report.replayed, list(report.fallbacks)) == (0, [reason])
    assert reason in str(report)


def test_a_view_that_is_strided_in_the_example_keeps_its_plan(url, place):
    example = torch.randn(2, 4, 12, 24, device=place)[..., ::2]
    model, plain, _, report = twins(single, url, place, example=example)
    assert_same(step(model, example), step(plain, example))
    assert (report.replayed, report.fallbacks) == (2, {})


@pytest.mark.parametrize(
    "change",
    [{"padding_mode": "circular"}, {"padding": (0, 1)}, {"stride": [1, 2]}, {"dilation": 2}],
)
def test_a_layer_that_is_changed_afterwards(cpu_server, change):
    model, plain, example, report = twins(single, cpu_server.url)
    for each in (model, plain):
        vars(each[0]).update(change)
    assert_same(step(model, example), step(plain, example), 0)
    assert (report.replayed, report.fallbacks.total()) == (0, 1)


@pytest.mark.parametrize("later", [torch.float16, None])
def test_the_same_tensors_under_another_autocast(url, place, later):
    with torch.autocast(place, torch.bfloat16):
        model, plain, example, report = twins(single, url, place)
        model(example)
    with torch.autocast(place, later or torch.bfloat16, enabled=bool(later)):
        assert_same([model(example).detach()], [plain(example).detach()], 0)
    assert (report.replayed, report.fallbacks) == (1, {"unseen shape": 1})


def test_a_broadcast_gradient(url, place):
    model, plain, example, report = twins(single, url, place, "last")
    for each in (model, plain):
        each(example).sum().backward()
    assert_same([model[0].weight.grad], [plain[0].weight.grad])
    assert report.replayed == 2


@pytest.mark.parametrize("change", [Tensor.bfloat16, lambda saved: saved[:1]])
def test_a_saved_tensor_that_comes_back_changed_never_reaches_a_plan(url, place, change):
    model, _, example, report = twins(single, url, place)
    with torch.autograd.graph.saved_tensors_hooks(change, lambda saved: saved):
        output = model(example)
    with pytest.raises(RuntimeError):
        output.sum().backward()
    assert report.fallbacks == {"a tensor changed its shape, dtype or device": 1}


def test_fx_traces_through_a_module_that_calls_a_convolution(cpu_server):
    model, plain, example, _ = twins(network, cpu_server.url)
    assert_same(step(model, example, torch.fx.symbolic_trace(model)), step(plain, example))


def test_a_gradient_that_has_no_memory(url, place):
    model, _, example, _ = twins(single, url, place)
    step(model, example)
    model.zero_grad()
    output = model(example)
    output.backward(torch._efficientzerotensor(output.shape, device=place))
    assert not model[0].weight.grad.any()


@pytest.mark.parametrize("cast", [False, True])
def test_double_backward(url, place, cast):
    autocast = torch.autocast(place, torch.bfloat16, enabled=cast)
    with autocast:
        model, plain, example, report = twins(network, url, place)

    def penalty(each):
        x = example.clone().requires_grad_()
        with autocast:
            output = each(x).float()
        (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(each.parameters()))

    assert_same(penalty(model), penalty(plain), 0.1 if cast else 1e-3)
    assert report.fallbacks == {"double backward": 4}


def _tangent(model, example):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(example, example))).tangent


def _flops(model, example):
    with FlopCounterMode(display=False) as counter:
        model(example)
    return torch.tensor(float(counter.get_total_flops()))


def _batched_gradient(model, example):
    output = model(example)
    seeds = output.detach().expand(2, *output.shape)
    return torch.autograd.grad(output, model[0].weight, seeds, is_grads_batched=True)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.func.vmap(model)(x[None]),
        lambda model, x: torch.func.grad(lambda y: model(y).sum())(x),
        # PyTorch 2.16 has dropped this tracer's public name, but not the tracer.
        lambda model, x: torch.jit._trace.trace(model, x)(x + 1),
        lambda model, x: torch.fx.symbolic_trace(model)(x.double().float()[:1]),
        lambda model, x: model.double()(x.double()),
        _tangent,
        _flops,
        _batched_gradient,
    ],
)
def test_transforms_and_tracers(cpu_server, use):
    model, plain, example, report = twins(single, cpu_server.url)
    model(example)  # A call that has found its plan before must be looked at again.
    assert_same([use(model, example).detach()], [use(plain, example).detach()])
    assert report.fallbacks


def test_pytorch_words_its_own_errors(cpu_server):
    model, plain, example, _ = twins(single, cpu_server.url)
    for each in (model, plain):
        with pytest.raises(RuntimeError, match="to have 4 channels"):
            each(example[:, :3].contiguous())
        each[0].bias = nn.Parameter(torch.ones(2))
        with pytest.raises(RuntimeError, match="expected bias"):
            each(example)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_layer_that_convtune_cannot_take_is_reported(cpu_server):
    report = accelerate(nn.Conv2d(4, 4, 2, padding="same"), image(), cpu_server.url)
    assert [line.reason for line in report.lines] == ["padding='same' pads one side more"]


def test_an_outage_leaves_a_working_model(caplog):
    nobody = Client(f"http://127.0.0.1:{free_port()}", retries=0)
    model, plain, example, report = twins(network, nobody)
    assert all("no answer from" in line.reason for line in report.lines)
    assert "no answer from" in caplog.text
    assert_same(step(model, example), step(plain, example), 0)


def test_an_unseen_shape_is_tuned_in_the_background_for_the_next_run(cpu_server, tmp_path):
    path, other = tmp_path / "plans.json", image(batch=3)
    model, _, _, report = twins(single, cpu_server.url, plans=path)
    step(model, other)
    key = "wgrad.f32.nchw.i3x4x12x12.f8x4x3x3.s2.p1.bias"
    wait_for(lambda: cpu_server.get("/best", key=key)["source"] == "measured")
    step(model, other)
    assert (report.replayed, report.fallbacks) == (0, {"unseen shape": 2})

    model, plain, _, report = twins(single, cpu_server.url, plans=path)
    assert_same(step(model, other), step(plain, other))
    assert (report.replayed, report.fallbacks) == (2, {})


def test_endless_shapes_take_bounded_memory(cpu_server, tmp_path, monkeypatch):
    path = tmp_path / "plans.json"
    twins(single, cpu_server.url, plans=path)
    monkeypatch.setattr(router, "MAX_ROUTES", 4)
    monkeypatch.setattr("convtune.torch.backlog.MAX_UNSEEN", 6)
    routers = []
    monkeypatch.setattr("convtune.torch.ops.register", lambda r: routers.append(r) or "name")
    model, _, example, report = twins(single, None, plans=path)
    for batch in range(3, 20):
        model(image(batch=batch))
    model(example)
    assert (report.replayed, len(routers[0]._routes) <= 4) == (1, True)
    report.save(path)
    assert path.read_text().count("unseen shape") == 6


def test_flags_that_change_later_are_obeyed(url, place):
    flags = (torch.backends.cudnn if place == "cuda" else torch.backends.mkldnn).conv
    before, flags.fp32_precision = flags.fp32_precision, "tf32"
    try:
        model, plain, example, report = twins(single, url, place)
        output = model(example)
    finally:
        flags.fp32_precision = before
    assert all(line.key.endswith("math-tf32") for line in report.lines)
    output.sum().backward()
    assert (report.replayed, report.fallbacks) == (1, {"TF32 was turned off": 1})

    model, plain, example, report = twins(single, url, place)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert_same(step(model, example), step(plain, example), 0)
    assert report.fallbacks == {"determinism was turned on after accelerate": 2}
