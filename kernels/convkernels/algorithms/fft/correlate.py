"""The sum over channels, at each frequency."""

import struct
from math import prod
from pathlib import Path

import numpy as np

from convkernels.arrays import Array
from convkernels.program import Kernel, Program
from convkernels.view import View

_THREADS = 64


def correlate(program: Program, a: View, b: View, c: View, length: int) -> None:
    """c[g, i, j] = sum over r of a[g, i, r] * conj(b[g, j, r]) / length.

    Each of those elements is a spectrum: two more axes, packed, of frequencies and of two parts.
    """
    if program.target.kind == "cpu":
        program.numpy(_on_cpu, a, b, c, length)
        return
    groups, rows, columns, frequencies, _ = c.shape
    tile = [next((n for n in (1, 2, 4) if size <= n), 8) for size in (rows, columns)]
    tile[1] = min(tile[1], 32 // tile[0])
    strides = [stride // 2 for view in (a, b, c) for stride in view.strides[:3]]
    shape = struct.pack("15q", groups, rows, columns, a.shape[2], frequencies, length, *strides)
    constants = {"THREADS": _THREADS, "TILE_I": tile[0], "TILE_J": tile[1]}
    kernel = Kernel(Path(__file__).with_name("correlate.cu"), "correlate", constants)
    sizes = zip((rows, columns, frequencies), (*tile, _THREADS), strict=True)
    blocks = groups * prod(-(-size // step) for size, step in sizes)
    program.launch(kernel, [blocks], [_THREADS], a, b, c, shape)


def _on_cpu(a: Array, b: Array, c: Array, length: int) -> None:
    left, right, result = (np.moveaxis(v.view(np.complex64)[..., 0], 3, 1) for v in (a, b, c))
    with np.errstate(all="ignore"):
        result[...] = np.ascontiguousarray(left) @ np.ascontiguousarray(right.conj().mT) / length
