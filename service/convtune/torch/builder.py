"""Builder: answers made into replays and layers on this rank's device, each only once."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress

import torch

from convkernels.errors import Unavailable
from convkernels.problem import Problem
from convkernels.result import Description
from convkernels.vocabulary import OPS, Op
from convtune import runtime
from convtune.torch import calls
from convtune.torch.layer import Counts, Layer, Run, Shortcuts
from convtune.torch.replay import Replay

Answers = Mapping[Op, Description]


class Builder:
    def __init__(self, place: torch.device, workspace_limit: int) -> None:
        self.place, self.workspace_limit = place, workspace_limit
        with self._current():
            self.device = runtime.local_device(
                "cuda" if place.type == "cuda" else "cpu", place.index or 0
            )
        self.under_autocast = False
        """Whether the job's parameters are in float32, and copied for its 16-bit layers."""
        self._replays: dict[object, Replay] = {}

    def replay(self, layer: Problem, answers: Answers, casts: bool = False) -> Replay:
        if (identity := _identity(layer, answers, casts)) not in self._replays:
            calls.geometry_for(layer)
            with self._current():
                replay = Replay(layer, answers, self.device, self.place, casts)
            if replay.workspace_bytes > self.workspace_limit:
                raise Unavailable(f"needs {replay.workspace_bytes} bytes of workspace here")
            self._replays[identity] = replay
        return self._replays[identity]

    def layer(
        self, forward: Problem, answers: Answers, counts: Counts, reproducible: bool
    ) -> Layer:
        casts = self.under_autocast and forward.dtype != "float32"

        def whole(ops: Iterable[Op]) -> Run | None:
            if own := {op: answers[op] for op in ops if op in answers}:
                with suppress(Exception):  # As when the copies pass the workspace limit.
                    return self.replay(forward, own, casts).run
            return None

        runs = {op: self.replay(forward, {op: answer}).run for op, answer in answers.items()}
        shortcuts = Shortcuts(whole(OPS[:1]) if casts else None, whole(OPS[1:]), casts)
        return Layer(forward, runs, counts, reproducible, shortcuts)

    def compile_ahead(self, answers: Iterable[tuple[Problem, Description]]) -> None:
        wanted = [
            (problem, answer.algorithm)
            for problem, answer in answers
            if _identity(problem, {problem.op: answer}) not in self._replays
        ]
        with suppress(Exception):  # Building meets the same fault, and reports it for its op.
            runtime.compile_ahead(self.device, wanted)

    def _current(self) -> "torch.cuda.device | nullcontext[None]":
        return torch.cuda.device(self.place) if self.place.type == "cuda" else nullcontext()


def _identity(layer: Problem, answers: Answers, casts: bool = False) -> object:
    algorithms = [(op, answer.algorithm) for op, answer in answers.items()]
    return calls.with_op(layer, "forward").key, casts, *algorithms
