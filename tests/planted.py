"""Faulty algorithms for either device. Importing this module registers them.

A worker loads it through its `plugins` setting. They take only PROBLEM, and STATUSES says how
each has to be recorded.
"""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from convkernels.algorithms.contract import Algorithm
from convkernels.algorithms.registry import FAMILIES, register
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.program import Kernel
from convkernels.variant import Variant

PROBLEM = Problem.parse({"input": [2, 6, 13, 11], "filter": [10, 6, 3, 3], "padding": 1})
STALL_S = 120


def honest(program, form, views):
    name = "naive" if program.target.kind == "cpu" else "direct"
    FAMILIES[name].lower(program, form, views, Variant.of(name))


class Planted(Algorithm):
    summary = "A fault planted by the tests."

    def check(self, form, target):
        if form != Form.of(PROBLEM):
            raise Unavailable("is planted for another problem")

    def attributes(self, form, variant):
        return {"reproducible", "accuracy_depend_on_batch"}


class DropsTap(Planted):
    name, status = "drops_tap", "wrong"

    def lower(self, program, form, views, variant):
        depth, height, width = form.axes
        shorter = form.but(axes=(depth, height, width._replace(window=2)))
        honest(program, shorter, {**views, "w": views["w"].narrow(4, 0, 2)})


class SkipsLastRow(Planted):
    name, status = "skips_last_row", "wrong"

    def lower(self, program, form, views, variant):
        depth, height, width = form.axes
        shorter = form.but(axes=(depth, height._replace(y=height.y - 1), width))
        honest(program, shorter, {**views, "y": views["y"].narrow(3, 0, height.y - 1)})


class Overruns(Planted):
    name, status = "overruns", "wrong"
    shift_bytes = 4

    def lower(self, program, form, views, variant):
        honest(program, form, {**views, "y": replace(views["y"], offset_bytes=self.shift_bytes)})
        honest(program, form, views)


class Faults(Overruns):
    name, status = "faults", "failed"
    shift_bytes = 2**55


class NeedsZeroedWorkspace(Planted):
    name, status = "needs_zeroed_workspace", "wrong"

    def lower(self, program, form, views, variant):
        sums_so_far = program.scratch_like(views["y"])
        honest(program, form.but(residual=True), {**views, "residual": sums_so_far})


class KillsProcess(Planted):
    name, status = "kills_process", "failed"

    def lower(self, program, form, views, variant):
        program.call(self.name, lambda: lambda frame: os.kill(os.getpid(), signal.SIGKILL))


class Stalls(Planted):
    name, status = "stalls", "timeout"

    def lower(self, program, form, views, variant):
        if program.target.kind == "cpu":
            program.numpy(time.sleep, STALL_S)
        else:
            kernel = Kernel(Path(__file__).with_suffix(".cu"), "stall")
            program.launch(kernel, [1], [1], STALL_S * 10**9)
        honest(program, form, views)


_ALL = DropsTap, SkipsLastRow, Overruns, NeedsZeroedWorkspace, Faults, KillsProcess, Stalls
STATUSES = {family.name: family.status for family in _ALL}
for _family in _ALL:
    register(_family())
