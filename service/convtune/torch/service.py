"""All that a job says to the service. None of it happens inside a step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from convkernels.errors import ConvtuneError
from convkernels.problem import Problem
from convkernels.target import Target
from convtune import runtime
from convtune.client import Client, Wishes
from convtune.connection import Unreachable
from convtune.progress import follow
from convtune.schemas.responses import Answer, Job
from convtune.torch.plans import Entry

# Tuning for a later run gives way to jobs that are waiting.
BACKGROUND_PRIORITY = 900

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    client: Client
    target: Target
    workspace_limit: int
    reproducible: bool

    def entries(self, problems: Sequence[Problem], budget_s: float) -> list[Entry]:
        """Have the problems tuned in this order, and ask once. Times are still the service's."""
        try:
            failures, untuned = self._tune(problems, budget_s)
            wishes: Wishes = {
                "device": self.target.id,
                "workspace_limit": self.workspace_limit,
                "require": ["reproducible"] if self.reproducible else [],
            }
            anyones = self.client.best_many(problems, **wishes)
            wishes["versions"] = self.target.versions
            ours = self.client.best_many(problems, **wishes)
            return [
                self._entry(own, best, failures.get(problem.key, untuned))
                for problem, own, best in zip(problems, ours, anyones, strict=True)
            ]
        except ConvtuneError as error:
            log.warning("convtune leaves %d ops to PyTorch: %s", len(problems), error)
            return [Entry(reason=str(error), pending=True)] * len(problems)

    def submit(self, problems: Sequence[Problem], priority: int | None = None) -> Job:
        """To a worker with this job's versions if one is alive, and otherwise to any."""
        target = self.target
        alike = any(
            worker.alive and (worker.device, worker.versions) == (target.id, target.versions)
            for worker in self.client.workers()
        )
        versions = target.versions if alike else None
        return self.client.tune(
            problems, device=target.id, versions=versions, effort="fast", priority=priority
        )

    def _tune(self, problems: Sequence[Problem], budget_s: float) -> tuple[dict[str, str], str]:
        """The reasons of those that failed, and the reason of any other that stays untuned."""
        try:
            job = self.submit(problems)
        except ConvtuneError as error:
            # With a read token, or a full queue, what is already tuned is still worth having.
            if isinstance(error, Unreachable):
                raise
            log.warning("convtune could not submit its problems: %s", error)
            return {}, f"not tuned: {error}"
        job = follow(self.client, job, "the model", 0 if job.detail else budget_s)
        reasons = {failure.key: f"tuning failed: {failure.reason}" for failure in job.failures}
        return reasons, f"not tuned: {job.detail or f'the budget of {budget_s:g} s ran out'}"

    def _entry(
        self, own: Answer | ConvtuneError, best: Answer | ConvtuneError, untuned: str
    ) -> Entry:
        best_us, conflict = None, None
        if isinstance(best, Answer) and best.source != "heuristic":
            best_us = best.time_us
            conflict = runtime.version_conflict(runtime.description(best), self.target)
        if isinstance(own, ConvtuneError) or own.source == "heuristic":
            reason = str(own) if isinstance(own, ConvtuneError) else untuned
            return Entry(
                reason=f"the service's answer {conflict}" if conflict else reason, pending=True
            )
        lost_us = own.time_us - best_us if conflict and own.time_us and best_us else 0
        return Entry(
            answer=runtime.description(own),
            time_us=own.time_us,
            pytorch_us=self._baseline_us(own.problem) if self.reproducible else None,
            version_cost_us=max(lost_us, 0),
        )

    def _baseline_us(self, problem: Problem) -> float | None:
        """cuDNN's own first choice stands in for PyTorch in a job that must not time it."""
        results = self.client.results(problem, device=self.target.id).results
        return next((result.time_us for result in results if result.baseline), None)
