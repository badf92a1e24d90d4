"""Planner: from a job's plans to the layers that it runs, on one rank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from time import monotonic

import torch

from convkernels.errors import DeviceLost, Unavailable
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune import runtime
from convtune.torch import calls
from convtune.torch.audition import audition, measure_overhead_us
from convtune.torch.decision import Candidate, Verdict, decide, host_price
from convtune.torch.layer import Counts, Layer
from convtune.torch.plans import Entry, Plans
from convtune.torch.replay import Replay
from convtune.torch.service import Service
from convtune.torch.trial import Disagreement


class Planner:
    def __init__(self, place: torch.device, workspace_limit: int) -> None:
        self.place, self.workspace_limit = place, workspace_limit
        self.deterministic = calls.deterministic()
        with self._current():
            self.device = runtime.local_device(
                "cuda" if place.type == "cuda" else "cpu", place.index or 0
            )
            self.target = self.device.target
        self._replays: dict[tuple[str, str], Replay] = {}

    def complete(
        self, plans: Plans, wanted: Mapping[str, int], service: Service | None, budget_s: float
    ) -> Plans:
        """The plans with an entry for each wanted key. Usable entries stay as they are."""
        entries = {key: Entry(reason="not in the plan file", pending=True) for key in wanted}
        entries |= plans.entries
        if service is None:
            return plans.model_copy(update={"entries": entries})
        # Another device's entries are of no use here, and must not pass for this one's.
        if plans.device != self.target.id:
            return self.complete(self.empty(plans), wanted, service, budget_s)
        deadline = monotonic() + budget_s
        missing = [
            Problem.from_key(key)
            for key, entry in entries.items()
            if entry.pending or (key in wanted and self._objection(plans, entry))
        ]
        missing.sort(key=lambda p: -wanted.get(p.key, 0) * floor_us(Form.of(p), self.target))
        answers = dict(
            zip(missing, service.entries(missing, budget_s), strict=True) if missing else ()
        )
        self._compile_ahead(answers.items())
        for problem, entry in answers.items():
            if problem.key not in wanted and monotonic() > deadline:
                continue  # Earlier runs' unseen shapes can be many, and other ranks are waiting.
            # An outage must not erase an answer that another run could still use.
            if entry.answer or entries[problem.key].answer is None:
                entries[problem.key] = self._auditioned(problem, entry)
        overhead_us = measure_overhead_us() if self.times_the_host(plans) else plans.overhead_us
        return plans.model_copy(update={"entries": entries, "overhead_us": overhead_us})

    def times_the_host(self, plans: Plans) -> bool:
        """Only a job that starts the plans does, so that later ones decide as it did."""
        begun = plans.overhead_us is not None or any(e.answer for e in plans.entries.values())
        return not self.deterministic and not (begun and plans.device == self.target.id)

    def empty(self, like: Plans | None = None) -> Plans:
        return Plans(device=self.target.id, mode=like.mode if like else "eager", entries={})

    def price(
        self, plans: Plans, route_us: Mapping[str, float], wanted: Mapping[str, int]
    ) -> float:
        """That of the host's time, in a step that runs each key so many times."""
        candidates = self._candidates(plans, route_us).items()
        return host_price([c._replace(calls=wanted.get(p.key, 0)) for p, c in candidates], plans)

    def layers(
        self, plans: Plans, route_us: Mapping[str, float], price: float, counts: Counts
    ) -> tuple[list[Layer], dict[str, Verdict]]:
        """The layers that have a plan for some op, and the verdict on every entry."""
        verdicts, chosen = {}, []
        for forward, candidate in self._candidates(plans, route_us).items():
            for op, verdict in decide(candidate, plans, price).items():
                problem = calls.with_op(forward, op)
                verdicts[problem.key] = verdict
                chosen += [] if verdict.reason else [(problem, candidate.entries[op])]
        self._compile_ahead(chosen)
        runs: dict[Problem, dict[Op, Replay]] = defaultdict(dict)
        for problem, entry in chosen:
            try:
                runs[calls.with_op(problem, "forward")][problem.op] = self._replay(problem, entry)
            except Exception as error:
                verdicts[problem.key] = Verdict(f"the plan does not build: {_first_line(error)}")
        return [
            Layer(forward, {op: r.run for op, r in replays.items()}, counts, self.deterministic)
            for forward, replays in runs.items()
            if replays
        ], verdicts

    def _candidates(self, plans: Plans, route_us: Mapping[str, float]) -> dict[Problem, Candidate]:
        grouped: dict[Problem, dict[Op, Entry]] = defaultdict(dict)
        for key, entry in plans.entries.items():
            problem, objection = Problem.from_key(key), self._objection(plans, entry)
            usable = Entry(reason=objection) if objection else entry
            grouped[calls.with_op(problem, "forward")][problem.op] = usable
        return {p: Candidate(entries, route_us.get(p.key, 0)) for p, entries in grouped.items()}

    def _objection(self, plans: Plans, entry: Entry) -> str | None:
        """Why this job may not use an answer that an earlier one was given."""
        if (answer := entry.answer) is None:
            return None
        if plans.device != self.target.id:
            return f"the plans are for {plans.device}, not {self.target.id}"
        if (answer.workspace_bytes or 0) > self.workspace_limit:
            return f"{answer.algorithm} needs {answer.workspace_bytes} bytes of workspace"
        if self.deterministic and "reproducible" not in answer.attributes:
            return f"{answer.algorithm} is not reproducible"
        conflict = runtime.version_conflict(answer, self.target)
        return conflict and f"{answer.algorithm} {conflict}"

    def _auditioned(self, problem: Problem, entry: Entry) -> Entry:
        if entry.answer is None:
            return entry
        try:
            replay = self._replay(problem, entry)
            return audition(entry, replay, self.device, self.place, not self.deterministic)
        except DeviceLost:
            raise
        except Exception as error:
            reason = f"{entry.answer.algorithm}: {_first_line(error)}"
            return Entry(reason=reason, pending=not isinstance(error, Disagreement))

    def _replay(self, problem: Problem, entry: Entry) -> Replay:
        assert entry.answer is not None
        identity = problem.key, str(entry.answer.algorithm)
        if identity not in self._replays:
            calls.geometry_for(problem)
            with self._current():
                plan = runtime.build(self.device, problem, entry.answer)
            if plan.workspace_bytes > self.workspace_limit:
                raise Unavailable(f"needs {plan.workspace_bytes} bytes of workspace here")
            self._replays[identity] = Replay(problem, plan, self.place)
        return self._replays[identity]

    def _compile_ahead(self, entries: Iterable[tuple[Problem, Entry]]) -> None:
        wanted = [
            (problem, entry.answer.algorithm)
            for problem, entry in entries
            if entry.answer and (problem.key, str(entry.answer.algorithm)) not in self._replays
        ]
        with suppress(Exception):  # Building meets the same fault, and reports it for its op.
            runtime.compile_ahead(self.device, wanted)

    def _current(self) -> "torch.cuda.device | nullcontext[None]":
        return torch.cuda.device(self.place) if self.place.type == "cuda" else nullcontext()


def _first_line(error: Exception) -> str:
    return (str(error) or repr(error)).partition("\n")[0][:300]
