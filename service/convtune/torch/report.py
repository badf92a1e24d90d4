"""Report: what `accelerate` did with each layer, and what has happened since."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from convkernels.vocabulary import Op
from convtune.terminal import size
from convtune.torch.layer import Counts


@dataclass(frozen=True)
class Line:
    """One op of one module's convolution. Times are those of one call."""

    module: str
    op: Op
    key: str | None
    count: int
    reason: str | None
    """Why PyTorch keeps the op, if it does."""
    algorithm: str | None = None
    time_us: float | None = None
    pytorch_us: float | None = None
    gain_us: float | None = None
    workspace_bytes: int = 0
    version_cost_us: float = 0
    """What a faster plan, which needs other library versions than this job's, would save."""

    @property
    def replaced(self) -> bool:
        return self.reason is None


@dataclass(frozen=True, repr=False)
class Report:
    lines: tuple[Line, ...] = ()
    device: str | None = None
    mode: str | None = None
    off: str | None = None
    """Why nothing was tried at all."""
    _counts: Counts = field(default_factory=Counts)
    _save: Callable[[Path], None] | None = None
    _remove: Callable[[], None] | None = None

    @property
    def gain_us(self) -> float:
        """The device time that a step should save."""
        return sum(line.count * (line.gain_us or 0) for line in self.lines if line.replaced)

    @property
    def workspace_bytes(self) -> int:
        """The most that is in use at once."""
        return max((line.workspace_bytes for line in self.lines if line.replaced), default=0)

    @property
    def version_cost_us(self) -> float:
        return sum(line.count * line.version_cost_us for line in self.lines)

    @property
    def replayed(self) -> int:
        """The ops that have run on a plan so far. A CUDA graph's count once, at capture."""
        return self._counts.replayed

    @property
    def fallbacks(self) -> Counter[str]:
        """The calls that have gone to PyTorch unplanned so far, by reason."""
        return self._counts.fallbacks.copy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plans, with the shapes that were unseen so far. If `off`, there are none."""
        if self._save:
            self._save(Path(path))

    def remove(self) -> None:
        """Give every convolution back to PyTorch."""
        if self._remove:
            self._remove()

    @property
    def summary(self) -> str:
        if self.off:
            return f"convtune is off: {self.off}"
        replaced = sum(line.replaced for line in self.lines)
        text = (
            f"convtune replaces {replaced} of {len(self.lines)} ops on {self.device} "
            f"({self.mode}): {self.gain_us / 1e3:.2f} ms less a step, "
            f"{size(self.workspace_bytes)} of workspace"
        )
        if self.version_cost_us:
            text += (
                f"; the service's library versions would save {self.version_cost_us:.0f} us more"
            )
        return text

    def __str__(self) -> str:
        header = "module", "op", "count", "PyTorch us", "convtune us", "gain us", "workspace"
        rows = [(*header, "algorithm, or why PyTorch keeps it"), *map(_cells, self.lines)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = "<<>>>>><"
        table = [
            "  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
            for row in (rows if self.lines else ())
        ]
        since = [f"fell back {count} times: {why}" for why, count in self.fallbacks.most_common()]
        return "\n".join([*table, self.summary, *since])

    def __repr__(self) -> str:
        return f"<{self.summary}>"


def _cells(line: Line) -> tuple[str, ...]:
    times = (
        "" if us is None else f"{us:.1f}" for us in (line.pytorch_us, line.time_us, line.gain_us)
    )
    workspace = size(line.workspace_bytes if line.replaced else None) or ""
    outcome = f"PyTorch: {line.reason}" if line.reason else str(line.algorithm)
    if line.version_cost_us:
        outcome += f" (versions cost {line.version_cost_us:.1f} us)"
    return line.module or "(model)", line.op, str(line.count), *times, workspace, outcome
