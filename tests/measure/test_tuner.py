"""What a tuning measures, skips and repeats."""

from types import SimpleNamespace

import numpy as np
import pytest

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.registry import FAMILIES
from convkernels.choose import Constraints, choose
from convkernels.devices.base import Timing
from convkernels.errors import TooLarge, Unavailable, WrongResult
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.measure.pruning import is_futile, ties_with_baseline, worth_climbing
from convkernels.measure.race import Candidate
from convkernels.measure.tuner import Tuner, finish
from convkernels.problem import Problem
from convkernels.result import Description, Result
from convkernels.variant import Variant
from tests.targets import H100

FORM = Form.of(Problem.parse({"input": [2, 3, 8], "filter": [4, 3, 3]}))
SLOW = 7  # The workspace that marks a variant as slow to build.


class Paced(Algorithm):
    """The naive algorithm, reporting a chosen time. Each offer is (us, workspace, promising)."""

    name, summary = "paced", ""
    parameters = {"us": range(10**6), "workspace": range(10**6)}  # noqa: RUF012

    def __init__(self, *offers):
        self.listed, self.last_us = offers, None

    def offers(self, form, target):
        return [Offer(paced(us, workspace), promising) for us, workspace, promising in self.listed]

    def refine(self, form, target, leader):
        return [paced(leader["us"] - 20, 0)] if leader["us"] > 160 else []

    def is_slow_to_build(self, form, variant):
        return variant["workspace"] == SLOW

    def attributes(self, form, variant):
        return {"reproducible"}

    def lower(self, program, form, views, variant):
        if variant["us"] == 13:
            raise ArithmeticError("a bug")
        if variant["us"] == 14:
            raise Unavailable("not today")
        program.scratch("int8", [variant["workspace"]])
        program.numpy(lambda: setattr(self, "last_us", variant["us"]))
        FAMILIES["naive"].lower(program, form, views, Variant.of("naive"))


def paced(us, workspace):
    return Variant.of("paced", us=us, workspace=workspace)


@pytest.fixture
def tune(cpu, install, monkeypatch):
    def tune(offers, effort, known=(), **options):
        family = Paced(*offers)
        install(cpu, family)

        def time(run):
            family.last_us = 900
            run()
            return Timing(family.last_us, 1)

        monkeypatch.setattr(cpu, "time", time)
        results = finish(Tuner(cpu).tune(FORM, effort, list(known), **options))
        return {result.algorithm: result for result in results}

    return tune


def statuses(rows):
    return {variant.parameters.get("us", "naive"): row.status for variant, row in rows.items()}


OFFERS = [(100, 64, True), (110, 128, True), (120, 256, True), (130, 32, True), (90, 64, False)]


def test_fast_verifies_what_can_win_under_some_limit(tune):
    assert statuses(tune(OFFERS, "fast")) == {
        100: "ok",
        110: "ok",  # The second opinion on the whole output.
        120: "skipped",
        130: "ok",  # Wins under a workspace limit.
        90: "skipped",
        "naive": "ok",  # Nothing else is reproducible without workspace.
    }


def test_full_makes_good_what_fast_skipped_and_then_nothing_is_missing(tune):
    after_fast = tune(OFFERS, "fast")
    assert tune(OFFERS, "fast", after_fast.values()) == {}
    after_full = tune(OFFERS, "full", after_fast.values())
    assert set(statuses(after_full).values()) == {"ok"}
    assert len(after_full) == len(after_fast)
    assert tune(OFFERS, "full", after_full.values()) == {}
    assert len(tune(OFFERS, "full", after_full.values(), force=True)) == len(after_full)


def test_a_new_variant_is_raced_against_the_incumbent_alone(cpu, tune):
    before = tune(OFFERS, "full")
    changed = tune([*OFFERS, (89, 0, True)], "full", before.values())
    assert statuses(changed) == {89: "ok", 90: "ok"}
    choice = choose([*(before | changed).values()], Constraints(cpu.target.versions))
    assert choice.candidate.algorithm == paced(90, 64)  # A tie, so the incumbent stays.


def test_results_of_other_versions_count_as_missing(tune):
    old = [r.model_copy(update={"requires": {"numpy": "1"}}) for r in tune(OFFERS, "full").values()]
    assert len(tune(OFFERS, "full", old)) == len(old)


def test_full_climbs_through_neighbours(tune):
    assert {200, 180, 160} < statuses(tune([(200, 0, True)], "full")).keys()


def test_fast_takes_one_step_of_the_climb_and_full_the_rest(tune):
    after_fast = tune([(200, 0, True)], "fast")
    assert statuses(after_fast) == {200: "ok", 180: "ok", "naive": "skipped"}
    after_full = tune([(200, 0, True)], "full", after_fast.values())
    assert statuses(after_full) == {200: "ok", 180: "ok", 160: "ok", "naive": "ok"}
    assert tune([(200, 0, True)], "full", after_full.values()) == {}


@pytest.mark.parametrize(("leader_us", "futile"), [(90, True), (110, False)])
def test_a_family_that_is_behind_gets_one_slow_build(cpu, install, leader_us, futile):
    install(cpu, Paced())
    racing = [
        Candidate(Description(algorithm=variant), None, time_us=us)
        for variant, us in [(Variant.of("naive"), leader_us), (paced(100, SLOW), 100)]
    ]
    assert is_futile(FORM, cpu.target, paced(80, SLOW), racing) == futile
    assert not is_futile(FORM, cpu.target, paced(80, SLOW), racing[:1])
    assert not is_futile(FORM, cpu.target, paced(80, 0), racing)


@pytest.mark.parametrize(
    ("us", "workspace", "ties"), [(99, 64, True), (97, 64, False), (99, 0, False), (101, 64, False)]
)
def test_a_lead_over_the_baseline_has_to_be_clear_or_save_workspace(us, workspace, ties):
    baseline, rival = (
        Candidate(
            Description(algorithm=paced(t, size)),
            SimpleNamespace(workspace_bytes=size),
            t == 100,
            time_us=t,
        )
        for t, size in [(100, 64), (us, workspace)]
    )
    assert ties_with_baseline(rival, [baseline, rival]) == ties
    assert not ties_with_baseline(baseline, [baseline, rival])


def test_fast_also_climbs_from_a_close_runner_up(tune):
    assert {180, 190} < statuses(tune([(200, 0, True), (210, 0, True)], "fast")).keys()
    assert 280 not in statuses(tune([(200, 0, True), (300, 0, True)], "fast"))


@pytest.mark.parametrize(
    ("batch", "over_floor", "climbers"),
    [(1, 1.0, []), (512, 1.0, ["depthwise"]), (1, 2.0, ["cudnn", "depthwise"])],
)
def test_near_the_floor_only_our_kernels_climb_and_only_in_long_layers(batch, over_floor, climbers):
    form = Form.of(Problem.from_key(f"fwd.f32.nhwc.i{batch}x64x56x56.f64x1x3x3.g64"))
    time_us = over_floor * floor_us(form, H100)
    leaders = [
        Candidate(Description(algorithm=Variant.of(name)), None, time_us=time_us)
        for name in ("cudnn", "depthwise")
    ]
    assert [c.description.algorithm.name for c in worth_climbing(form, H100, leaders)] == climbers


def test_fast_gives_up_on_nothing_that_leads(tune):
    rows = tune([(500, 0, True), (400, 0, True), (50, 0, True)], "fast")
    assert rows[paced(50, 0)].time_us == 50


def test_a_variant_that_raises_costs_only_itself(tune):
    rows = tune([(13, 0, True), (14, 0, True), (100, 0, True)], "full")
    assert statuses(rows) == {13: "failed", 14: "unavailable", 100: "ok", "naive": "ok"}
    assert rows[paced(13, 0)].reason == "ArithmeticError: a bug"


def test_force_does_not_retry_what_crashed(tune):
    blamed = [Result(algorithm=paced(100, 64), status="failed")]
    assert 100 not in statuses(tune(OFFERS, "full", blamed, force=True, blamed=blamed))


def test_a_problem_beyond_the_memory_is_refused(device):
    huge = Form.of(Problem.parse({"input": [2**20, 1024, 4096], "filter": [4, 1024, 3]}))
    with pytest.raises(TooLarge, match="GiB of device memory"):
        finish(Tuner(device).tune(huge, "fast"))


def test_run_verifies_an_unmeasured_variant(device, planted, install):
    install(device, planted.DropsTap())
    form = Form.of(planted.PROBLEM)
    inputs = {role: np.ones(form.shape(role), np.float32) for role in form.inputs}
    with pytest.raises(WrongResult, match="drops_tap gives"):
        Tuner(device).run(form, Variant.of("drops_tap"), inputs, verify=True)
    outputs, _ = Tuner(device).run(form, Variant.of([*FAMILIES][-1]), inputs, verify=True)
    assert outputs["y"].max() == 6 * 3 * 3


def test_a_first_run_gets_little_time_once_there_is_a_leader(cpu, install):
    install(cpu, Paced((100, 0, True), (110, 0, True)))
    limits = {}
    for candidate, limit_s in Tuner(cpu).tune(FORM):
        if candidate and candidate.workspace_bytes is not None:
            limits.setdefault(candidate.algorithm.parameters.get("us", "naive"), limit_s)
    assert limits[110] < 60 <= min(limits[100], limits["naive"])


def test_fast_drops_the_offers_that_rank_below_one_that_timed_out(tune):
    blamed = [Result(algorithm=paced(110, 128), status="timeout")]
    found = statuses(tune(OFFERS, "fast", blamed, blamed=blamed))
    assert found == {100: "ok", 120: "skipped", 130: "skipped", 90: "skipped", "naive": "ok"}


def test_fast_holds_a_lone_variant_against_the_naive_one(tune):
    assert statuses(tune([(100, 0, True)], "fast")) == {100: "ok", "naive": "ok"}
