"""The families that make one matrix product of a convolution. product.py lowers both."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import ClassVar

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.products.product import attributes_of_product, multiply
from convkernels.algorithms.products.windows import overlaps, reads_padding
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Call, Program
from convkernels.steps.cublas import Gemm as CublasGemm
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.vocabulary import FLOATS, ITEM_BYTES

_SPLITS = tuple(2**power for power in range(11))
# The side of a tile of the result that one SM works on, and the shortest sum worth giving to one.
_TILE, _SHORTEST_PIECE = 128, 256
_LARGEST_SHARE_OF_MEMORY = 1 / 8


class _OneProduct(Algorithm):
    dtypes = (*FLOATS, "int8")
    parameters: ClassVar = {"pack": (0, 1), "split": _SPLITS, "kernel": range(2**31)}

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        offers = [
            Offer(
                Variant.of(self.name, pack=pack, split=split, kernel=0),
                suits and fills and self._promising(form, target),
            )
            for pack, suits in _packings(form, target)
            for split, fills in _splits(form, target, pack)
        ]
        return iter(sorted(offers, key=lambda offer: not offer.promising))

    def refine(self, form: Form, target: Target, leader: Variant) -> Iterator[Variant]:
        """cuBLAS's further suggestions."""
        program = Program(target)
        with suppress(Unavailable):
            self.lower(program, form, form.views(), leader)
            for step in program.steps:
                if isinstance(step, Call) and isinstance(step.prepare, CublasGemm):
                    for kernel in step.prepare.kernels()[1:]:
                        yield Variant.of(self.name, **{**leader.parameters, "kernel": kernel})

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        found = attributes_of_product(form)
        if form.result != "x" and form.dtype != "int8" and reads_padding(form):
            found.add("spreads_nonfinite")
        if variant["kernel"]:
            found.add("usable_depend_on_shape")
        return found

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        pack, split, kernel = bool(variant["pack"]), variant["split"], variant["kernel"]
        multiply(program, form, views, pack=pack, split=split, kernel=kernel)
        if program.workspace_bytes > _LARGEST_SHARE_OF_MEMORY * program.target.memory_bytes:
            raise Unavailable(f"needs {program.workspace_bytes / 2**30:,.1f} GiB of workspace")

    @abstractmethod
    def _promising(self, form: Form, target: Target) -> bool: ...


class Gemm(_OneProduct):
    name = "gemm"
    summary = "One matrix product, for pointwise layers, inner products and disjoint patches."

    def check(self, form: Form, target: Target) -> None:
        if overlaps(form):
            raise Unavailable("needs windows that do not overlap")

    def _promising(self, form: Form, target: Target) -> bool:
        if target.kind == "cpu":
            return True
        # cuDNN reads whole vectors of channels from a strided x, where this has to copy them.
        copies = max(form.along("stride")) > 1
        in_vectors = form.layout == "channels_last" and form.x_per_group % 8 == 0
        narrow = form.groups > 1 and min(form.x_per_group, form.y_per_group) < 32
        return not narrow and not (copies and in_vectors and form.result_dtype != "int32")


class Im2col(_OneProduct):
    name = "im2col"
    summary = "Copies overlapping windows into a matrix, and takes one product with the filter."

    def check(self, form: Form, target: Target) -> None:
        if not overlaps(form):
            raise Unavailable("is gemm where windows do not overlap")
        if target.kind == "cuda" and form.groups > 1 and form.x_per_group == 1:
            raise Unavailable("leaves no matrix to multiply in a depthwise layer")

    def _promising(self, form: Form, target: Target) -> bool:
        """On a GPU the windows' trip through memory has to be short beside what cuDNN loses."""
        windows = form.batch * prod(form.along("y")) * form.x_channels * form.taps
        if target.kind == "cpu":
            return windows <= 2**27
        few_channels = form.x_per_group <= 4 and windows <= 4 * prod(form.shape("y"))
        beyond_cudnn = form.dtype == "int8" and (form.result, form.result_dtype) != ("y", "int8")
        lopsided = form.y_per_group >= max(8 * form.x_per_group, 1024)
        return form.groups == 1 and (few_channels or beyond_cudnn or lopsided)


def _packings(form: Form, target: Target) -> list[tuple[int, bool]]:
    """Each value of `pack` that makes a difference, and whether it can win."""
    if form.layout == "channels_last":
        return [(0, True)]
    if target.kind == "cpu":
        return [(0, True), (1, False)]
    if form.dtype == "int8":
        return [(1, True)]
    # cuBLAS's fast kernels need rows that start on 16-byte boundaries.
    pixels = prod(form.along("y"))
    apart = pixels * ITEM_BYTES[form.dtype] % 16 == 0 and pixels >= _TILE
    if form.result == "w":
        # Each sample leaves a float32 filter gradient of its own, to be written and read again.
        apart = apart and 4 * form.batch * prod(form.shape("w")) < form.nbytes
    return [(0, apart), (1, not apart)]


def _splits(form: Form, target: Target, pack: int) -> list[tuple[int, bool]]:
    """A filter gradient with fewer tiles than there are SMs is tried in pieces too."""
    if form.result != "w" or target.kind == "cpu":
        return [(1, True)]
    tiles = form.groups * -(-form.y_per_group // _TILE) * -(-form.x_per_group * form.taps // _TILE)
    pixels = form.batch * prod(form.along("y"))
    already = form.batch if form.layout == "channels_first" and not pack else 1
    most = min(2 * target.sm_count // tiles, pixels // _SHORTEST_PIECE)
    splits = [(split, True) for split in reversed(_SPLITS) if 2 * already < split <= most][:2]
    # cuBLAS splits a sum by itself, but only in its kernels for aligned, channels-last rows.
    aligned = form.x_per_group * form.taps % 8 == form.y_per_group % 8 == 0
    return [*splits, (1, not splits or (aligned and already == 1))]
