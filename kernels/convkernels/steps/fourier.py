"""Batched real Fourier transforms: NumPy on the CPU, cuFFT on a GPU.

Signals are packed float32 [count, *sizes]. Their spectra are [count, *sizes, 2], real and
imaginary, with the last size halved and one added. Neither direction normalises.
"""

import weakref

import numpy as np

from convkernels.arrays import Array
from convkernels.errors import Unavailable
from convkernels.program import Frame, Program, Runner
from convkernels.view import View

_REAL, _COMPLEX = 0, 4  # cudaDataType_t
_FORWARD, _INVERSE = -1, 1


def spectra_shape(signals: tuple[int, ...]) -> tuple[int, ...]:
    return (*signals[:-1], signals[-1] // 2 + 1, 2)


def transform(program: Program, signals: View, spectra: View, *, inverse: bool = False) -> None:
    """Write `spectra`, or with `inverse` write `signals` and spoil `spectra`."""
    assert spectra.shape == spectra_shape(signals.shape)
    if program.target.kind == "cpu":
        program.numpy(_numpy_inverse if inverse else _numpy_forward, signals, spectra)
        return
    with program.scope():
        # For sizes with no factor above 7, cuFFT needs at most one complex number an element.
        workspace = program.scratch("float32", [2 * signals.size + 2**14])
        program.call("cufft", lambda: _cufft(signals, spectra, workspace, inverse))


def _numpy_forward(signals: Array, spectra: Array) -> None:
    with np.errstate(all="ignore"):
        spectra.view(np.complex64)[..., 0] = np.fft.rfftn(signals, axes=range(1, signals.ndim))


def _numpy_inverse(signals: Array, spectra: Array) -> None:
    values, axes = spectra.view(np.complex64)[..., 0], range(1, signals.ndim)
    with np.errstate(all="ignore"):
        signals[...] = np.fft.irfftn(values, signals.shape[1:], axes, norm="forward")


def _cufft(signals: View, spectra: View, workspace: View, inverse: bool) -> Runner:
    from nvmath.bindings import cufft

    count, *sizes = signals.shape
    sides = [
        (list(signals.shape[1:]), 1, signals.size // count, _REAL),
        (list(spectra.shape[1:-1]), 1, spectra.size // count // 2, _COMPLEX),
    ]
    before, after = reversed(sides) if inverse else sides
    source, target = (spectra, signals) if inverse else (signals, spectra)
    plan = cufft.create()

    def run(frame: Frame) -> None:
        cufft.set_stream(plan, frame.stream)
        cufft.set_work_area(plan, frame.address(workspace))
        direction = _INVERSE if inverse else _FORWARD
        cufft.xt_exec(plan, frame.address(source), frame.address(target), direction)

    weakref.finalize(run, cufft.destroy, plan).atexit = False
    try:
        cufft.set_auto_allocation(plan, 0)
        nbytes = cufft.xt_make_plan_many(plan, len(sizes), sizes, *before, *after, count, _COMPLEX)
    except cufft.cuFFTError as error:
        raise Unavailable(f"cuFFT declines the transform: {error}") from None
    if nbytes > workspace.nbytes:
        raise Unavailable(f"cuFFT wants {nbytes} bytes of workspace, more than its usual bound")
    return run
