"""Plans on a side stream and in a CUDA graph, which also forbids allocating and synchronising."""

import pytest

from convkernels.algorithms.catalog import menu
from convkernels.devices import open_device
from convkernels.form import Form
from convkernels.measure.verify import Verifier
from convkernels.problem import Problem
from convkernels.program import Call, Program, Scales

pytestmark = pytest.mark.gpu
CASES = [
    ("cudnn", "fwd.bf16.nhwc.i8x64x28x28.f64x64x3x3.p1"),
    ("depthwise", "wgrad.bf16.nhwc.i32x48x28x28.f48x1x3x3.p1.g48.bias"),
    ("fft", "fwd.f32.nchw.i2x16x4000.f16x16x300"),
    ("gemm", "wgrad.bf16.nhwc.i64x72x28x28.f72x72x1x1.bias"),
    ("implicit_gemm_filter", "wgrad.bf16.nhwc.i32x24x28x28.f24x24x3x3.p1"),
]


@pytest.mark.parametrize(("family", "key"), CASES)
def test_a_captured_plan_passes_verification(family, key):
    import cupy

    device, form = open_device("cuda"), Form.of(Problem.from_key(key))
    plan = device.build(form, menu(form, device.target, only=family).offers[0].variant)
    stream = cupy.cuda.Stream(non_blocking=True)

    def through_a_graph(frame):
        device.synchronize()
        stream.begin_capture()
        pointers = {role: frame.start_of(role) for role in form.views()}
        workspace = frame.start_of("workspace"), plan.workspace_bytes
        plan.run(pointers, *workspace, stream.ptr, Scales(*frame.scales))
        graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()

    program = Program(device.target)
    program.steps, program.workspace_bytes = [Call(lambda: through_a_graph)], plan.workspace_bytes
    captured = device.load(program, form.views().values())
    verdict = Verifier(device, form).verify(captured, frozenset())
    assert verdict.status == "ok", verdict.reason
