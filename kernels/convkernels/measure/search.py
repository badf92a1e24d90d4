"""One tuning of one form: time the offers, race the contenders, verify whatever could win."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from convkernels.algorithms.catalog import (
    Listings,
    attributes,
    describe,
    lower,
    menu,
    needs_device,
    neighbours,
    outline,
    own_kernels,
)
from convkernels.algorithms.contract import Effort, Offer
from convkernels.algorithms.registry import FAMILIES
from convkernels.devices.base import Device, shuffled
from convkernels.errors import DeviceLost, TooLarge, Unavailable
from convkernels.form import Form
from convkernels.measure.pruning import (
    PRUNED,
    cheap_neighbours,
    is_futile,
    lineage,
    ties_with_baseline,
    worth_climbing,
    worth_trying,
)
from convkernels.measure.race import Candidate, contenders, fastest_first, row
from convkernels.measure.verify import Verifier
from convkernels.plan import Plan
from convkernels.program import Program
from convkernels.result import Description, Result, Status
from convkernels.variant import Variant

# A beaten candidate that is slower than both of these is not verified.
_SLUGGISH_US, _SLUGGISH_FACTOR = 50_000, 10
_SINGLE_RUN_US = 1_000
# How many of the leaders have their neighbours tried, in each round.
_CLIMBERS = {"fast": [2], "full": [2, 2, 2]}
# Time limits: see docs/measuring.md.
_SLOWEST_SHARE_OF_PEAK = 1 / 300
_LOADING_S, _MOST_LEADER_TIMES = 10, 100


class Attempt(NamedTuple):
    """Device work that is about to start: who is to blame if it crashes, and its time limit."""

    candidate: Description | None
    limit_s: float


Steps = Generator[Attempt, None, None]


class Search:
    def __init__(
        self,
        device: Device,
        form: Form,
        effort: Effort,
        settled: Sequence[Result],
        listings: Listings,
        patience_s: float,
    ) -> None:
        """`settled` variants are not tried again. `listings` were made ahead."""
        self.rows: dict[Variant, Result] = {}
        self._device, self._form, self._effort = device, form, effort
        self._settled = {result.algorithm: result for result in settled}
        self._listings = listings
        self._programs: dict[Variant, Program] = {}
        self._patience_s = patience_s
        gflops, gbps = device.target.fma_tflops * 1e3, device.target.bandwidth_gbps
        self._peak_s = (form.flops / gflops + form.nbytes / gbps) / 1e9
        self._entered: set[Variant] = set()
        self._racing: list[Candidate] = []

    def run(self, earlier: Sequence[Offer]) -> Steps:
        """Fills `rows`. Raises TooLarge and DeviceLost.

        `earlier` are the variants of past tunings, whose climbs went beyond the families' lists.
        """
        offers = yield from self._list()
        listed = {offer.variant for offer in offers}
        offers += [offer for offer in earlier if offer.variant not in listed]
        missing = [offer for offer in offers if offer.variant not in self._settled]
        wanted = list(worth_trying(offers, self._settled)) if self._effort == "fast" else missing
        if self._settled and not wanted and any(r.status == "ok" for r in self._settled.values()):
            return
        yield Attempt(None, self._limit_s(runs=1))
        self._compile_ahead([offer.variant for offer in wanted])
        self._verifier = Verifier(self._device, self._form)
        passed = [result for result in self._settled.values() if result.status == "ok"]
        if passed:
            incumbent = min(passed, key=lambda result: result.time_us or 0)
            yield from self._enter(incumbent.algorithm, incumbent.baseline)
        yield from self._enter_all(wanted)
        yield from self._refine()
        yield from self._decide()
        spare = [offer for offer in missing if offer.variant not in self._entered]
        if not any("reproducible" in r.attributes and not r.workspace_bytes for r in passed):
            yield from self._secure(spare)
        self._record(spare)

    def _list(self) -> Generator[Attempt, None, list[Offer]]:
        """A family at a time, so that a crash in cuDNN's heuristics costs only that family."""
        target, fast, offers = self._device.target, self._effort == "fast", []
        for name in FAMILIES:
            family = Variant.of(name)
            before = self._settled.get(family)
            if before and before.status in ("failed", "timeout"):
                continue
            yield Attempt(outline(family, target), self._limit_s(runs=0))
            found = menu(self._form, target, fast=fast, only=name, listings=self._listings)
            offers += found.offers
            if found.declined and not before:
                self._note(family, "unavailable", found.declined[name])
        return offers

    def _enter_all(self, offers: Sequence[Offer]) -> Steps:
        """The naive algorithms are slow, so effort=fast leaves them for `_secure`."""
        variants = [offer.variant for offer in offers]
        # PyTorch adds a bias in a pass of its own, and cuDNN's fused plans can be far slower.
        plain = "cudnn" if self._form == self._form.linear() else "unfused cudnn"
        first_choice = next((variant for variant in variants if lineage(variant) == plain), None)
        if any(result.baseline for result in self._settled.values()):
            first_choice = None
        for variant in variants:
            if self._effort == "full" or not (
                self._is_naive(variant)
                or is_futile(self._form, self._device.target, variant, self._racing)
            ):
                yield from self._enter(variant, variant == first_choice)

    def _enter(self, variant: Variant, baseline: bool = False) -> Steps:
        """Build a variant and give it a first time."""
        target = self._device.target
        self._entered.add(variant)
        yield Attempt(outline(variant, target), self._limit_s(runs=2))
        with self._blaming(variant):
            program = self._program(variant)
            description = describe(self._form, variant, program)
            plan = self._device.load(program, self._form.views().values())
            candidate = Candidate(description, plan, baseline)
            yield Attempt(description, self._first_run_limit_s(description))
            run = self._verifier.runner(plan)
            if target.kind == "cuda" and program.components:
                run()  # Loads the library's kernels, which can wait for the whole stream.
            candidate.add(self._device.time(run))
            if candidate.time_us < _SINGLE_RUN_US:
                candidate.add(self._device.time(run))
            self._racing.append(candidate)

    def _refine(self) -> Steps:
        """Climb from each of the leading variants through the neighbours that its family names."""
        form, target, fast = self._form, self._device.target, self._effort == "fast"
        for climbers in _CLIMBERS[self._effort]:
            yield Attempt(None, self._limit_s(runs=0))
            wanted: list[Variant] = []
            leaders = fastest_first(self._racing)[:climbers]
            for leader in worth_climbing(form, target, leaders) if fast else leaders:
                with suppress(Unavailable):
                    start = leader.description.algorithm
                    around = neighbours(form, start, target)
                    wanted += cheap_neighbours(form, target, start, around) if fast else around
            self._compile_ahead(wanted)
            for variant in wanted:
                if variant not in self._entered and variant not in self._settled:
                    yield from self._enter(variant)

    def _decide(self) -> Steps:
        """Race and verify in turns, since a wrong leader makes contenders of slower candidates."""
        while True:
            while heat := contenders(self._racing):
                for candidate in shuffled(heat):
                    yield Attempt(candidate.description, self._limit_s(runs=1))
                    with self._blaming(candidate.description.algorithm):
                        run = self._verifier.runner(candidate.plan)
                        candidate.add(self._device.time(run))
            unproven = next(filter(self._needs_proof, fastest_first(self._racing)), None)
            if not unproven:
                return
            yield from self._verify(unproven)

    def _needs_proof(self, candidate: Candidate) -> bool:
        if candidate.verified:
            return False
        settled = candidate.description.algorithm in self._settled
        if self._effort == "fast" and not settled and ties_with_baseline(candidate, self._racing):
            return False
        proven = [other for other in self._racing if other.verified]
        # The first has been sampled only. A second one compares the whole of both outputs.
        if len(proven) < 2 or not any(other.beats(candidate) for other in proven):
            return True
        if settled:
            return True
        if self._effort == "fast" and not candidate.baseline:
            return False
        best_us = min(other.time_us for other in proven)
        return candidate.time_us < max(_SLUGGISH_US, _SLUGGISH_FACTOR * best_us)

    def _verify(self, candidate: Candidate) -> Steps:
        description, retractions = candidate.description, self._verifier.retractions
        yield Attempt(description, self._limit_s(runs=6))
        with self._blaming(description.algorithm):
            alone = self._alone(description)
            verdict = self._verifier.verify(candidate.plan, description.attributes, alone)
            if retractions < self._verifier.retractions:
                for other in self._racing:
                    other.error = None
            if verdict.status == "ok":
                update = {"attributes": verdict.attributes}
                candidate.description = description.model_copy(update=update)
                candidate.error = verdict.error
            else:
                self._racing.remove(candidate)
                self.rows[description.algorithm] = row(description, "wrong", reason=verdict.reason)

    def _alone(self, description: Description) -> Plan | None:
        """The variant at batch 1. It may need kernels of its own, so effort=fast goes without."""
        form, promised = self._form, "accuracy_depend_on_batch" not in description.attributes
        if self._effort == "full" and promised and form.result != "w" and form.batch > 1:
            with suppress(Unavailable):
                return self._device.build(form.but(batch=1), description.algorithm)
        return None

    def _secure(self, spare: Sequence[Offer]) -> Steps:
        """Make sure of a second opinion, and of a reproducible answer without workspace."""
        for offer in spare:
            proven = [candidate for candidate in self._racing if candidate.verified]
            if len(proven) > 1 and any(candidate.dependable for candidate in proven):
                return
            if self._is_naive(offer.variant):
                yield from self._enter(offer.variant)
                yield from self._decide()

    def _record(self, spare: Sequence[Offer]) -> None:
        for candidate in self._racing:
            description = candidate.description
            why = PRUNED if self._effort == "fast" else "too slow to verify"
            reason = f"{why}: ran in {candidate.time_us:,.1f} us, no better than a verified variant"
            self.rows[description.algorithm] = (
                candidate.result()
                if candidate.verified
                else row(description, "skipped", reason=reason, baseline=candidate.baseline)
            )
        for offer in spare:
            if offer.variant not in self.rows:
                self._note(offer.variant, "skipped", f"{PRUNED}: unlikely to win")

    @contextmanager
    def _blaming(self, variant: Variant) -> Iterator[None]:
        """Whatever a variant raises is its own result, unless the device went down with it."""
        try:
            yield
        except DeviceLost:
            raise
        except Exception as error:
            self._device.synchronize()
            self._racing = [c for c in self._racing if c.description.algorithm != variant]
            if isinstance(error, Unavailable | TooLarge):
                self._note(variant, "unavailable", str(error))
            else:
                self._note(variant, "failed", f"{type(error).__name__}: {error}"[:500])

    def _note(self, variant: Variant, status: Status, reason: str) -> None:
        self.rows[variant] = row(outline(variant, self._device.target), status, reason=reason)

    def _program(self, variant: Variant) -> Program:
        if variant not in self._programs:
            self._programs[variant] = lower(self._form, variant, self._device.target)
        return self._programs[variant]

    def _compile_ahead(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            with suppress(Exception):  # It is raised again, and recorded, on entering.
                if not needs_device(variant):
                    self._device.compile_ahead(self._program(variant).kernels)
                elif variant.inner:
                    kernels = own_kernels(self._form, variant, self._device.target)
                    self._device.compile_ahead(kernels)

    def _is_naive(self, variant: Variant) -> bool:
        if variant.inner or needs_device(variant):
            return False
        try:
            return "naive" in attributes(self._form, variant)
        except Exception:
            return False

    def _first_run_limit_s(self, description: Description) -> float:
        """Some of cuDNN's last resorts run for minutes where the leader takes a millisecond."""
        limit_s = self._limit_s(runs=2)
        if not self._racing or "naive" in description.attributes:
            return limit_s
        leader_s = min(candidate.time_us for candidate in self._racing) / 1e6
        return min(limit_s, _LOADING_S + _MOST_LEADER_TIMES * leader_s)

    def _limit_s(self, runs: int) -> float:
        return self._patience_s + runs * self._peak_s / _SLOWEST_SHARE_OF_PEAK
