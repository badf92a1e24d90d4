"""A job's entries as layers, and the sums over them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from convkernels.vocabulary import OPS, SPELLINGS
from convtune.store.reports import Line

_OP_OF_TOKEN = {SPELLINGS[op][0]: op for op in OPS}


@dataclass(frozen=True)
class Total:
    """Over the tuned entries, each as often as its layer occurs."""

    tuned: int
    time_us: float | None
    over_floor: float | None
    compared: int
    """The entries that cuDNN's first choice has a time for. The rest count towards no gain."""
    baseline_us: float | None
    gain: float | None

    @classmethod
    def of(cls, lines: Iterable[Line]) -> "Total":
        tuned = compared = 0
        time_us = floor_us = baseline_us = rival_us = 0.0
        for line in lines:
            if line.time_us and line.over_floor:
                tuned += 1
                time_us += line.repeats * line.time_us
                floor_us += line.repeats * line.time_us / line.over_floor
                if line.baseline_us:
                    compared += 1
                    baseline_us += line.repeats * line.baseline_us
                    rival_us += line.repeats * line.time_us
        return cls(
            tuned,
            time_us or None,
            time_us / floor_us if tuned else None,
            compared,
            baseline_us or None,
            baseline_us / rival_us if compared else None,
        )


@dataclass
class Layer:
    number: int
    first: Line
    ops: dict[str, Line] = field(default_factory=dict)

    @property
    def time_us(self) -> float:
        return sum(line.repeats * (line.time_us or 0) for line in self.ops.values())

    @property
    def total(self) -> Total:
        return Total.of(self.ops.values())


def op_of(line: Line) -> str:
    return _OP_OF_TOKEN[line.key.partition(".")[0]]


def layers(lines: Iterable[Line]) -> list[Layer]:
    """Neighbours that differ only in their op are one layer."""
    found: list[Layer] = []
    last = None
    for line in lines:
        identity, op = (line.layer, line.repeats, line.key.partition(".")[2]), op_of(line)
        if identity != last or op in found[-1].ops:
            found.append(Layer(len(found) + 1, line))
        found[-1].ops[op], last = line, identity
    return found


def by_family(lines: Iterable[Line]) -> dict[str, Total]:
    """By the winner's family, the costliest first."""
    won: dict[str, list[Line]] = {}
    for line in lines:
        if line.family:
            won.setdefault(line.family, []).append(line)
    totals = {family: Total.of(own) for family, own in won.items()}
    return dict(sorted(totals.items(), key=lambda item: -(item[1].time_us or 0)))


def by_layout(lines: Sequence[Line]) -> dict[str, Sequence[Line]]:
    """The two halves of a `layout=any` job, which are alternatives and must not be added up."""
    first, last = lines[::2], lines[1::2]
    twins = [line.key.replace(".nchw.", ".nhwc.") for line in first if ".nchw." in line.key]
    if len(first) == len(last) and twins == [line.key for line in last]:
        return {"channels_first": first, "channels_last": last}
    return {}
