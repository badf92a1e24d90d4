"""Program: the steps that a variant takes, as data. Writing one needs no device.

So a front end can work out a variant's workspace, kernels can be compiled ahead and elsewhere,
and a rewrite is just a program with another inlined. A device turns a program into a Plan.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from convkernels.arrays import array_at
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.target import Target
from convkernels.view import View
from convkernels.vocabulary import Dtype

WORKSPACE = "workspace"
_SCRATCH_ALIGNMENT = 256

Constant = int | tuple[int, ...] | Dtype


class Scales(NamedTuple):
    """result = act(product * sum + bias + residual * residual_tensor) / output."""

    product: float = 1.0
    residual: float = 1.0
    output: float = 1.0


class Frame:
    """What one run of a plan is given. The next run overwrites it.

    Launches point into its arrays, so they have nothing to patch. `addresses` holds those of the
    buffers, and then those of the views that start elsewhere in one.
    """

    def __init__(self, buffers: Iterable[str] = (), views: Iterable[View] = ()) -> None:
        places = [(name, 0) for name in buffers] + [(v.buffer, v.offset_bytes) for v in views]
        self.slots = {place: slot for slot, place in enumerate(dict.fromkeys(places))}
        self.addresses = array("q", [0] * len(self.slots))
        self.scales = array("d", Scales())
        self.stream = 0

    def start_of(self, buffer: str) -> int:
        return self.addresses[self.slots[buffer, 0]]

    def address(self, view: View) -> int:
        return self.start_of(view.buffer) + view.offset_bytes


Runner = Callable[[Frame], None]


@dataclass(frozen=True)
class Kernel:
    """An `extern "C"` kernel in a .cu file, specialised by constants that precede the file.

    A bool or int becomes a `constexpr`, a dtype a `using`, and a tuple of ints a `Tuple` (see
    include/numbers.cuh). Nothing else can reach the source.
    """

    source: Path
    name: str
    constants: Mapping[str, Constant] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.source, self.name, *self.constants.items()))


Argument = View | int | bytes | Literal["scales"] | None
"""A pointer, an integer of up to 64 bits, a struct by value, the run's Scales, or nullptr."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0


@dataclass(frozen=True)
class Call:
    """A library call. `prepare` runs once, on the device, and may raise Unavailable."""

    prepare: Callable[[], Runner]


class Program:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Launch | Call] = []
        self.workspace_bytes = 0
        self.components: set[str] = set()
        """The libraries that the steps call: keys of `Target.versions`."""
        self._scratch_bytes = 0

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def kernels(self) -> set[Kernel]:
        return {launch.kernel for launch in self.launches}

    def scratch(
        self, dtype: Dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> View:
        """A packed temporary in the workspace. It holds garbage until a step writes it."""
        start = -(-self._scratch_bytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        view = replace(View.packed(WORKSPACE, dtype, shape, order), offset_bytes=start)
        self._scratch_bytes = start + view.nbytes
        self.workspace_bytes = max(self.workspace_bytes, self._scratch_bytes)
        return view

    def scratch_like(self, view: View) -> View:
        """A temporary with the shape, dtype and strides of a packed view."""
        start = self.scratch(view.dtype, [view.size]).offset_bytes
        return View(WORKSPACE, view.dtype, view.shape, view.strides, start)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Temporaries made inside are free again afterwards."""
        before = self._scratch_bytes
        yield
        self._scratch_bytes = before

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        *arguments: Argument,
        shared_bytes: int = 0,
    ) -> None:
        if grid[0] >= 2**31 or any(size >= 2**16 for size in grid[1:]):
            raise Unavailable("needs a larger grid than CUDA allows")
        if shared_bytes > self.target.shared_bytes:
            raise Unavailable(f"needs {shared_bytes} bytes of shared memory")
        self.steps.append(Launch(kernel, tuple(grid), tuple(block), arguments, shared_bytes))

    def call(self, component: str, prepare: Callable[[], Runner]) -> None:
        if component not in self.target.versions:
            raise Unavailable(f"{component} is not installed")
        self.components.add(component)
        self.steps.append(Call(prepare))

    def numpy(self, function: Callable[..., object], *arguments: object) -> None:
        """On the CPU, call `function` with each View as an array and "scales" as the Scales."""

        def resolve(argument: object, frame: Frame) -> object:
            if isinstance(argument, View):
                return array_at(frame.address(argument), argument)
            return Scales(*frame.scales) if argument == "scales" else argument

        def run(frame: Frame) -> None:
            function(*(resolve(argument, frame) for argument in arguments))

        self.call("numpy", lambda: run)


def require_packed(form: Form, views: Views) -> None:
    """Decline tensors that are not laid out as the form's own, or not aligned like them."""
    for role, packed in form.views().items():
        if not views[role].same_strides(packed) or views[role].alignment < packed.alignment:
            raise Unavailable(f"needs {role} packed and aligned to {packed.alignment} bytes")
