"""All that the cuDNN family does before a plan runs, against the real library but without a GPU."""

import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

import pytest

from convkernels.algorithms.catalog import attributes, lower, menu
from convkernels.algorithms.cudnn import plans
from convkernels.algorithms.cudnn.graph import operation_graph
from convkernels.algorithms.cudnn.library import frontend, versions
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.variant import Variant
from tests.algorithms.described_gpu import describe_to_cudnn
from tests.problems import form_of, random_problem
from tests.servers import environment
from tests.targets import H100

LAYER = "f32.nhwc.i8x64x28x28.f64x64x3x3.p1"


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Calls a function of this module in the process where cuDNN plans."""
    start = partial(describe_to_cudnn, tmp_path_factory.mktemp("driver"))
    with ProcessPoolExecutor(1, get_context("spawn"), start) as pool:
        yield lambda *call: pool.submit(*call).result()


def target():
    return H100.model_copy(update={"versions": H100.versions | versions()})


def offered(form):
    return [offer.variant for offer in menu(form, target(), only="cudnn").offers]


def workspace(form, variant):
    return lower(form, variant, target()).workspace_bytes


def replayed_and_listed(form):
    """cuDNN's own names of the plans built from our variants' text, and of those that it lists."""
    handle, views, replayed, listed = plans.current_handle(), form.views(), [], set()
    for variant in offered(form):
        if not plans.notes(form, variant).compiled_at_run_time:
            graph = plans.built(form, tuple(views.items()), Variant.parse(str(variant)), handle)
            replayed.append(graph.get_plan_name_at_index(0))
    for mode in plans.MODES if replayed else ():
        graph = operation_graph(form, views, handle)
        with suppress(frontend().cudnnGraphNotSupportedError):
            graph.create_execution_plans([getattr(frontend().heur_mode, mode)])
            listed.update(
                map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
            )
    return replayed, listed


def test_each_offer_replays_as_one_of_the_plans_that_cudnn_listed(ask):
    planned = set()
    for seed in range(150):
        form = Form.of(random_problem(random.Random(seed)))
        replayed, listed = ask(replayed_and_listed, form)
        assert len(set(replayed)) == len(replayed), form
        assert set(replayed) <= listed, form
        if replayed:
            planned |= {form.result, form.dtype, form.rank}
    assert planned >= {"x", "w", "y", "float32", "float16", "bfloat16", 1, 2, 3}


@pytest.mark.parametrize("op", ["fwd", "dgrad", "wgrad"])
def test_exact_float32_neither_offers_nor_builds_the_first_choice_for_tf32(ask, op):
    exact, tf32 = form_of(f"{op}.{LAYER}"), form_of(f"{op}.{LAYER}.math-tf32")
    on_tensor_cores = ask(offered, tf32)[0]
    assert ask(workspace, tf32, on_tensor_cores) >= 0
    others = ask(offered, exact)
    assert others
    assert on_tensor_cores not in others
    with pytest.raises(Unavailable, match="cuDNN declines"):
        ask(workspace, exact, on_tensor_cores)


def test_filter_gradients_come_with_and_without_atomics(ask):
    form = form_of(f"wgrad.{LAYER}")
    claims = {"reproducible" in ask(attributes, form, variant) for variant in ask(offered, form)}
    assert claims == {True, False}


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ("cudnn[engine=1,colour=3]", "no knob named colour"),
        ("cudnn[engine=1,tile_size=999999999]", "cuDNN declines"),
        ("cudnn[engine=999999999]", "cuDNN declines"),
    ],
)
def test_a_made_up_plan_is_unavailable(ask, variant, cause):
    with pytest.raises(Unavailable, match=cause):
        ask(workspace, form_of(f"fwd.{LAYER}"), Variant.parse(variant))


def execute(form):
    handle = plans.current_handle()
    graph = plans.built(form, tuple(form.views().items()), offered(form)[0], handle)
    handle.execute(graph, {1: 2**40, 2: 2**41, 3: 2**42}, 2**43, 0)


def test_a_launch_gets_through_the_private_binding_as_far_as_the_missing_gpu(ask):
    with pytest.raises(RuntimeError, match="handle"):
        ask(execute, form_of(f"fwd.{LAYER}"))


_PLAN_THEN_EXIT = """
from pathlib import Path
from convtune.cli import main
from tests.algorithms import described_gpu, test_cudnn as tests

described_gpu.describe_to_cudnn(Path.cwd())
form = tests.form_of(f"fwd.{tests.LAYER}")
tests.workspace(form, tests.offered(form)[0])
# A module that they kept alive would be emptied at exit, even without a collection.
vars(described_gpu).clear()
vars(tests).clear()
main()
"""


def test_a_command_that_built_a_plan_ends_without_a_report_of_leaks(tmp_path):
    command = [sys.executable, "-c", _PLAN_THEN_EXIT, "--version"]
    ended = subprocess.run(command, env=environment(), cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "leaked" not in ended.stderr
