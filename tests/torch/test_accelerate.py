"""What accelerate finds, and that an accelerated model computes and behaves as before."""

import inspect
import io
import pickle
from copy import deepcopy

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from convkernels.plan import Plan
from convtune import Client, InvalidProblem, Problem
from convtune.torch import accelerate
from tests.torch.models import assert_same, image, network, single, step, twins


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_step_runs_on_plans_and_matches_pytorch(url, place, layout):
    model, plain, example, report = twins(network, url, place, layout)
    assert [line.reason for line in report.lines] == [None] * 11
    assert {line.module for line in report.lines} == {"0", "3", "3.mix", "4"}
    assert {Problem.from_key(line.key).layout for line in report.lines} == {f"channels_{layout}"}
    assert report.replayed == 0
    assert_same(step(model, example), step(plain, example))
    assert (report.replayed, report.fallbacks) == (11, {})
    assert all(line.algorithm in str(report) for line in report.lines)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_uses_the_plans_of_training(url, place, mode):
    with torch.autocast(place, torch.bfloat16):
        model, plain, example, report = twins(network, url, place, "last")
        with mode():
            assert_same([model.eval()(example)], [plain.eval()(example)], 0.05)
    assert (report.replayed, report.fallbacks) == (4, {})


def test_autocast_decides_the_dtype(url, place):
    with torch.autocast(place, torch.bfloat16):
        model, plain, example, report = twins(network, url, place, "last")
        assert_same(step(model, example), step(plain, example), 0.05)
    assert {Problem.from_key(line.key).dtype for line in report.lines} == {"bfloat16"}
    assert (report.replayed, report.fallbacks) == (11, {})


def test_the_general_function_has_the_dtype_that_autocast_gives_it(url, place):
    class General(nn.Conv2d):
        def forward(self, x):
            return torch.convolution(x, self.weight, self.bias, [2], [1], [1], False, [0], 1)

    with torch.autocast(place, torch.bfloat16):
        model, plain, example, _ = twins(lambda: General(4, 8, 3), url, place, "last")
        assert_same(step(model, example), step(plain, example), 0.05)


@pytest.mark.parametrize("cast", [False, True])
def test_each_pass_of_a_layer_is_one_plan(url, place, cast, monkeypatch):
    starts, start = [], Plan.start
    monkeypatch.setattr(Plan, "start", lambda *arguments: starts.append(start(*arguments)))

    def copies_of_filters(each):
        host = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=host, record_shapes=True) as profile:
            step(each, example)
        copied = [e.input_shapes[0] for e in profile.events() if e.name == "aten::_to_copy"]
        return sum(len(shape) == 4 and shape[0] == 8 for shape in copied)

    with torch.autocast(place, torch.bfloat16, enabled=cast):
        model, plain, example, report = twins(network, url, place, "last")
        step(model, example)
        starts.clear()
        assert copies_of_filters(model) == 0
        assert copies_of_filters(plain) >= 8 * cast
    assert (len(starts), report.replayed) == (8, 22)


@pytest.mark.parametrize("odd", ["misaligned", "already cast", "frozen bias"])
def test_parameters_that_no_whole_pass_takes_keep_their_plans(url, place, odd):
    with torch.autocast(place, torch.bfloat16):
        model, plain, example, report = twins(single, url, place, "last")
        for bias in (model[0].bias, plain[0].bias):
            if odd == "misaligned":
                bias.data = bias.new_empty(9)[1:].copy_(bias.data)
            bias.data = bias.data.bfloat16() if odd == "already cast" else bias.data
            bias.requires_grad_(odd != "frozen bias")
        assert_same(step(model, example), step(plain, example), 0.05)
    assert (report.replayed, report.fallbacks) == (2, {})


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=4), (2, 4, 9)),
        (lambda: nn.Conv3d(2, 4, (1, 3, 2), padding="valid", bias=False), (1, 2, 3, 4, 5)),
        (lambda: nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect"), (2, 4, 7)),
        (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, output_padding=1, groups=2), (2, 4, 5)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)), (2, 4, 9)),
    ],
)
def test_other_layers(url, place, build, shape):
    model, example = build().to(place), torch.randn(shape, device=place)
    expected = step(model, example)
    report = accelerate(model, example, url, mode="always")
    assert_same(step(model, example), expected)
    assert (report.replayed, report.fallbacks) == (2, {})


def test_only_the_gradients_that_are_needed_are_tuned(cpu_server):
    def ops(model, example):
        return [line.op for line in accelerate(model, example, cpu_server.url).lines]

    assert ops(single(), image()) == ["forward", "backward_filter"]
    frozen = single().requires_grad_(False)
    assert ops(frozen, image().requires_grad_()) == ["forward", "backward_data"]
    with torch.no_grad():
        assert ops(single(), image()) == ["forward"]


def test_a_bias_trains_beside_a_frozen_filter(cpu_server):
    model, plain, example, _ = twins(single, cpu_server.url)
    for each in (model, plain):
        each[0].weight.requires_grad_(False)
    assert_same(step(model, example), step(plain, example))


def test_the_example_may_be_arguments_or_a_function(cpu_server):
    model, example = network()[3], torch.randn(2, 8, 6, 6, requires_grad=True)
    for given in ((example, 3.0), {"image": example}, lambda: model(example)):
        assert len(accelerate(model, given, cpu_server.url).lines) == 6


def test_tracing_leaves_no_mark(url, place):
    model = nn.Sequential(nn.ReLU(inplace=True), network(), nn.Dropout()).to(place)
    example = image(place)
    before = deepcopy(model.state_dict()), example.clone()
    torch.manual_seed(1)
    accelerate(model, example, url, mode="always")
    drawn = torch.rand(3, device=place)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(3, device=place))
    torch.testing.assert_close((model.state_dict(), example), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_state_hooks_copies_and_pickles_are_those_of_the_plain_model(cpu_server):
    model, plain, example, report = twins(network, cpu_server.url)
    assert repr(model) == repr(plain)
    assert inspect.signature(model[3].forward) == inspect.signature(plain[3].forward)
    assert b"convtune" not in pickle.dumps(model)
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    replica = model[4]._replicate_for_data_parallel()
    assert "forward" not in vars(replica)
    for copy in (deepcopy(model), torch.load(saved, weights_only=False)):
        assert [vars(m).keys() for m in copy.modules()] == [vars(m).keys() for m in plain.modules()]
        assert_same(step(copy, example), step(plain, example), 0)
    assert report.replayed == 0

    seen = []
    model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[4].register_full_backward_hook(lambda *_: seen.append("backward"))
    other = network()
    model.load_state_dict(other.state_dict())
    assert_same(step(model, example), step(other, example))
    assert (seen, report.replayed) == (["forward", "backward"], 11)


def test_a_parametrized_layer_and_its_copy(cpu_server):
    normed = lambda: nn.utils.parametrizations.weight_norm(single()[0])  # noqa: E731
    model, plain, example, report = twins(normed, cpu_server.url)
    assert_same(step(model, example), step(plain, example))
    assert vars(deepcopy(model)).keys() == vars(plain).keys()
    assert report.replayed == 2


def test_accelerating_again_or_removing_leaves_nothing_behind(cpu_server):
    model, plain, example, first = twins(network, cpu_server.url)
    second = accelerate(model, example, cpu_server.url, mode="always")
    step(model, example)
    assert (first.replayed, second.replayed) == (0, 11)
    second.remove()
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in plain.modules()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(url, place, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x):
            return checkpoint(self.layers[3:], self.layers[:3](x), use_reentrant=reentrant)

    model, plain, example, report = twins(Checkpointed, url, place)
    assert len(report.lines) == 11
    assert_same(step(model, example), step(plain, example))
    assert report.replayed >= 13
    assert not report.fallbacks


def test_an_overflow_reaches_the_grad_scaler(url, place):
    with torch.autocast(place, torch.float16):
        model, _, example, report = twins(single, url, place)
        loss = model(example).float().sum()
    before, scaler = deepcopy(model.state_dict()), torch.amp.GradScaler(place, init_scale=2.0**20)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    scaler.update()
    assert (report.replayed, scaler.get_scale()) == (2, 2.0**19)
    torch.testing.assert_close(model.state_dict(), before)


def test_the_switch_turns_everything_off(monkeypatch):
    monkeypatch.setenv("CONVTUNE_DISABLE", "1")
    model = single()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    report = accelerate(model, image())
    assert "CONVTUNE_DISABLE" in str(report)
    assert vars(model[0]).keys() == vars(single()[0]).keys()


@pytest.mark.parametrize(
    "option", [{"mode": "quick"}, {"workspace_limit": "lots"}, {"budget_s": -1}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InvalidProblem, match=next(iter(option))):
        accelerate(single(), image(), **option)


def test_one_rank_of_ddp(url, place, tmp_path):
    backend = "nccl" if place == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        model, plain, example, report = twins(network, url, place, "last")
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        for _ in range(2):
            assert_same(step(wrapped, example), step(plain, example))
    finally:
        distributed.destroy_process_group()
    assert (report.replayed, report.fallbacks) == (22, {})


@pytest.mark.gpu
@pytest.mark.parametrize(("banned", "left"), [("cudnn", "direct"), ("direct", "cudnn")])
def test_side_streams_and_cuda_graphs(cuda_server, banned, left):
    with Client(cuda_server.url) as client:
        # A fast tuning may skip either family.
        keys = [line.key for line in twins(network, client, "cuda", "last")[3].lines]
        client.wait(client.tune([Problem.from_key(key) for key in keys], effort="full"))
        ban = client.ban(banned)
        try:
            model, plain, example, report = twins(network, client, "cuda", "last")
        finally:
            client.unban(ban.id)
    assert all(left in line.algorithm for line in report.lines)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, example)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(model, example)
    example.normal_()
    graph.replay()
    assert_same(captured, step(plain, example))
    assert (report.replayed, report.fallbacks) == (22, {})
