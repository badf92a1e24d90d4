"""Candidates in a race, and the rules for which of them still matter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median, quantiles
from typing import Any

from convkernels.devices.base import Timing
from convkernels.plan import Plan
from convkernels.result import Description, Result, Status
from convkernels.variant import Attribute

_CONTENDING = 1.12
"""Within this factor of what would beat it, a candidate is timed again and again."""
_FINALISTS = 8
"""With this many ahead of it, it stops after three runs."""
_MOST_RUNS, _RACE_BUDGET_US = 9, 10_000
_CALM_SPREAD, _CALM_SPREAD_US = 0.04, 0.5
_LIABILITIES: frozenset[Attribute] = frozenset(
    ["naive", "usable_depend_on_shape", "accuracy_depend_on_batch", "spreads_nonfinite"]
)


@dataclass(eq=False)
class Candidate:
    """A variant that was built and has run."""

    description: Description
    plan: Plan
    baseline: bool = False
    timings: list[Timing] = field(default_factory=list)
    time_us: float = inf
    """The median. Of two runs, the faster: a disturbance only ever adds time."""
    error: float | None = None
    """Set once it is verified."""

    def add(self, timing: Timing) -> None:
        self.timings.append(timing)
        times = [timing.device_us for timing in self.timings]
        self.time_us = median(times) if len(times) > 2 else min(times)

    @property
    def verified(self) -> bool:
        return self.error is not None

    @property
    def spread_us(self) -> float | None:
        if len(self.timings) < 3:
            return None
        low, _, high = quantiles((t.device_us for t in self.timings), n=4, method="inclusive")
        return high - low

    @property
    def unsettled(self) -> bool:
        """Whether it needs more runs. A wide spread means that something disturbed them."""
        runs = max(1, min(_MOST_RUNS, int(_RACE_BUDGET_US / max(self.time_us, 1)) | 1))
        runs = max(runs, 3) if self.time_us < 10 * _RACE_BUDGET_US else runs
        disturbed = (self.spread_us or 0) > _CALM_SPREAD * self.time_us + _CALM_SPREAD_US
        return len(self.timings) < runs * (3 if disturbed else 1)

    @property
    def dependable(self) -> bool:
        """Whether it meets the guarantee that every problem has: reproducible, no workspace."""
        return "reproducible" in self.description.attributes and not self.plan.workspace_bytes

    def beats(self, other: "Candidate", margin: float = 1.0) -> bool:
        """Whether no caller's limit on workspace or attributes could make `other` the answer."""
        ours, theirs = self.description.attributes, other.description.attributes
        return (
            self.time_us * margin <= other.time_us
            and self.plan.workspace_bytes <= other.plan.workspace_bytes
            and ("reproducible" in ours or "reproducible" not in theirs)
            and ours & _LIABILITIES <= theirs
        )

    def result(self) -> Result:
        return row(
            self.description,
            "ok",
            time_us=_significant(self.time_us),
            spread_us=self.spread_us and _significant(self.spread_us),
            host_us=_significant(median(timing.host_us for timing in self.timings)),
            error=self.error,
            baseline=self.baseline,
        )


def row(description: Description, status: Status, **found: Any) -> Result:
    return Result(**dict(description), status=status, **found)


def contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that are the answer under some limit, or close to it, and need more runs."""
    ranked = fastest_first(candidates)

    def contends(rank: int, candidate: Candidate) -> bool:
        ahead = [other for other in ranked[:rank] if other.beats(candidate)]
        if len(ahead) >= _FINALISTS and len(candidate.timings) >= 3:
            return False
        return not (ahead and ahead[0].beats(candidate, _CONTENDING)) and candidate.unsettled

    return [candidate for rank, candidate in enumerate(ranked) if contends(rank, candidate)]


def fastest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.time_us)


def _significant(value: float) -> float:
    """Three digits. Timings that differ by less are a tie, which the smaller workspace wins."""
    return float(f"{value:.3g}")
