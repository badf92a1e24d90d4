"""Run an answer in this process, on CuPy, NumPy or DLPack arrays."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from convkernels.algorithms import catalog
from convkernels.arrays import NUMPY_DTYPES
from convkernels.devices import open_device
from convkernels.devices.base import Device
from convkernels.errors import InvalidProblem, Unavailable
from convkernels.form import Form, roles
from convkernels.plan import UNSCALED
from convkernels.problem import Problem
from convkernels.program import Scales
from convkernels.result import Description
from convkernels.target import DeviceKind, Target
from convkernels.variant import Variant
from convkernels.view import ALIGNMENT
from convtune.schemas.responses import Answer

__all__ = ["Executable", "Scales", "local_device"]


_open_once = cache(open_device)


def local_device(kind: DeviceKind, index: int = 0) -> Device:
    """Its `target.id` and `target.versions` are what to send as `device` and `versions`."""
    return _open_once(kind, index)


def description(answer: Answer) -> Description:
    return Description(**{name: getattr(answer, name) for name in Description.model_fields})


def version_conflict(algorithm: Description, target: Target) -> str | None:
    """Why this process cannot replay an algorithm. Another version could compute anything."""
    conflicts = [
        f"{name} {version} (here: {target.versions.get(name, 'missing')})"
        for name, version in algorithm.requires.items()
        if target.versions.get(name) != version
    ]
    return f"needs {', '.join(conflicts)}" if conflicts else None


def replayable(algorithm: Description, target: Target) -> Variant:
    """Raises Unavailable."""
    if conflict := version_conflict(algorithm, target):
        raise Unavailable(f"{algorithm.algorithm} {conflict}")
    return algorithm.algorithm


def compile_ahead(device: Device, wanted: Iterable[tuple[Problem, Variant]]) -> None:
    """Compile in parallel what `build` would compile one by one."""
    for problem, variant in wanted:
        if not catalog.needs_device(variant):
            with suppress(Unavailable):
                program = catalog.lower(Form.of(problem), variant, device.target)
                device.compile_ahead(program.kernels)


class Executable:
    """An answer of `/best`, built for this process's GPU number `index`, or for the CPU if it is
    the CPU's answer. Raises Unavailable if the answer needs other versions than those here."""

    def __init__(self, answer: Answer, index: int = 0) -> None:
        self.problem = answer.problem
        self._on_gpu = answer.device != "cpu"
        device = local_device("cuda" if self._on_gpu else "cpu", index)
        self._library: Any = import_module("cupy") if self._on_gpu else np
        self._index = index
        variant = replayable(description(answer), device.target)
        with self._current():
            self._plan = device.build(Form.of(self.problem), variant)
        self.workspace_bytes = self._plan.workspace_bytes
        self._roles = roles(self.problem)
        self._inputs, self._outputs = self.problem.inputs, self.problem.outputs
        self._tensors = self._inputs | self._outputs
        self._stored = {name: self.problem.stored_shape(name) for name in self._tensors}

    def __call__(
        self, *, workspace: Any = None, scales: Scales = UNSCALED, **tensors: Any
    ) -> dict[str, Any]:
        """Run on CuPy's current stream, and return the outputs by name.

        Every input must be given. Outputs and `workspace` are allocated unless they are given.
        """
        for name in tensors.keys() - self._tensors.keys():
            raise InvalidProblem(name, f"is not one of {', '.join(self._tensors)}")
        for name in self._inputs.keys() - tensors.keys():
            raise InvalidProblem(name, "is missing")
        with self._current():
            for name in self._outputs.keys() - tensors.keys():
                dtype = NUMPY_DTYPES[self._outputs[name].dtype]
                tensors[name] = self._library.empty(self._stored[name], dtype)
            arrays = {name: self._checked(name, value) for name, value in tensors.items()}
            if workspace is None:
                workspace = self._library.empty(self.workspace_bytes, np.uint8)
            workspace = self._imported("workspace", workspace)
            if workspace.nbytes < self.workspace_bytes or not workspace.flags.c_contiguous:
                raise InvalidProblem("workspace", f"needs {self.workspace_bytes} contiguous bytes")
            self._check_writes(arrays | {"workspace": workspace})
            self._plan.run(
                {self._roles[name]: self._address(array) for name, array in arrays.items()},
                self._address(workspace),
                workspace.nbytes,
                self._library.cuda.get_current_stream().ptr if self._on_gpu else 0,
                scales,
            )
        return {name: tensors[name] for name in self._outputs}

    def _current(self) -> Any:
        return self._library.cuda.Device(self._index) if self._on_gpu else nullcontext()

    def _address(self, array: Any) -> int:
        return int(array.data.ptr if self._on_gpu else array.ctypes.data)

    def _imported(self, name: str, array: Any) -> Any:
        if not isinstance(array, self._library.ndarray):
            try:
                array = self._library.from_dlpack(array)
            except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
                raise InvalidProblem(name, f"cannot be read through DLPack: {error}") from None
        if self._on_gpu and array.device.id != self._index:
            raise InvalidProblem(name, f"is on GPU {array.device.id}, not {self._index}")
        if self._address(array) % ALIGNMENT:
            raise InvalidProblem(name, f"must be aligned to {ALIGNMENT} bytes")
        return array

    def _checked(self, name: str, array: Any) -> Any:
        """Contiguous in the layout's own axis order, or that memory seen in logical order."""
        array, (logical, dtype) = self._imported(name, array), self._tensors[name]
        if array.dtype != NUMPY_DTYPES[dtype]:
            raise InvalidProblem(name, f"must be {dtype}, not {array.dtype}")
        orders = [array]
        if self.problem.layout == "channels_last" and array.shape == logical and array.ndim > 2:
            orders.append(array.transpose(0, *range(2, array.ndim), 1))
        if not any(a.shape == self._stored[name] and a.flags.c_contiguous for a in orders):
            wanted = f"{list(self._stored[name])} ({self.problem.layout})"
            found = f"shape {list(array.shape)} and strides {list(array.strides)}"
            raise InvalidProblem(name, f"must be a contiguous {wanted}; it has {found}")
        return array

    def _check_writes(self, arrays: Mapping[str, Any]) -> None:
        spans = {name: (self._address(a), a.nbytes) for name, a in arrays.items() if a.nbytes}
        for name in spans.keys() - self._inputs.keys():
            if not self._on_gpu and not arrays[name].flags.writeable:
                raise InvalidProblem(name, "is read-only")
            start, size = spans[name]
            for other, (other_start, other_size) in spans.items():
                if other != name and -other_size < other_start - start < size:
                    raise InvalidProblem(name, f"overlaps {other}")
