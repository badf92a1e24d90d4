"""The interface that every device offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from random import Random
from typing import NamedTuple

import numpy as np

from convkernels.algorithms.catalog import lower
from convkernels.arrays import NUMPY_DTYPES, Array
from convkernels.form import Form, Role, Views
from convkernels.plan import UNSCALED, Plan, Step
from convkernels.program import Frame, Kernel, Launch, Program, Scales
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.view import View

_order = Random(0)


class Buffer(NamedTuple):
    """Device memory, aligned to 256 bytes, that lives as long as this object."""

    address: int
    nbytes: int
    owner: object


class Timing(NamedTuple):
    device_us: float
    host_us: float


def shuffled[T](entrants: Sequence[T]) -> list[T]:
    """The order for one round of a race. In a fixed one, a place can cost a GPU run 0.8 us."""
    return _order.sample(entrants, len(entrants))


class Device(ABC):
    """Its own work runs on stream 0."""

    target: Target

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Raises TooLarge."""

    @abstractmethod
    def write(self, address: int, values: Array) -> None:
        """Copy a contiguous array to the device."""

    @abstractmethod
    def read(self, address: int, into: Array) -> None:
        """Wait for the device, and fill a contiguous array from it."""

    @abstractmethod
    def set_bytes(self, address: int, value: int, nbytes: int) -> None: ...

    @abstractmethod
    def time(self, run: Callable[[], object]) -> Timing:
        """Time what `run` queues on stream 0, with a cold cache and without the host's share.

        `run` must have been called before, and may be called more than once.
        """

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work. Raises DeviceLost if some of it faulted."""

    def trim(self) -> None:  # noqa: B027
        """Give memory that is no longer in use back to other processes, if there is much."""

    def compile_ahead(self, kernels: Iterable[Kernel], *, urgent: bool = True) -> None:  # noqa: B027
        """Start compiling in the background, without touching the device."""

    def work_ahead[T](self, work: Callable[[], T]) -> Future[T]:
        """Start work that can be pickled in a compiling process. Without one it never starts."""
        return Future()

    def bind(self, launch: Launch, frame: Frame) -> Step:
        raise NotImplementedError(f"{self.target.name} launches no kernels")

    def load(self, program: Program, views: Iterable[View]) -> Plan:
        return Plan(program, views, self.bind)

    def build(self, form: Form, variant: Variant, views: Views | None = None) -> Plan:
        """A plan for tensors laid out as `views`, or as the form's own. Raises Unavailable."""
        views = views or form.views()
        return self.load(lower(form, variant, self.target, views), views.values())

    def execute(
        self,
        form: Form,
        plan: Plan,
        inputs: Mapping[Role, Array],
        scales: Scales = UNSCALED,
        into: Mapping[Role, Array] | None = None,
    ) -> tuple[dict[Role, Array], Timing]:
        """Run a plan on host arrays that hold each input's bytes. The outputs come back flat.

        `into` gives arrays for the outputs' bytes, which may share memory with the inputs.
        """
        views = form.views()
        buffers = {role: self.allocate(view.nbytes) for role, view in views.items()}
        workspace = self.allocate(plan.workspace_bytes)
        for role in form.inputs:
            if inputs[role].nbytes != views[role].nbytes:
                raise ValueError(f"{role} must hold {views[role].nbytes} bytes")
            self.write(buffers[role].address, np.ascontiguousarray(inputs[role]))
        pointers: dict[str, int] = {role: buffer.address for role, buffer in buffers.items()}

        def run() -> None:
            plan.run(pointers, workspace.address, workspace.nbytes, scales=scales)

        if self.target.kind == "cuda":
            run()  # A plan's first run can wait for the stream, which would spoil the timing.
        timing = self.time(run)
        outputs = {r: np.empty(views[r].size, NUMPY_DTYPES[views[r].dtype]) for r in form.outputs}
        outputs |= {role: array.view(outputs[role].dtype) for role, array in (into or {}).items()}
        for role, array in outputs.items():
            self.read(pointers[role], array)
        return outputs, timing
