"""Planner: from a job's plans to the layers that it runs, on one rank."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

import torch

from convkernels.errors import ConvtuneError, DeviceLost
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Description
from convkernels.vocabulary import Op
from convtune import runtime
from convtune.torch import calls
from convtune.torch.audition import audition
from convtune.torch.builder import Builder
from convtune.torch.decision import Candidate, Verdict, decide, decide_ops, host_price, taken
from convtune.torch.host import COLD_FACTOR, measure_host_us
from convtune.torch.layer import Counts, Layer
from convtune.torch.plans import Entry, Plans
from convtune.torch.service import Service
from convtune.torch.trial import Disagreement

# A layer that saves this much is replaced whatever it costs the host, and is slow to time.
OBVIOUS_GAIN_US = 5000


class Planner:
    def __init__(self, place: torch.device, workspace_limit: int) -> None:
        self.place, self.workspace_limit = place, workspace_limit
        self.deterministic = calls.deterministic()
        self.builder = Builder(place, workspace_limit)
        self.target = self.builder.device.target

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
        self.builder.compile_ahead(
            (p, entry.answer) for p, entry in answers.items() if entry.answer
        )
        for problem, entry in answers.items():
            if problem.key not in wanted and monotonic() > deadline:
                continue  # Earlier runs' unseen shapes can be many, and other ranks are waiting.
            # An outage must not erase an answer that another run could still use.
            if entry.answer or entries[problem.key].answer is None:
                entries[problem.key] = self._auditioned(problem, entry)
        heard = {calls.with_op(p, "forward").key for p in answers if entries[p.key].pytorch_us}
        added_us = {key: us for key, us in plans.host_added_us.items() if key not in heard}
        plans = plans.model_copy(update={"entries": entries})
        for forward, candidate in self._candidates(plans, {}).items():
            if forward.key in heard and not self.deterministic:
                with suppress(ConvtuneError, RuntimeError):  # The decision then assumes a figure.
                    added_us |= self._host_added_us(forward, candidate.entries)
        return plans.model_copy(update={"host_added_us": added_us})

    def times_the_host(self, plans: Plans) -> bool:
        """Only a job that starts the plans does, so that later ones decide as it did."""
        begun = plans.slack_us is not None or any(e.answer for e in plans.entries.values())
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
            for op, verdict in decide(candidate, plans.mode, price).items():
                problem = calls.with_op(forward, op)
                verdicts[problem.key] = verdict
                if not verdict.reason and (answer := candidate.entries[op].answer):
                    chosen.append((problem, answer))
        self.builder.compile_ahead(chosen)
        built: dict[Problem, dict[Op, Description]] = defaultdict(dict)
        for problem, answer in chosen:
            try:
                self.builder.replay(problem, {problem.op: answer})
                built[calls.with_op(problem, "forward")][problem.op] = answer
            except Exception as error:
                verdicts[problem.key] = Verdict(f"the plan does not build: {_first_line(error)}")
        layers = [self.builder.layer(*each, counts, self.deterministic) for each in built.items()]
        return layers, verdicts

    def _candidates(self, plans: Plans, route_us: Mapping[str, float]) -> dict[Problem, Candidate]:
        grouped: dict[Problem, dict[Op, Entry]] = defaultdict(dict)
        for key, entry in plans.entries.items():
            problem, objection = Problem.from_key(key), self._objection(plans, entry)
            usable = Entry(reason=objection) if objection else entry
            grouped[calls.with_op(problem, "forward")][problem.op] = usable
        return {
            layer: Candidate(
                entries, plans.host_added_us.get(layer.key), route_us.get(layer.key, 0)
            )
            for layer, entries in grouped.items()
        }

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
            replay = self.builder.replay(problem, {problem.op: entry.answer})
            device, timed = self.builder.device, not self.deterministic
            return audition(problem, entry, replay, device, self.place, timed)
        except DeviceLost:
            raise
        except Exception as error:
            reason = f"{entry.answer.algorithm}: {_first_line(error)}"
            return Entry(reason=reason, pending=not isinstance(error, Disagreement))

    def _host_added_us(self, forward: Problem, entries: Mapping[Op, Entry]) -> dict[str, float]:
        """The layer's figure by its key, if the choice in an eager step may depend on it."""
        gains = taken(decide_ops(entries, "eager"))
        if not 0 < (saved_us := sum(gain or 0 for gain in gains.values())) < OBVIOUS_GAIN_US:
            return {}
        answers = {op: answer for op in gains if (answer := entries[op].answer)}
        layer = self.builder.layer(forward, answers, Counts(), reproducible=False)
        ours_us, theirs_us = measure_host_us(layer, entries, self.place)
        if self.place.type == "cpu":  # There the host's time holds the ops' own.
            return {forward.key: round(ours_us - theirs_us + saved_us, 1)}
        return {forward.key: round(COLD_FACTOR * ours_us - theirs_us, 1)}


def _first_line(error: Exception) -> str:
    return (str(error) or repr(error)).partition("\n")[0][:300]
