import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from convtune.torch import accelerate
from tests.torch.models import Functional, assert_same, image, network, single, step, twins


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("layout", ["first", "last"])
def test_one_graph_is_compiled_once(url, place, layout):
    model, plain, example, report = twins(network, url, place, layout)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(3):
        assert_same(step(model, example.normal_(), compiled), step(plain, example))
    assert (counter.frame_count, report.replayed, report.fallbacks) == (1, 33, {})


def test_inductor_under_autocast(url, place):
    with torch.autocast(place, torch.bfloat16):
        model, plain, example, report = twins(single, url, place, "last")
        compiled = torch.compile(model, fullgraph=True)
        assert_same(step(model, example, compiled), step(plain, example), 0.05)
    assert (report.replayed, report.fallbacks) == (2, {})


def test_equal_blocks_share_one_graph(cpu_server):
    model, plain, example, report = twins(
        lambda: nn.Sequential(*single(), *(Functional() for _ in range(3))), cpu_server.url
    )
    counter = CompileCounterWithBackend("aot_eager")
    for block in model[1:]:
        block.compile(fullgraph=True, backend=counter)
    assert_same(step(model, example), step(plain, example))
    assert (counter.frame_count, report.replayed) == (1, 20)


def test_compiled_autograd(cpu_server):
    model, plain, example, report = twins(single, cpu_server.url)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ours = step(model, example)
    assert_same(ours, step(plain, example))
    assert (report.replayed, report.fallbacks) == (2, {})


def test_a_dynamic_batch_does_not_recompile(cpu_server):
    model, plain, example, report = twins(network, cpu_server.url)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for x in (image(batch=5), example, image(batch=6)):
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(step(model, x, compiled), step(plain, x))
    assert (counter.frame_count, report.replayed, report.fallbacks) == (1, 11, {"unseen shape": 22})


def test_what_pytorch_keeps_stays_its_own_op(cpu_server):
    model, _, _, report = twins(single, cpu_server.url)
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    with torch.no_grad():
        for batch in (2, 7):
            torch.compile(model, backend=backend, dynamic=False)(image(batch=batch))
    assert ["convtune.forward" in code for code in graphs] == [True, False]
    assert "aten.convolution" in graphs[1]
    assert list(report.fallbacks) == ["unseen shape (in a compiled graph)"]


def test_a_model_may_be_compiled_first_and_checkpointed(cpu_server):
    model, example = network(), image()
    expected = step(model, example)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    report = accelerate(compiled, example, cpu_server.url, mode="always")
    assert_same(step(model, example, compiled), expected)
    assert report.replayed == 11

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(model[0], x, use_reentrant=False).sin()

    run = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    assert_same(step(model[0], example, run), step(model[0], example, checkpointed))
    assert not report.fallbacks


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_convtune(cpu_server, strict):
    model, _, example, _ = twins(single, cpu_server.url)
    assert "convtune" not in torch.export.export(model, (example,), strict=strict).graph_module.code


def test_opcheck(url, place, monkeypatch):
    from convtune.torch import ops

    names, register = [], ops.register
    monkeypatch.setattr(ops, "register", lambda router: names.append(register(router)) or names[-1])
    example = image(place, "last").requires_grad_()
    model, _, _, report = twins(single, url, place, "last", example)
    weight, bias, layer = model[0].weight, model[0].bias, f"{names[0]} {report.lines[0].key}"
    geometry = [2, 2], [1, 1], [1, 1], False, [0, 0], 1
    x, w, grad = example.detach(), weight.detach(), model(example).detach()
    for op, arguments in {
        torch.ops.convtune.convolution: (example, weight, bias, *geometry, names[0]),
        torch.ops.convtune.forward: (x, w, bias.detach(), layer),
        torch.ops.convtune.backward_data: (grad, x, w, layer),
        torch.ops.convtune.backward_filter: (grad, x, w, layer),
    }.items():
        before = report.replayed
        torch.library.opcheck(op, arguments)
        assert report.replayed > before


def test_a_graph_break_inside_a_module_that_calls_a_convolution(cpu_server):
    class Broken(Functional):
        def forward(self, x):
            first = super().forward(x)
            torch._dynamo.graph_break()
            return super().forward(first.tanh())

    example = torch.randn(2, 8, 6, 6, requires_grad=True)
    model, plain, _, report = twins(Broken, cpu_server.url, example=example)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same(step(model, example, compiled), step(plain, example))
    assert (report.replayed, report.fallbacks) == (12, {})
