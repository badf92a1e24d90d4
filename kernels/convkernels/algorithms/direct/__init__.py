"""The general CUDA kernels: the sums of the definition, for any form on any strides."""

from typing import get_args

from convkernels.algorithms.contract import Algorithm
from convkernels.algorithms.direct.data import launch_data
from convkernels.algorithms.direct.filter import launch_filter
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.sums import bias_gradient
from convkernels.variant import Attribute, Variant
from convkernels.vocabulary import FLOATS, Layout


class Direct(Algorithm):
    name = "direct"
    summary = "Sums the terms of the definition without workspace, and takes any problem."
    devices = ("cuda",)
    dtypes = (*FLOATS, "int8")
    layouts = get_args(Layout)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"naive", "reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        if form.flip:
            views = views | {"w": views["w"].flip(2, 3, 4)}
        if form.result == "w":
            launch_filter(program, form, views)
            bias_gradient(program, form, views, workspace=False)
        else:
            launch_data(program, form, views)
