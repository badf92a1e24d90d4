"""Tensors of 2^31 elements or more, in pieces that 32-bit indexing can address."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import ClassVar

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import LIBRARY, Partnered
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Operand, Views
from convkernels.program import Program
from convkernels.steps.staging import Pairing, Pairings, shaped_like, staged, without_bias_gradient
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import ALIGNMENT
from convkernels.vocabulary import FLOATS

_TOO_MANY = 2**31
# cuDNN's fastest kernels stop well short of the limit, and copies of a piece are workspace.
_PIECE_ELEMENTS = 2**29
_MOST_PIECES = 4096


class Split(Partnered):
    name = "split"
    summary = "Cuts the batch, or the longest spatial axis, into pieces that run one by one."
    dtypes = (*FLOATS, "int8")
    parameters: ClassVar = {
        "samples": range(1, 2**30),
        "slabs": range(1, _MOST_PIECES + 1),
        "rounded": (0, 1),
    }
    """A piece has at most `samples` samples, and one of `slabs` shares of the spatial axis. The
    pieces' filter gradients are summed in float32, if `rounded` after rounding each."""
    # Our own kernels take any size, and gain nothing from pieces.
    partners = (*LIBRARY, "channels_last", "unfused")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        sample = max(prod(form.shape(role)[1:]) for role in ("x", "y"))
        if sample * form.batch < _TOO_MANY:
            raise Unavailable("is needed only from 2^31 elements on")
        pieces = -(-form.batch // max(1, _PIECE_ELEMENTS // sample))
        samples = -(-form.batch // pieces)
        # Eight samples of any size keep the next piece aligned.
        samples += -samples % 8 if samples > 8 else 0
        slabs = 1 if sample < _TOO_MANY else min(-(-sample // _PIECE_ELEMENTS), _MOST_PIECES)
        # cuDNN's fast filter gradients write only their factors' dtype. Unlike bfloat16, float16
        # could overflow in a piece and not in the total.
        for rounded in (1, 0) if (form.result, form.result_dtype) == ("w", "bfloat16") else (0,):
            yield Offer(Variant.of(self.name, samples=samples, slabs=slabs, rounded=rounded))

    def inner_form(self, form: Form, variant: Variant) -> Form:
        slabs = _slabs(form, variant["slabs"])
        return _piece(form, variant, 0, slabs[len(slabs) // 2][0])

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        return inner | {"usable_depend_on_shape"}

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        firsts, slabs = range(0, form.batch, variant["samples"]), _slabs(form, variant["slabs"])
        if len(firsts) * len(slabs) > _MOST_PIECES:
            raise Unavailable(f"would make more than {_MOST_PIECES} pieces")
        w = partials = form.views()["w"]
        if form.result == "w":
            dtype = self.inner_form(form, variant).result_dtype
            flat = program.scratch(dtype, [len(firsts) * len(slabs), w.size + -w.size % 8])
            partials = replace(
                flat, shape=(flat.shape[0], *w.shape), strides=(flat.strides[0], *w.strides)
            )
        axis = 2 + _longest(form)
        for index, (first, (slab, starts)) in enumerate(product(firsts, slabs)):
            piece = _piece(form, variant, first, slab)
            parts = dict(views)
            if form.result == "w":
                parts["w"] = partials.select(0, index)
            for operand, start in starts.items():
                size = piece.shape(operand)[axis]
                for role in shaped_like(piece, operand):
                    parts[role] = (
                        views[role].narrow(0, first, piece.batch).narrow(axis, start, size)
                    )
            if variant.inner and variant.inner.name == "channels_last":
                inner(piece, parts)  # It makes copies of its own.
            else:
                with program.scope():
                    _run_packed(program, piece, parts, inner)
        if form.result == "w":
            sum_partials(program, partials, views["w"])
            bias_gradient(program, form, views)


def _run_packed(program: Program, piece: Form, parts: Views, inner: Inner) -> None:
    """A slab of a channels-first tensor is as far-flung as the whole, so it is copied."""
    pairings: Pairings = {}
    for operand in ("x", "y"):
        roles, packed = shaped_like(piece, operand), piece.views()[operand]
        if parts[operand].same_strides(packed) and all(
            parts[r].alignment >= ALIGNMENT for r in roles
        ):
            parts |= {role: replace(parts[role], strides=packed.strides) for role in roles}
        else:
            pairings |= dict.fromkeys(roles, Pairing)
    staged(program, piece, parts, inner, pairings)


def _longest(form: Form) -> int:
    """The outermost spatial axis that is at least a sixteenth of the longest."""
    sizes = form.along("x" if form.result == "x" else "y")
    return next(
        i for i, size in enumerate(sizes) if (size > 1 and 16 * size >= max(sizes)) or i == 2
    )


def _piece(form: Form, variant: Variant, first: int, slab: Axis) -> Form:
    samples = min(variant["samples"], form.batch - first)
    axes = tuple(slab if i == _longest(form) else axis for i, axis in enumerate(form.axes))
    piece = without_bias_gradient(form).but(batch=samples, axes=axes)
    return (
        piece.but(result_dtype="float32")
        if form.result == "w" and not variant["rounded"]
        else piece
    )


def _slabs(form: Form, count: int) -> list[tuple[Axis, dict[Operand, int]]]:
    """Each slab's axis, and where it starts in x and y. The slabs of one of them are disjoint."""
    axis, slabs = form.axes[_longest(form)], []
    size = axis.x if form.result == "x" else axis.y
    for start in range(0, size, -(-size // count)):
        own = range(start, min(size, start - (-size // count)))
        if count == 1:
            x, y = range(axis.x), range(axis.y)
        elif form.result == "x":
            first = -((axis.span - 1 - own.start - axis.pad) // axis.stride)
            x, y = own, _clipped(first, (own.stop - 1 + axis.pad) // axis.stride + 1, axis.y)
        else:
            stop = (own.stop - 1) * axis.stride - axis.pad + axis.span
            x, y = _clipped(own.start * axis.stride - axis.pad, stop, axis.x), own
        pad = axis.pad + x.start - y.start * axis.stride
        starts: dict[Operand, int] = {"x": x.start, "y": y.start}
        slabs.append((axis._replace(x=len(x), y=len(y), pad=pad), starts))
    return slabs


def _clipped(start: int, stop: int, size: int) -> range:
    """Never empty: a position that joins no term does no harm."""
    start = min(max(start, 0), size - 1)
    return range(start, max(min(stop, size), start + 1))
