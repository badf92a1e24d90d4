"""Which plans a job takes, and the file that keeps them."""

import json
from copy import deepcopy
from itertools import cycle

import pytest
import torch

from convkernels.devices.base import Timing
from convkernels.devices.cpu import CpuDevice
from convkernels.result import Description
from convkernels.variant import Variant
from convtune import Client, InvalidProblem, runtime
from convtune.torch import accelerate
from convtune.torch.decision import Candidate, decide, host_price
from convtune.torch.layer import Layer
from convtune.torch.passes import lower_pass
from convtune.torch.plans import Entry, Plans
from convtune.torch.slack import measure_slack_us
from tests.servers import free_port, serve
from tests.torch.models import assert_same, image, network, single, step, twins

FORWARD = "fwd.f32.nchw.i2x4x12x12.f8x4x3x3.s2.p1.bias"


@pytest.fixture
def saved(cpu_server, tmp_path):
    """A plan file for `single`."""
    twins(single, cpu_server.url, plans=tmp_path / "plans.json")
    return tmp_path / "plans.json"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def entry(time_us, pytorch_us, **others):
    answer = Description(algorithm=Variant.of("naive"))
    return Entry(answer=answer, time_us=time_us, pytorch_us=pytorch_us, **others)


def one_sided_race(_, runs):
    return [Timing(10, 0), *[Timing(1000, 0)] * len(runs[1:])]


@pytest.mark.parametrize(
    ("forward", "gradient", "mode", "replaced"),
    [
        (entry(50, 100), entry(100.5, 100), "eager", [True, True]),
        (entry(50, 100), entry(102, 100), "eager", [True, False]),
        (entry(50, 100), entry(99, 100, host_added_us=1), "eager", [True, False]),
        (entry(99, 100), entry(98, 100), "graph", [False, False]),
        (entry(80, 100), entry(80, 100), "eager", [True, True]),
        (entry(80, 100), entry(120, 100), "eager", [False, False]),
        (entry(80, 100), entry(120, 100), "graph", [True, False]),
        (entry(80, 100), entry(120, 100), "always", [True, True]),
        (entry(10, 100), entry(80, 100, host_added_us=25), "eager", [True, False]),
        (entry(10, 100), entry(80, 100, host_added_us=25), "graph", [True, True]),
        (entry(60, 100), entry(3, 1.5), "eager", [True, False]),
        (entry(50, 100, pytorch_without_bias_us=45), entry(10, 200), "compile", [False, True]),
        (entry(50, 100), entry(60, 100), "compile", [False, False]),
        (entry(50, 100), Entry(reason="not tuned"), "always", [True, False]),
    ],
)
def test_a_layer_is_replaced_where_the_gain_outweighs_the_host(forward, gradient, mode, replaced):
    verdicts = decide(Candidate({"forward": forward, "backward_filter": gradient}, 30), mode)
    assert [verdict.reason is None for verdict in verdicts.values()] == replaced


@pytest.mark.parametrize(
    ("mode", "slack_us", "replaced"),
    [
        ("eager", None, [150, 400, 5000, 20]),
        ("eager", 2200, [150, 400, 5000, 20]),
        ("eager", 2000, [400, 5000, 20]),
        ("eager", 1000, [5000, 20]),
        ("eager", 0, [5000, 20]),
        ("graph", 0, [150, 400, 5000, 20]),
    ],
)
def test_an_eager_step_spends_only_the_host_time_that_it_can_spare(mode, slack_us, replaced):
    plans = Plans(device="cpu", mode=mode, slack_us=slack_us, entries={})
    layers = {
        gain: Candidate({"forward": entry(10, 10 + gain)}, added, calls=count)
        for gain, added, count in [(150, 100, 10), (400, 100, 10), (5000, None, 1), (20, -9, 50)]
    }
    price = host_price(layers.values(), plans)
    reasons = {gain: decide(layer, mode, price)["forward"].reason for gain, layer in layers.items()}
    assert [gain for gain, reason in reasons.items() if reason is None] == replaced
    assert all("cannot spare" in reason for reason in reasons.values() if reason)


@pytest.mark.parametrize(("behind_s", "slack_us"), [(0.0005, 240), (0.005, 12600)])
def test_slack_is_how_far_the_device_lags_behind_the_host(place, monkeypatch, behind_s, slack_us):
    clock = cycle([0, 0.008, 0.008 + behind_s])
    monkeypatch.setattr("convtune.torch.slack.perf_counter", lambda: next(clock))
    model, example = network().to(place), image(place)
    before = deepcopy(model.state_dict())
    assert measure_slack_us(model, example, example.device, trains=True) == slack_us
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_step_without_slack_is_left_alone_until_a_shape_is_unseen(cpu_server, tmp_path):
    def build():
        return torch.nn.Sequential(*single(), torch.nn.Conv2d(8, 8, 1, bias=False))

    def bound_by_the_host(content):
        content.update(mode="eager", host_added_us={}, slack_us=0)
        for each in content["entries"].values():
            each.update(time_us=10, pytorch_us=100, host_added_us=0)

    twins(build, cpu_server.url, plans=(path := tmp_path / "plans.json"))
    edit(path, bound_by_the_host)
    model, plain, example, report = twins(build, None, plans=path, mode=None)
    assert all("cannot spare" in line.reason for line in report.lines)
    assert_same(step(model, example), step(plain, example), 0)
    assert vars(model[1]).keys() == vars(plain[1]).keys()
    model(example[:1])
    assert report.fallbacks == {"unseen shape": 2}


def test_the_job_times_each_plan_and_keeps_pytorch_where_it_is_faster(cpu_server, monkeypatch):
    def clock(_, run):
        is_ours, is_forward = hasattr(run.func, "__self__"), run.args[2].dim() == 1
        return Timing(1e6 if not is_ours else 10 if is_forward else 2e6, 0)

    assert runtime.local_device("cpu").target
    monkeypatch.setattr(CpuDevice, "time", clock)
    model, plain, example, report = twins(single, cpu_server.url, mode=None)
    assert [line.reason for line in report.lines] == [None, "no faster than PyTorch"]
    assert report.gain_us == 1e6 - 10
    assert_same(step(model, example), step(plain, example))
    assert (report.replayed, report.fallbacks) == (1, {})


@pytest.mark.parametrize(("delay_s", "replaced"), [(0, True), (0.02, False)])
def test_the_job_measures_what_a_layer_costs_its_host(url, place, monkeypatch, delay_s, replaced):
    spent_s = []

    def taking(seconds, function):
        return lambda *args, **kwargs: spent_s.append(seconds) or function(*args, **kwargs)

    monkeypatch.setattr("convtune.torch.trial.Trial.race", one_sided_race)
    monkeypatch.setattr("convtune.torch.host.perf_counter", lambda: sum(spent_s))
    monkeypatch.setattr(Layer, "check_flags", taking(delay_s, Layer.check_flags))
    if place == "cpu":  # There PyTorch's host time holds its 2 ms.
        monkeypatch.setattr(torch, "conv2d", taking(0.002, torch.conv2d))
    *_, report = twins(single, url, place, mode="eager")
    assert [line.replaced for line in report.lines] == [replaced] * 2
    assert replaced or "would save 1980 us and add" in report.lines[0].reason


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_the_plan_file_keeps_each_layers_host_time(url, place, cast, trains, tmp_path, monkeypatch):
    monkeypatch.setattr("convtune.torch.trial.Trial.race", one_sided_race)
    with torch.autocast(place, torch.bfloat16, enabled=cast), torch.set_grad_enabled(trains):
        *_, report = twins(network, url, place, "last", plans=(path := tmp_path / "plans.json"))
    layers = {line.key for line in report.lines if line.op == "forward"}
    assert json.loads(path.read_text())["host_added_us"].keys() == layers


def test_a_plan_that_replays_wrongly_is_not_taken(cpu_server, monkeypatch):
    def flipped(layer, *others):
        return lower_pass(layer.replace(mode="convolution"), *others)

    monkeypatch.setattr("convtune.torch.replay.lower_pass", flipped)
    model, plain, example, report = twins(single, cpu_server.url)
    assert all("differs from PyTorch" in line.reason for line in report.lines)
    assert_same(step(model, example), step(plain, example), 0)


def test_saved_plans_need_no_server_and_no_timing(url, place, tmp_path, monkeypatch):
    path = tmp_path / "plans.json"
    *_, first = twins(network, url, place)
    first.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(Client, "__init__", lambda *_: pytest.fail("a server was asked"))
    monkeypatch.setattr("convtune.torch.trial.Trial.__init__", lambda *_: pytest.fail("timed"))
    model, plain, example, report = twins(network, None, place, plans=path, mode=None)
    assert report.lines == first.lines
    assert_same(step(model, example), step(plain, example))
    assert (report.replayed, path.read_bytes()) == (11, before)


def test_a_resumed_job_keeps_its_plans_whatever_the_service_says_now(cpu_server, saved):
    *_, first = twins(single, None, plans=saved)
    with Client(cpu_server.url) as client:
        ban = client.ban(Variant.parse(first.lines[0].algorithm))
        try:
            *_, resumed = twins(single, client, plans=saved)
            *_, fresh = twins(single, client)
        finally:
            client.unban(ban.id)
    assert resumed.lines == first.lines
    assert fresh.lines[0].algorithm != first.lines[0].algorithm


def test_an_outage_is_not_kept_for_good(cpu_server, tmp_path):
    path, nobody = tmp_path / "plans.json", Client(f"http://127.0.0.1:{free_port()}", retries=0)
    for server, replaced in ((nobody, False), (cpu_server.url, True), (nobody, True)):
        *_, report = twins(single, server, plans=path)
        assert [line.replaced for line in report.lines] == [replaced] * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"algorithm": {"name": "gone"}}, "the plan does not build"),
        ({"requires": {"cudnn": "1"}}, "needs cudnn 1 (here: missing)"),
        ({"workspace_bytes": 2**31}, "needs 2147483648 bytes of workspace"),
    ],
)
def test_a_saved_plan_that_cannot_run_here_falls_back(saved, change, reason):
    edit(saved, lambda content: content["entries"][FORWARD]["answer"].update(change))
    model, plain, example, report = twins(single, None, plans=saved)
    assert reason in report.lines[0].reason
    assert_same(step(model, example), step(plain, example))
    assert report.replayed == 1


def test_plans_for_another_device_are_replaced_only_with_a_server(cpu_server, saved):
    edit(saved, lambda content: content.update(device="nvidia-h200-132sm"))
    assert all("h200" in line.reason for line in twins(single, None, plans=saved)[-1].lines)
    assert all(line.replaced for line in twins(single, cpu_server.url, plans=saved)[-1].lines)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2}', "format version 2"),
        ('{"name": "net", "layers": []}', "is not a plan file"),
        ('{"version": 1, "dev', "not JSON"),
        ('{"device": "cpu", "entries": {"fwd": {}}}', "is not a plan file"),
    ],
)
def test_another_file_is_refused_untouched(cpu_server, tmp_path, text, cause):
    (path := tmp_path / "plans.json").write_text(text)
    with pytest.raises(InvalidProblem, match=cause):
        accelerate(single(), image(), cpu_server.url, plans=path)
    assert path.read_text() == text


def test_the_workspace_limit_holds(url, place):
    model, plain, example, report = twins(network, url, place, workspace_limit=0)
    assert_same(step(model, example), step(plain, example))
    assert (report.replayed, report.workspace_bytes) == (11, 0)


def test_under_the_determinism_flag_nothing_is_timed(url, place, monkeypatch):
    monkeypatch.setattr("convtune.torch.trial.Trial.race", lambda *_: pytest.fail("timed"))
    monkeypatch.setattr("convtune.torch.planner.measure_host_us", pytest.fail)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert twins(network, url, place, mode=None)[-1].lines == (
            twins(network, url, place, mode=None)[-1].lines
        )
        model, _, example, report = twins(network, url, place)
        assert_same(step(model, example), step(model, example), 0)
    assert (report.replayed, report.fallbacks) == (22, {})
    with Client(url) as client:
        for line in report.lines:
            results = {str(r.algorithm): r for r in client.results(line.key).results}
            assert "reproducible" in results[line.algorithm].attributes


def test_a_job_with_other_versions_gets_what_it_can_replay(cpu_server, monkeypatch):
    *_, usual = twins(single, cpu_server.url)
    assert usual.version_cost_us == 0
    device, winner = runtime.local_device("cpu"), Variant.parse(usual.lines[0].algorithm).name

    def differing_in(component):
        versions = device.target.versions | {component: "0"}
        monkeypatch.setattr(
            device, "target", device.target.model_copy(update={"versions": versions})
        )
        return twins(single, cpu_server.url)

    model, plain, example, report = differing_in(winner)
    assert winner not in [link.name for link in Variant.parse(report.lines[0].algorithm).chain]
    assert report.version_cost_us > 0
    assert "versions" in report.summary
    assert_same(step(model, example), step(plain, example))
    assert all("(here: 0)" in line.reason for line in differing_in("numpy")[-1].lines)


def test_the_budget_ends_the_wait_and_the_costliest_go_first(cpu_server, monkeypatch):
    submitted, tune = [], Client.tune
    monkeypatch.setattr(Client, "tune", lambda s, p, **o: submitted.extend(p) or tune(s, p, **o))
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 5, 1), torch.nn.Conv2d(5, 40, 5))
    with torch.no_grad():
        report = accelerate(model, image(), cpu_server.url, budget_s=0)
    assert [problem.filter[0] for problem in submitted] == [40, 5]
    assert all(line.algorithm or "budget of 0 s" in line.reason for line in report.lines)


def test_a_read_token_gets_what_is_already_tuned(tmp_path):
    with serve(tmp_path, token="w" * 20, read_token="r" * 20, worker_device="cpu") as server:
        server.tune([FORWARD])
        *_, report = twins(single, Client(server.url, token="r" * 20))
    assert report.lines[0].replaced
    assert report.lines[1].reason.startswith("not tuned")
