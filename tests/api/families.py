"""A plugin for staged front ends: families whose workspace is known."""

from convkernels.algorithms.naive import Naive
from convkernels.algorithms.registry import register


class Roomy(Naive):
    name = "roomy"

    def attributes(self, form, variant):
        return {"reproducible"}

    def lower(self, program, form, views, variant):
        program.scratch("int8", [1024 * form.batch])
        super().lower(program, form, views, variant)


class Quick(Roomy):
    name = "quick"


class Sloppy(Roomy):
    name = "sloppy"


for family in (Quick, Roomy, Sloppy):
    register(family())
