"""Every variant on offer, on random problems over all fields, against the whole reference.

CONVTUNE_RANDOM_PROBLEMS sets how many a GPU gets; pytest-xdist shares them out.
"""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing import get_context

import numpy as np
import pytest

from convkernels.algorithms.catalog import describe, lower, menu
from convkernels.algorithms.registry import FAMILIES
from convkernels.arrays import NUMPY_DTYPES, rounded
from convkernels.devices import open_device
from convkernels.errors import DeviceLost, Unavailable, WrongResult
from convkernels.form import Form
from convkernels.measure.memory import Arena
from convkernels.measure.reference import logical, reference
from convkernels.measure.trials import random_trial
from convkernels.measure.verify import Verifier
from convkernels.variant import Variant
from tests.problems import random_problem

_ON_GPU = int(os.environ.get("CONVTUNE_RANDOM_PROBLEMS", "40"))
CASES = [("cpu", seed) for seed in range(100)] + [
    pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(_ON_GPU)
]
opened = cache(open_device)


class Exam:
    """One set of inputs, marked on the host, so that the verifier is held to account too."""

    def __init__(self, device, form, seed):
        self.device, self.form, self.trial = device, form, random_trial(form)
        self.arena, rng, whole = Arena(device, form), np.random.default_rng(seed), {}
        for role, pattern in self.trial.patterns.items():
            view = form.views()[role]
            values = rounded(rng.uniform(-1, 1, view.size) * pattern.amplitude, view.dtype)
            device.write(self.arena.pointers[role], values)
            whole[role] = logical(form, role, values)
        self.expected = reference(form, whole, self.trial.scales)
        if form.result_dtype == "int8":
            self.expected[form.result] = self.expected[form.result].clip(-128, 127)

    def passes(self, plan):
        try:
            self.arena.run_guarded(plan, self.trial.scales)
        except WrongResult:
            return False
        return all(self._close(role) for role in self.form.outputs)

    def _close(self, role):
        view = self.form.views()[role]
        found = np.empty(view.size, NUMPY_DTYPES[view.dtype])
        self.device.read(self.arena.pointers[role], found)
        tolerance = self.trial.tolerances[role]
        return np.allclose(logical(self.form, role, found), self.expected[role], *tolerance)


def offered(form, target, fatal, trail):
    for name in FAMILIES:
        if Variant.parse(f"{name}(cudnn)") not in fatal:
            trail.write_text("our_offers")
            menu(form, target, on_device=False, only=name)
            trail.write_text(f"{name}(cudnn)")  # Only cuDNN's heuristics are left to crash.
            yield from (offer.variant for offer in menu(form, target, only=name).offers)


def examine(kind, seed, fatal, trail):
    """Returns notes. `trail` gets each variant before it is built. `fatal` ones are left out."""
    device, problem = opened(kind), random_problem(random.Random(seed))
    form = Form.of(problem)
    exam, verifier = Exam(device, form, seed), Verifier(device, form)
    notes, verified, dependable = [], set(), False
    for variant in offered(form, device.target, fatal, trail):
        if variant in fatal:
            continue
        trail.write_text(str(variant))
        try:
            program = lower(form, variant, device.target)
            declared = describe(form, variant, program).attributes
            plan = device.load(program, form.views().values())
        except Unavailable:
            continue
        right, lineage = exam.passes(plan), tuple(link.name for link in variant.chain)
        notes.append(("ran", lineage[-1]))
        if right and lineage in verified:
            continue
        verified.add(lineage)
        verdict = verifier.verify(plan, declared)
        message = f"{problem.key} {variant} {verdict.reason}"
        assert right or verdict.status == "wrong", message
        if verdict.status == "wrong" and lineage[-1] == "cudnn":
            notes.append(("wrong", message))
        else:
            assert verdict.status == "ok", message
            dependable |= "reproducible" in verdict.attributes and not plan.workspace_bytes
    assert dependable, problem.key
    return notes


@cache
def examiner():
    return ProcessPoolExecutor(1, get_context("spawn"))


@pytest.fixture(scope="module", autouse=True)
def dismiss_examiner():
    yield
    examiner().shutdown()
    examiner.cache_clear()


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_every_variant_is_right(tmp_path, record_property, kind, seed):
    """A plan of cuDNN may be wrong or fatal, as long as it is found out. Our own code may not."""
    fatal, trail = set(), tmp_path / "variant"
    while True:
        try:
            notes = examiner().submit(examine, kind, seed, fatal, trail).result()
            break
        except (BrokenProcessPool, DeviceLost) as fault:
            examiner().shutdown()
            examiner.cache_clear()
            culprit = Variant.parse(trail.read_text())
            assert culprit.chain[-1].name == "cudnn", f"{culprit}: {fault}"
            assert culprit not in fatal
            fatal.add(culprit)
            record_property("fatal", f"{culprit}: {fault}")
    for name, value in notes:
        record_property(name, value)
