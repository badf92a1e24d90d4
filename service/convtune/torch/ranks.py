"""Ranks: the processes of one job, of which the first decides for all."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as distributed


class Ranks:
    def __init__(self, group: "distributed.ProcessGroup | None", place: torch.device) -> None:
        self._group, self._place = group, place
        self._joined = distributed.is_available() and distributed.is_initialized()
        self.is_first = not self._joined or distributed.get_rank(group) == 0

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value on the first rank, and nothing on the others."""
        if not self._joined:
            return [value]
        values: list[Any] = [None] * distributed.get_world_size(self._group)
        with self._current():
            into = values if self.is_first else None
            distributed.gather_object(value, into, group=self._group, group_dst=0)
        return into or []

    def from_first[Value](self, work: Callable[[], Value]) -> Value:
        """What `work` returns or raises on the first rank, so that no rank is left waiting."""
        if not self._joined:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        with self._current():
            distributed.broadcast_object_list(outcome, group=self._group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        value: Value = outcome[0]
        return value

    def _current(self) -> Any:
        """NCCL sends objects through the current device."""
        return torch.cuda.device(self._place) if self._place.type == "cuda" else nullcontext()
