"""Verification: a plan on each trial, against float64 and against plans that passed before."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convkernels.algorithms.catalog import describe, lower
from convkernels.arrays import Array
from convkernels.devices.base import Buffer, Device
from convkernels.errors import TooLarge, Unavailable, WrongResult
from convkernels.form import Form, Role
from convkernels.measure import places
from convkernels.measure.cuda_probes import CudaProbes
from convkernels.measure.memory import NAN_BYTE, Arena
from convkernels.measure.nonfinite import count_touched, plants
from convkernels.measure.probes import NumpyProbes, Span, Tolerance
from convkernels.measure.trials import ROUNDOFF, Trial, exact_trial, random_trial
from convkernels.plan import Plan
from convkernels.result import Status
from convkernels.steps.epilogue import apply_epilogue
from convkernels.variant import Attribute, Variant

_INTEGER_POISON = 0x80


class Verdict(NamedTuple):
    status: Status
    reason: str | None = None
    error: float | None = None
    attributes: frozenset[Attribute] = frozenset()


@dataclass
class _Evidence:
    """What one output should hold on one trial."""

    places: Array
    values: Array
    anchor: Buffer | None = None
    """The whole output of the first plan that passed, memory permitting."""


class Verifier:
    def __init__(self, device: Device, form: Form) -> None:
        """Raises TooLarge."""
        self.device, self.form = device, form
        self.arena = Arena(device, form)
        self.retractions = 0
        """Counts the anchors found to be wrong. Each one voids the verdicts before it."""
        self._probes = CudaProbes(device) if device.target.kind == "cuda" else NumpyProbes()
        self._views = form.views()
        self._random, self._exact = random_trial(form), exact_trial(form)
        self._plants = plants(form)
        self._evidence: dict[tuple[str, Role], _Evidence] = {}
        self._loaded: Trial | None = None
        self._checksum = 0

    def runner(self, plan: Plan) -> Callable[[], None]:
        """An unchecked run on random inputs, for timing."""
        self._load(self._random)
        self.arena.make_room(plan)
        return lambda: self.arena.run(plan, self._random.scales)

    def verify(
        self, plan: Plan, declared: frozenset[Attribute], alone: Plan | None = None
    ) -> Verdict:
        """`alone` is the same variant at batch 1, if its results are to be compared."""
        self.arena.make_room(plan)
        self._loaded = None  # An unchecked run may have written anywhere.
        unanchored = not any(evidence.anchor for evidence in self._evidence.values())
        attributes = set(declared)
        try:
            self._try(plan, self._exact)
            error = self._try(plan, self._random)
            first_sample = self._output_checksums(self.form.batch) if alone else None
            if not self._repeats(plan):
                attributes.discard("reproducible")
            if alone:
                self._run(alone, self._random)
                if self._output_checksums(self.form.batch) != first_sample:
                    attributes.add("accuracy_depend_on_batch")
            if self._spreads(plan):
                attributes.add("spreads_nonfinite")
        except WrongResult as fault:
            self.arena.wipe()
            self._loaded = None
            if unanchored:
                self._drop_anchors()
            return Verdict("wrong", str(fault), attributes=declared)
        return Verdict("ok", error=error, attributes=frozenset(attributes))

    def _span(self, role: Role) -> Span:
        return Span(self.arena.pointers[role], self._views[role].dtype, self._views[role].size)

    def _gather(self, role: Role, where: Array) -> Array:
        return self._probes.gather(self._span(role), places.indices(self._views[role], where))

    def _scatter(self, role: Role, where: Array, value: float) -> None:
        self._probes.scatter(self._span(role), places.indices(self._views[role], where), value)

    def _drop_anchors(self) -> None:
        for evidence in self._evidence.values():
            evidence.anchor = None

    def _load(self, trial: Trial) -> None:
        if self._loaded is trial:
            return
        for seed, (role, pattern) in enumerate(trial.patterns.items(), start=1):
            self._probes.fill(self._span(role), pattern, seed)
        if trial.forced:
            role, where = trial.forced
            self._scatter(role, where, trial.patterns[role].amplitude)
        self._loaded, self._checksum = trial, self._probes.checksum(*self.arena.read_only)

    def _run(self, plan: Plan, trial: Trial, poison: int = NAN_BYTE) -> None:
        self._load(trial)
        self.arena.run_guarded(plan, trial.scales, poison)

    def _try(self, plan: Plan, trial: Trial) -> float:
        """The largest error, over the reference's RMS."""
        self._run(plan, trial, NAN_BYTE if ROUNDOFF[self.form.result_dtype] else _INTEGER_POISON)
        if self._probes.checksum(*self.arena.read_only) != self._checksum:
            raise WrongResult("writes to an input, or before its output")
        return max(self._inspect(trial, role) for role in self.form.outputs)

    def _inspect(self, trial: Trial, role: Role) -> float:
        span, tolerance = self._span(role), trial.tolerances[role]
        if (trial.name, role) not in self._evidence:
            where = places.sample(self.form, role)
            self._evidence[trial.name, role] = _Evidence(where, self._expected(trial, role, where))
        evidence = self._evidence[trial.name, role]
        anchor = evidence.anchor.address if evidence.anchor else None
        both = Tolerance(2.1 * tolerance.relative, 2.1 * tolerance.absolute)
        disputed = self._probes.mismatches(span, anchor, both)
        if disputed.total:  # The reference settles it, now and for every later plan.
            where = places.places_of(self._views[role], disputed.examples)
            evidence.places = np.concatenate([evidence.places, where])
            evidence.values = np.concatenate([evidence.values, self._expected(trial, role, where)])
        found = self._gather(role, evidence.places)
        close = np.isclose(found, evidence.values, *tolerance)
        if not close.all():
            index = close.argmin()
            raise WrongResult(
                f"gives {found[index]:.6g} for {evidence.values[index]:.6g} on {trial.name}, at "
                f"{role}{evidence.places[index].tolist()} and {np.sum(~close) - 1} other places "
                f"of {close.size}"
            )
        if disputed.total:
            self.retractions += 1
            self._drop_anchors()
        if not evidence.anchor:
            with suppress(TooLarge):
                evidence.anchor = self.device.allocate(self._views[role].nbytes)
                self._probes.copy(span, evidence.anchor.address)
        rms = np.sqrt(np.mean(evidence.values**2))
        return float(np.abs(found - evidence.values).max() / (rms or 1))

    def _expected(self, trial: Trial, role: Role, where: Array) -> Array:
        form = self.form
        if role == "grad_bias" and form.bias == "full":
            return self._gather(form.bias_operand, where)
        sums = self._probes.sums(form, self.arena.pointers, role, where)
        if form.result == "w":
            return sums
        in_bias = where if form.bias == "full" else where[:, 1:2]
        bias = self._gather("bias", in_bias) if form.bias else None
        residual = self._gather("residual", where) if form.residual else None
        values = apply_epilogue(form, sums, bias, residual, trial.scales)
        return values.clip(-128, 127) if form.result_dtype == "int8" else values

    def _output_checksums(self, parts: int = 1) -> list[int]:
        """Of each output, or of the first of its equal parts."""
        return [
            self._probes.checksum(self.arena.pointers[role], self._views[role].nbytes // parts)
            for role in self.form.outputs
        ]

    def _repeats(self, plan: Plan) -> bool:
        """Integer outputs have no NaN, so there an unwritten element shows as a changed one."""
        before = self._output_checksums()
        self._run(plan, self._random)
        if self._output_checksums() == before:
            return True
        if self.form.dtype == "int8":
            raise WrongResult("gives integer sums that change from run to run")
        for role in self.form.outputs:
            self._inspect(self._random, role)
        return False

    def _spreads(self, plan: Plan) -> bool:
        form, result = self.form, self._span(self.form.result)
        if not self._plants:
            return False
        for plant in self._plants:
            self._scatter(form.factors[0], plant.place, plant.value)
        self._run(plan, self._random)
        self._loaded = None
        for plant in self._plants:
            if np.isfinite(self._gather(form.result, plant.sampled)).any():
                raise WrongResult(f"loses an input's {plant.value} on the way to the output")
        found = self._probes.mismatches(result, None, Tolerance())
        samples = {index * form.batch // result.size for index in (found.first, found.last)}
        if form.result != "w" and samples != {self._plants[0].place[0, 0]}:
            raise WrongResult("spreads an input's inf or nan to another sample")
        return found.total > count_touched(*self._plants)


def check(device: Device, form: Form, variant: Variant) -> Verdict:
    """Build and verify one variant."""
    try:
        program = lower(form, variant, device.target)
        declared = describe(form, variant, program).attributes
        plan = device.load(program, form.views().values())
    except Unavailable as reason:
        return Verdict("unavailable", str(reason))
    return Verifier(device, form).verify(plan, declared)
