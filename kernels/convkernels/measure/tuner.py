"""Tuner: what a worker asks of a device."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from convkernels.algorithms.catalog import Listings
from convkernels.algorithms.contract import Effort, Offer
from convkernels.arrays import Array
from convkernels.devices.base import Device, Timing
from convkernels.errors import WrongResult
from convkernels.form import Form, Role
from convkernels.measure.pruning import PRUNED
from convkernels.measure.search import Attempt, Search
from convkernels.measure.survey import Survey, survey
from convkernels.measure.verify import check
from convkernels.plan import UNSCALED
from convkernels.program import Scales
from convkernels.result import Result
from convkernels.variant import Variant

__all__ = ["Attempt", "Tuner", "finish"]

Tuning = Generator[Attempt, None, list[Result]]
_MOST_PREFETCHED, _SURVEY_PATIENCE_S = 256, 1.0


class Tuner:
    def __init__(self, device: Device, patience_s: float = 60.0) -> None:
        """`patience_s` is what any piece of work may take on top of the time for its arithmetic."""
        self.device = device
        self._patience_s = patience_s
        self._surveys: dict[tuple[Form, Effort], Future[Survey]] = {}

    def prefetch(self, form: Form, effort: Effort) -> None:
        """Start listing the offers and compiling the kernels of a form that will be tuned soon."""
        if (form, effort) in self._surveys:
            return
        if len(self._surveys) >= _MOST_PREFETCHED:
            self._surveys.pop(next(iter(self._surveys))).cancel()

        def compile_kernels(done: Future[Survey]) -> None:
            with suppress(Exception):  # Tuning meets the same fault, and records it.
                self.device.compile_ahead(done.result().kernels, urgent=False)

        future = self.device.work_ahead(partial(survey, form, self.device.target, effort))
        future.add_done_callback(compile_kernels)
        self._surveys[form, effort] = future

    def tune(
        self,
        form: Form,
        effort: Effort = "full",
        known: Sequence[Result] = (),
        force: bool = False,
        blamed: Sequence[Result] = (),
    ) -> Tuning:
        """Measure what `known` lacks, and return the rows that are new or changed.

        It yields before each piece of device work, so that its driver can do other work between
        two, and knows what to blame for a crash or a stall. Such variants come back in `blamed`,
        and are not run again even by `force`. Raises TooLarge and DeviceLost.
        """
        current = [result for result in known if result.runs_with(self.device.target.versions)]
        settled = [*([] if force else _settled(current, effort)), *blamed]
        listings = self._listings(form, effort)
        search = Search(self.device, form, effort, settled, listings, self._patience_s)
        earlier = [
            Offer(r.algorithm, r.status == "ok") for r in current if r.status in ("ok", "skipped")
        ]
        try:
            yield from search.run(earlier)
            rows = search.rows
        finally:
            del search
            self.device.trim()
        passed = {r.algorithm: r.generation for r in current if r.status == "ok"}
        generation = max(passed.values(), default=-1) + 1
        return [
            result.model_copy(update={"generation": passed.get(variant, generation)})
            for variant, result in rows.items()
            if force or result.status != "skipped" or variant not in passed
        ]

    def run(
        self,
        form: Form,
        variant: Variant,
        inputs: Mapping[Role, Array],
        scales: Scales = UNSCALED,
        verify: bool = False,
        into: Mapping[Role, Array] | None = None,
    ) -> tuple[dict[Role, Array], Timing]:
        """Run a variant on a caller's tensors. Raises Unavailable, TooLarge and WrongResult."""
        try:
            plan = self.device.build(form, variant)
            if verify and (verdict := check(self.device, form, variant)).status != "ok":
                raise WrongResult(f"{variant} {verdict.reason}")
            return self.device.execute(form, plan, inputs, scales, into)
        finally:
            self.device.trim()

    def _listings(self, form: Form, effort: Effort) -> Listings:
        """Those of its survey, if that is done or about to be. The search makes up the rest."""
        future = self._surveys.pop((form, effort), None)
        if future and not future.cancel():
            with suppress(Exception):
                return future.result(_SURVEY_PATIENCE_S).listings
        return {}


def finish(tuning: Tuning) -> list[Result]:
    """Drive a tuning to its end in this process."""
    while True:
        try:
            next(tuning)
        except StopIteration as end:
            results: list[Result] = end.value
            return results


def _settled(results: Sequence[Result], effort: Effort) -> list[Result]:
    """A `full` after a `fast` also repeats what passed, to test the attributes that it left out."""
    pruned = [r for r in results if r.status == "skipped" and (r.reason or "").startswith(PRUNED)]
    if effort == "full" and pruned:
        return [result for result in results if result.status not in ("ok", "skipped")]
    return list(results)
