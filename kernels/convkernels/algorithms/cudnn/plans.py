"""cuDNN's plans as variants, and back. A plan is an engine and the values of its knobs, by name."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from convkernels.algorithms.cudnn.graph import declining, operation_graph
from convkernels.algorithms.cudnn.library import Handle, current_handle, frontend
from convkernels.errors import Unavailable
from convkernels.form import Form, Role, Views
from convkernels.variant import Variant
from convkernels.view import View

MODES = ("A", "FALLBACK", "B")
"""The heuristics, in the order in which PyTorch asks the first two."""
# With fewer weights a group, a transform costs more arithmetic than it saves. All that it would add
# is rounding noise, even in outputs that are exactly zero.
_WEIGHTS_THAT_REPAY_A_TRANSFORM = 128


def listed(form: Form, mode: str) -> list[Variant]:
    """The plans of one heuristic mode that are as precise as the form demands."""
    found = []
    with declining():
        graph = operation_graph(form, form.views(), current_handle())
        graph.create_execution_plans([getattr(frontend().heur_mode, mode)])
        for index in _without_notes(graph, _imprecise_notes(form)):
            # A cuDNN that is newer than the frontend can have knobs without a name.
            with suppress(frontend().cudnnGraphNotSupportedError):
                engine, knobs = graph.get_engine_and_knobs_at_index(index)
                values = {knob.name.lower(): value for knob, value in knobs.items()}
                found.append(Variant.of("cudnn", engine=engine, **values))
    return found


@lru_cache(maxsize=16)
def built(
    form: Form, views: tuple[tuple[Role, View], ...], variant: Variant, handle: Handle
) -> Any:
    """A graph whose only plan is built. Cached for rewrites that run a plan on many slices."""
    with declining():
        graph = _replayed(form, dict(views), variant, handle)
        _deselect(graph, _imprecise_notes(form))
        graph.build_plan_at_index(0)
    return graph


class Notes(NamedTuple):
    deterministic: bool
    compiled_at_run_time: bool


def notes(form: Form, variant: Variant) -> Notes:
    """They belong to the engine, so one answer serves all its plans."""
    known, engine = _notes_by_engine(form), variant["engine"]
    if engine not in known:
        with declining():
            graph = _replayed(form, form.views(), variant, current_handle())
            behaviour = graph.get_behavior_notes_for_plan_at_index(0)
            known[engine] = Notes(
                0 in _without_notes(graph, ["NONDETERMINISTIC"]),
                frontend().behavior_note.RUNTIME_COMPILATION in behaviour,
            )
    return known[engine]


@lru_cache(maxsize=16)
def _notes_by_engine(form: Form) -> dict[int, Notes]:
    return {}


def _replayed(form: Form, views: Views, variant: Variant, handle: Handle) -> Any:
    """A graph with the variant as its only plan, not yet built."""
    known = frontend().knob_type.__members__
    knobs = {name.upper(): value for name, value in variant.parameters.items() if name != "engine"}
    if unknown := knobs.keys() - known.keys():
        raise Unavailable(f"cuDNN has no knob named {min(unknown).lower()}")
    graph = operation_graph(form, views, handle)
    graph.create_execution_plan(variant["engine"], {known[n]: value for n, value in knobs.items()})
    return graph


def _imprecise_notes(form: Form) -> list[str]:
    names = ["DOWN_CONVERT_INPUTS"]
    if form.compute != "float16":
        names.append("REDUCED_PRECISION_REDUCTION")
    if (form.dtype, form.compute) == ("float32", "float32"):
        names.append("TENSOR_CORE")
    if form.x_per_group * form.y_per_group * form.taps < _WEIGHTS_THAT_REPAY_A_TRANSFORM:
        names += ["FFT", "WINOGRAD"]
    return names


def _deselect(graph: Any, names: Sequence[str]) -> None:
    graph.deselect_numeric_notes([getattr(frontend().numerical_note, note) for note in names])


def _without_notes(graph: Any, names: Sequence[str]) -> list[int]:
    """The plans that have none of some numerical notes. It leaves the graph unable to build any.

    The frontend shows notes only by refusing to build. It looks at them before the workspace, so
    under a limit that nothing meets, the wording of its refusal tells, and nothing is built.
    """
    _deselect(graph, names)
    graph.deselect_workspace_greater_than(-1)
    found = []
    for index in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(index)
        except (frontend().cudnnGraphNotSupportedError, RuntimeError) as refusal:
            if "workspace violation" in str(refusal):
                found.append(index)
    return found
