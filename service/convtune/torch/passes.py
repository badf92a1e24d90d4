"""A layer's forward or backward pass as one program, with autocast's copies of its parameters."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from convkernels.algorithms import catalog
from convkernels.errors import Unavailable
from convkernels.form import Form, roles
from convkernels.problem import Problem
from convkernels.program import Launch, Program
from convkernels.steps.copy import Copy, copy_all
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.view import View
from convkernels.vocabulary import OPS, Op
from convtune.torch.calls import with_op

_FORWARD = ("input", "filter", "bias"), ("output", "cast_filter")
_BACKWARD = ("grad_output", "input", "filter"), ("grad_input", "grad_filter", "grad_bias")
_PARAMETERS = "filter", "bias", "grad_filter", "grad_bias"


class Pass(NamedTuple):
    """Its tensors are on buffers with the names that a Problem gives them."""

    program: Program
    given: list[View]
    made: list[View]
    shapes: dict[str, tuple[int, ...]]
    """As PyTorch sees them. A view's has lost the axes of size 1."""
    read: frozenset[str]
    """The given tensors that the program needs."""
    returns: tuple[str, ...]
    """What a caller expects back, whether or not it is made."""


def lower_pass(layer: Problem, variants: Mapping[Op, Variant], target: Target, casts: bool) -> Pass:
    """`variants` are for the forward op, or for one or both gradients. Raises Unavailable.

    With `casts` the parameters and their gradients are float32. The forward pass then also makes
    `cast_filter`, which is the filter that the backward pass takes.
    """
    is_forward = "forward" in variants
    takes, returns = _FORWARD if is_forward else _BACKWARD
    program, problems = Program(target), [with_op(layer, op) for op in variants]
    inner, shapes = {}, {"cast_filter": layer.filter}
    for problem in (with_op(layer, op) for op in OPS):
        own, tensors = Form.of(problem).views(), problem.inputs | problem.outputs
        for name, role in roles(problem).items():
            inner[name], shapes[name] = replace(own[role], buffer=name), tensors[name].shape
    read = frozenset(name for problem in problems for name in problem.inputs)
    made = [inner[name] for problem in problems for name in problem.outputs]
    given = [inner[name] for name in takes if name in inner]

    forms, copies = {problem.op: Form.of(problem) for problem in problems}, []
    wide = _unrounded(forms, variants, target) if casts else {}
    parameters = given if is_forward else made
    for index, view in enumerate(parameters if casts else ()):
        if view.buffer in _PARAMETERS:
            parameters[index] = inner[view.buffer] = full = replace(view, dtype="float32")
            if wide:
                continue
            if view.buffer == "filter":
                made.append(cast := replace(view, buffer="cast_filter"))
            else:
                cast = program.scratch_like(view)
            inner[view.buffer] = cast
            copies.append(Copy(full, cast) if is_forward else Copy(cast, full))

    copy_all(program, copies if is_forward else [])
    for problem in problems:
        views = {role: inner[name] for name, role in roles(problem).items()}
        catalog.append(program, (forms | wide)[problem.op], views, variants[problem.op])
    copy_all(program, [] if is_forward else copies)
    return Pass(program, given, made, shapes, read, returns)


def _unrounded(
    forms: Mapping[Op, Form], variants: Mapping[Op, Variant], target: Target
) -> dict[Op, Form]:
    """The filter gradient in float32, which needs no copy, if that changes only the step that adds
    up partial sums. Any other change would make a kernel that no worker has verified."""
    op: Op = "backward_filter"
    if op not in forms or catalog.needs_device(variants[op]):
        return {}

    def before_sums(form: Form) -> list[object]:
        steps = catalog.lower(form, variants[op], target).steps
        return [s for s in steps if not (isinstance(s, Launch) and s.kernel.name == "sums")]

    wide = forms[op].but(result_dtype="float32", bias_dtype="float32")
    with suppress(Unavailable):
        if before_sums(wide) == before_sums(forms[op]):
            return {op: wide}
    return {}
