"""From the command line to the ops that are to be timed."""

import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from convkernels.errors import InvalidProblem
from convkernels.floor import layer_family
from convkernels.problem import Problem
from convtune.workloads import Defaults, network_names
from convtune.workloads.files import load


class Case(NamedTuple):
    """One op of one layer."""

    workload: str
    layer: int
    family: str
    count: int  # type: ignore[assignment]
    problem: Problem


def select(
    sources: Sequence[str],
    defaults: Defaults,
    bias: bool,
    ops: Sequence[str],
    families: Sequence[str],
    sample: int | None,
) -> list[Case]:
    """Raises InvalidProblem."""
    cases = _read(list(dict.fromkeys(sources)) or network_names(), defaults, bias)
    wanted_ops = {Defaults.parse({"op": op}).op for op in ops or ["all"]}
    present = sorted({case.family for case in cases})
    wanted_families = set() if families else set(present)
    for name in families:
        matches = {family for family in present if _bare(family).startswith(_bare(name))}
        if not matches:
            raise InvalidProblem("family", f"{name!r:.40} is not one of {', '.join(present)}")
        wanted_families |= matches
    cases = [c for c in cases if c.family in wanted_families and wanted_ops & {"all", c.problem.op}]
    if not cases:
        raise InvalidProblem("op", "no selected layer has it")
    layers = sorted({(case.workload, case.layer) for case in cases})
    kept = set(Random(0).sample(layers, min(sample or len(layers), len(layers))))
    return [case for case in cases if (case.workload, case.layer) in kept]


def _read(sources: Sequence[str], defaults: Defaults, bias: bool) -> list[Case]:
    workloads = [load(source, defaults) for source in sources]
    names = [workload.name for workload in workloads]
    cases = []
    for source, workload in zip(sources, workloads, strict=True):
        name = workload.name if workload.name and names.count(workload.name) == 1 else source
        for entry in workload.entries:
            layout = "channels_first" if entry.problem.rank == 1 else entry.problem.layout
            problem = entry.problem.replace(bias=bias, layout=layout)
            cases.append(Case(name, entry.layer, layer_family(problem), entry.count, problem))
    return cases


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
