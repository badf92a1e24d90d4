"""Verification catches each kind of fault, and corrects each attribute."""

import random

import numpy as np
import pytest

from convkernels.algorithms.contract import Algorithm
from convkernels.algorithms.registry import FAMILIES
from convkernels.form import Form
from convkernels.measure import places
from convkernels.measure.nonfinite import count_touched, plants
from convkernels.measure.reference import reference
from convkernels.measure.tuner import Tuner, finish
from convkernels.measure.verify import check
from convkernels.problem import Problem
from convkernels.variant import Variant
from tests.problems import random_problem

SMALL = {"input": [3, 4, 9, 8], "filter": [6, 4, 3, 3], "padding": 1}


def form_of(**fields):
    return Form.of(Problem.parse({**SMALL, **fields}))


def tampered(after=None, before=None):
    """The naive algorithm, with `before` run on copies of its factors and `after` on everything."""

    class Tampered(Algorithm):
        name, summary, dtypes = "tampered", "", ("float32", "bfloat16", "int8")

        def attributes(self, form, variant):
            return {"reproducible"}

        def lower(self, program, form, views, variant):
            copies = {role: program.scratch_like(views[role]) for role in form.factors}
            for role, copy in copies.items():
                program.numpy(np.copyto, copy, views[role])
            if before:
                program.numpy(before, *copies.values())
            FAMILIES["naive"].lower(program, form, {**views, **copies}, Variant.of("naive"))
            if after:
                program.numpy(after, *(views[role] for role in (*form.factors, form.result)))

    return Tampered()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("DropsTap", "gives"),
        ("SkipsLastRow", "gives nan"),
        ("Overruns", "writes past its output"),
        ("NeedsZeroedWorkspace", "gives nan"),
    ],
)
def test_planted_faults_are_wrong(device, planted, install, name, reason):
    family = getattr(planted, name)()
    install(device, family)
    results = finish(Tuner(device).tune(Form.of(planted.PROBLEM)))
    faulty, general = sorted(results, key=lambda result: result.algorithm.name != family.name)
    assert (faulty.status, general.status) == ("wrong", "ok")
    assert reason in faulty.reason


def as_tf32(*factors):
    for factor in factors:
        factor.view(np.uint32)[...] &= 0xFFFFE000


def lose_last_term(x, y):
    y[-1, :, -1, -1, -1] = 0


def leak_to_next_sample(x, w, y):
    y[2] += 0 * x[1].sum()


@pytest.mark.parametrize(
    ("fields", "family", "reason"),
    [
        ({}, tampered(before=as_tf32), "gives"),
        (
            {"input": [8, 2, 500, 500], "filter": [2, 2, 1, 1], "padding": 0}
            | {"op": "wgrad", "dtype": "bf16"},
            tampered(before=lose_last_term),
            "on exact inputs",
        ),
        ({}, tampered(lambda x, w, y: x.fill(0)), "writes to an input"),
        ({"activation": "relu"}, tampered(lambda x, w, y: np.fmax(y, 0, out=y)), "loses"),
        ({}, tampered(leak_to_next_sample), "another sample"),
        ({"dtype": "int8"}, tampered(lambda x, w, y: np.add(y, 1, out=y)), "gives"),
    ],
    ids=["tf32", "one term in two million", "input", "relu drops nan", "leak", "int8 off by one"],
)
def test_subtle_faults_are_wrong(cpu, install, fields, family, reason):
    install(cpu, family)
    verdict = check(cpu, form_of(**fields), Variant.of("tampered"))
    assert verdict.status == "wrong"
    assert reason in verdict.reason


def test_tf32_passes_where_it_is_permitted(cpu, install):
    install(cpu, tampered(before=as_tf32))
    verdict = check(cpu, form_of(compute="tf32"), Variant.of("tampered"))
    assert verdict.status == "ok"
    assert 1e-4 < verdict.error < 1e-2


@pytest.mark.parametrize("faulty_first", [True, False])
def test_one_wrong_element_outside_the_sample_is_found(cpu, install, monkeypatch, faulty_first):
    form = form_of(input=[4, 4, 64, 64])
    sampled = {tuple(place) for place in places.sample(form, "y")}
    spot = next(p for p in ((0, 2, 0, 30, i) for i in range(64)) if p not in sampled)

    def spoil(x, w, y):
        y[spot] += 1

    install(cpu, tampered(spoil))
    assert check(cpu, form, Variant.of("tampered")).status == "ok"
    by_name = lambda c: (c.description.algorithm.name == "tampered") != faulty_first  # noqa: E731
    monkeypatch.setattr(
        "convkernels.measure.search.fastest_first", lambda racing: sorted(racing, key=by_name)
    )
    statuses = {r.algorithm.name: r.status for r in finish(Tuner(cpu).tune(form))}
    assert statuses == {"tampered": "wrong", "naive": "ok"}


def test_each_of_many_faults_outside_the_sample_is_found(cpu, install, monkeypatch):
    form = form_of(input=[4, 4, 64, 64])
    sampled = {tuple(place) for place in places.sample(form, "y")}
    spots = [p for p in ((0, 2, 0, 30, i) for i in range(64)) if p not in sampled][:8]
    families = [tampered(lambda x, w, y, spot=spot: np.add.at(y, spot, 1)) for spot in spots]
    for rank, family in enumerate(families):
        family.name = f"faulty{rank}"
    install(cpu, *families)
    monkeypatch.setattr("convkernels.measure.search.fastest_first", list)
    results = finish(Tuner(cpu).tune(form))
    assert [r.algorithm.name for r in results if r.status != "wrong"] == ["naive"]


def jitter(x, w, y):
    y *= 1 + 2**-20 * np.random.default_rng().standard_normal(y.shape)


def spread(x, w, y):
    y += 0 * x.sum(axis=(1, 2, 3, 4), keepdims=True)


@pytest.mark.parametrize(
    ("after", "attributes"),
    [
        (None, {"reproducible"}),
        (jitter, {"accuracy_depend_on_batch"}),
        (spread, {"reproducible", "spreads_nonfinite"}),
        (
            lambda x, w, y: np.multiply(y, 1 + 2**-22 * len(y), out=y),
            {"reproducible", "accuracy_depend_on_batch"},
        ),
    ],
)
def test_attributes_are_corrected(cpu, install, after, attributes):
    install(cpu, tampered(after))
    with np.errstate(invalid="ignore"):
        results = finish(Tuner(cpu).tune(form_of()))
    (result,) = (r for r in results if r.algorithm.name == "tampered")
    assert (result.status, result.attributes) == ("ok", attributes)


def test_a_plant_knows_the_outputs_that_it_touches():
    rng, seen = random.Random(5), 0
    for _ in range(150):
        form = Form.of(random_problem(rng, dtype="float32")).linear()
        if not (planted := plants(form)):
            continue
        factors = {role: np.ones(form.shape(role)) for role in form.factors}
        for plant in planted:
            factors[form.factors[0]][tuple(plant.place[0])] = np.nan
            touched = np.isnan(reference(form, factors)[form.result])
            assert touched[tuple(plant.sampled.T)].all(), form
        assert touched.sum() == count_touched(*planted) > 0, form
        seen += 1
    assert seen > 100
