"""Overlap-save: each op is a circular correlation of tiles that are long enough not to wrap.

Strides and dilation are zeros between a tensor's elements in the signal, so they save nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import ClassVar, NamedTuple

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.fft.correlate import correlate
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Operand, Views
from convkernels.program import Program
from convkernels.steps.copy import clear, copy
from convkernels.steps.finish import finish, place_for_sums, sum_dtype
from convkernels.steps.fourier import spectra_shape, transform
from convkernels.steps.move import Bound
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View

# In taps for each step of the stride. Tensor cores put off the point where transforms pay.
_FEWEST_TAPS, _PROMISING_TAPS, _PROMISING_TENSOR_TAPS = 32, 64, 128
_LARGEST_SHARE_OF_MEMORY = 1 / 4
_SHORTEST_TILE = 32


class Placement(NamedTuple):
    """Along one axis: element `first + tile * advance + j` lies at `start + j * spacing`."""

    elements: int
    first: int = 0
    advance: int = 0
    start: int = 0
    spacing: int = 1


class Tiling(NamedTuple):
    """Along one axis."""

    length: int
    tiles: int
    places: dict[Operand, Placement]


class Fft(Algorithm):
    name = "fft"
    summary = "Multiplies Fourier transforms of overlapping tiles, for filters with many taps."
    parameters: ClassVar = {"spans": (2, 4, 8)}
    """About how many of the filter's spans a tile is long."""

    def check(self, form: Form, target: Target) -> None:
        if form.taps == 1:
            raise Unavailable("has nothing to transform in a pointwise layer")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        if form.taps < _FEWEST_TAPS * prod(form.along("stride")):
            raise Unavailable(f"cannot win below {_FEWEST_TAPS} taps for each step of the stride")
        plain = (form.dtype, form.compute) == ("float32", "float32") or target.kind == "cpu"
        enough = _PROMISING_TAPS if plain else _PROMISING_TENSOR_TAPS * form.rank**2
        promising = form.taps >= enough * prod(form.along("stride"))
        distinct = {tuple(_tiling(form, a, n).length for a in form.axes): n for n in (4, 2, 8)}
        for rank, spans in enumerate(list(distinct.values())[: 3 if promising else 1]):
            yield Offer(Variant.of(self.name, spans=spans), promising and rank < 2)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"reproducible", "accuracy_depend_on_batch", "spreads_nonfinite"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        spectra = _Spectra(program, form, [_tiling(form, a, variant["spans"]) for a in form.axes])
        tensors = dict(views)
        if form.flip != (form.result == "x"):
            tensors["w"] = views["w"].flip(2, 3, 4)
        if form.result != "w":
            tensors[form.result] = place_for_sums(program, form, views, sum_dtype(form))
        first, second = (spectra.of(role, tensors[role]) for role in form.factors)
        result = spectra.empty(form.result)
        a, b, c = (
            spectra.matrices(role, view)
            for role, view in zip(
                (*form.factors, form.result), (first, second, result), strict=True
            )
        )
        swap = (0, 2, 1, 3, 4)
        if form.result == "x":
            b = b.permute(*swap)
        elif form.result == "w":
            a, b, c = (view.permute(*swap) for view in (a, b, c))
        correlate(program, a, b, c, prod(spectra.lengths))
        spectra.invert(form.result, result, tensors[form.result])
        if form.result == "w":
            bias_gradient(program, form, views)
        else:
            finish(program, form, tensors[form.result], views)
        if program.workspace_bytes > _LARGEST_SHARE_OF_MEMORY * program.target.memory_bytes:
            raise Unavailable(f"needs {program.workspace_bytes / 2**30:,.1f} GiB of workspace")


class _Spectra:
    """Signals are [sample or filter, *tile, channel, *position]. The filter has one tile."""

    def __init__(self, program: Program, form: Form, tilings: Sequence[Tiling]) -> None:
        self.program, self.form, self.tilings = program, form, tilings
        self.lengths = [tiling.length for tiling in tilings]

    def empty(self, role: Operand) -> View:
        return self.program.scratch("float32", spectra_shape(self._flat_shape(role)))

    def of(self, role: Operand, tensor: View) -> View:
        spectra = self.empty(role)
        with self.program.scope():
            signals = self.program.scratch("float32", self._flat_shape(role))
            in_tensor, in_signals, bounds = self._placed(role, tensor, signals)
            clear(self.program, signals)
            copy(self.program, in_tensor, in_signals, skip=bounds)
            transform(self.program, signals, spectra)
        return spectra

    def invert(self, role: Operand, spectra: View, tensor: View) -> None:
        signals = self.program.scratch("float32", self._flat_shape(role))
        in_tensor, in_signals, bounds = self._placed(role, tensor, signals)
        transform(self.program, signals, spectra, inverse=True)
        copy(self.program, in_signals, in_tensor, skip=bounds)

    def matrices(self, role: Operand, spectra: View) -> View:
        """[group, filter or tile of a sample, channel, frequency, 2]."""
        form, flat = self.form, spectra.merge(1, len(spectra.shape) - 2)
        if role == "w":
            return flat.split(0, form.groups, form.y_per_group, form.x_per_group)
        channels = form.shape(role)[1]
        rows = flat.split(0, flat.shape[0] // channels, form.groups, channels // form.groups)
        return rows.permute(1, 0, 2, 3, 4)

    def _leading(self, role: Operand) -> tuple[int, ...]:
        outer, channels = self.form.shape(role)[:2]
        return outer, *(1 if role == "w" else tiling.tiles for tiling in self.tilings), channels

    def _flat_shape(self, role: Operand) -> tuple[int, ...]:
        return prod(self._leading(role)), *(length for length in self.lengths if length > 1)

    def _placed(self, role: Operand, tensor: View, signals: View) -> tuple[View, View, list[Bound]]:
        leading, bounds = self._leading(role), []
        signals = signals.merge(0, len(signals.shape) - 1).split(0, *leading, *self.lengths)
        places = [tiling.places[role] for tiling in self.tilings]
        advances = (p.advance * step for p, step in zip(places, tensor.strides[2:], strict=True))
        strides = (tensor.strides[0], *advances, *tensor.strides[1:])
        tiled = replace(tensor, shape=signals.shape, strides=strides)
        for i, (place, size) in enumerate(zip(places, tensor.shape[2:], strict=True)):
            tiled = tiled.narrow(5 + i, place.first, place.elements)
            signals = signals.narrow(5 + i, place.start, place.elements, place.spacing)
            bounds.append(Bound.on(8, {1 + i: place.advance, 5 + i: 1}, place.first, size))
        return tiled, signals, bounds


def _tiling(form: Form, axis: Axis, spans: int) -> Tiling:
    stride, halo = axis.stride, axis.span - 1
    steps = -(-axis.x // stride) if form.result == "x" else axis.y
    longest = max(spans * axis.span, _SHORTEST_TILE) if halo else 1
    tiles = -(-steps // max(1, (longest - halo) // stride))
    # A tile's share of the axis, in steps of the stride and in positions of x.
    steps = -(-steps // tiles)
    width = steps * stride
    places: dict[Operand, Placement] = {"w": Placement(axis.window, spacing=axis.dilation)}
    if form.result == "x":
        first = -((halo - axis.pad) // stride)
        start = first * stride + halo - axis.pad
        places["y"] = Placement(-((start - width - halo) // stride), first, steps, start, stride)
        places["x"] = Placement(width, 0, width)
    else:
        places["y"] = Placement(steps, 0, steps, 0, stride)
        places["x"] = Placement(width + halo, -axis.pad, width)
    return Tiling(_fast_length(width + halo), tiles, places)


def _fast_length(least: int) -> int:
    """The next length that is a power of two, or one times a small odd number."""
    if least == 1:
        return 1
    return min(odd << max(1, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9))
