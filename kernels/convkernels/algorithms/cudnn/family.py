"""The family: a variant is an engine and the values of its knobs."""

import ctypes
from collections.abc import Iterator, Mapping
from dataclasses import replace

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.cudnn.graph import (
    ROLE_IDS,
    SCALAR_IDS,
    declining,
    operation_graph,
    padding_after,
    scalars,
)
from convkernels.algorithms.cudnn.library import current_handle
from convkernels.algorithms.cudnn.plans import MODES, built, listed, notes
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Frame, Program, Runner, Scales
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import ALIGNMENT
from convkernels.vocabulary import FLOATS

# As many as PyTorch's cudnn.benchmark tries.
_PROMISING_PLANS = 10
_MOST_VALUES_A_KNOB = 12


class Cudnn(Algorithm):
    name = "cudnn"
    summary = "An execution plan of NVIDIA's cuDNN, with the epilogue fused where it can be."
    devices = ("cuda",)
    dtypes = (*FLOATS, "int8")
    needs_device = True

    def check(self, form: Form, target: Target) -> None:
        if form.result == "w" and form.bias:
            raise Unavailable("has no bias gradient")
        if form.result_dtype == "int32":
            raise Unavailable("scales its sums in float32, which cannot hold every int32")
        if any(view.size >= 2**31 for view in form.views().values()):
            raise Unavailable("is not reliable on tensors of 2^31 elements or more")
        for axis in form.axes:
            padding_after(axis)

    def takes(self, parameters: Mapping[str, int]) -> bool:
        return parameters.get("engine", -1) >= 0

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Mode A's list comes first, as in PyTorch. The others are asked only when needed."""
        seen: set[Variant] = set()
        for mode in MODES:
            try:
                variants = listed(form, mode)
            except Unavailable:
                if mode == MODES[-1] and not seen:
                    raise
                continue
            for variant in variants:
                if variant not in seen:
                    seen.add(variant)
                    yield Offer(variant, len(seen) <= _PROMISING_PLANS)

    def is_slow_to_build(self, form: Form, variant: Variant) -> bool:
        return notes(form, variant).compiled_at_run_time

    def refine(self, form: Form, target: Target, leader: Variant) -> Iterator[Variant]:
        """The leader with one knob changed, to the values nearest its own."""
        with declining():
            graph = operation_graph(form, form.views(), current_handle())
            knobs = graph.get_knobs_for_engine(leader["engine"])
        for knob in knobs:
            name = knob.type.name.lower()
            own = leader.parameters.get(name, knob.min_value)
            values = range(knob.min_value, min(knob.max_value, 4096) + 1, max(knob.stride, 1))
            for value in sorted(values, key=lambda v: abs(v - own))[:_MOST_VALUES_A_KNOB]:
                if value != own and name != "not_set":
                    yield Variant.of(self.name, **{**leader.parameters, name: value})

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        found: set[Attribute] = {"usable_depend_on_shape", "accuracy_depend_on_batch"}
        return found | {"reproducible"} if notes(form, variant).deterministic else found

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        for role, view in views.items():
            if view.alignment < ALIGNMENT or min(view.strides) < 1 or view.span >= 2**31:
                raise Unavailable(f"needs {role} aligned to 16 bytes, with small positive strides")
        handle = current_handle()
        unplaced = tuple((r, replace(v, buffer="", offset_bytes=0)) for r, v in views.items())
        graph = built(form, unplaced, variant, handle)
        workspace_bytes = graph.get_workspace_size_plan_at_index(0)
        workspace = program.scratch("int8", [workspace_bytes]) if workspace_bytes else None
        tensors = [(ROLE_IDS[role], view.buffer, view.offset_bytes) for role, view in views.items()]
        has_scalars = form.residual or form.dtype == "int8" or form.activation == "h_swish"

        def prepare() -> Runner:
            values = (ctypes.c_float * len(SCALAR_IDS))()
            start = ctypes.addressof(values)
            pointers = {uid: start + 4 * i for i, uid in enumerate(SCALAR_IDS) if has_scalars}

            def run(frame: Frame) -> None:
                for uid, buffer, offset in tensors:
                    pointers[uid] = frame.start_of(buffer) + offset
                if has_scalars:
                    values[:] = [*scalars(Scales(*frame.scales))]
                scratch = frame.address(workspace) if workspace else 0
                handle.execute(graph, pointers, scratch, frame.stream)

            return run

        program.call("cudnn_frontend", prepare)
