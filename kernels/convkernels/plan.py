"""Plan: a program made ready to run."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from threading import Lock

from convkernels.program import WORKSPACE, Call, Frame, Launch, Program, Scales
from convkernels.view import ALIGNMENT, View

UNSCALED = Scales()

Step = Callable[[], None]


class Plan:
    """Runs on the caller's buffers, workspace and stream.

    On a GPU a run allocates nothing, never synchronises, and can be captured in a CUDA graph.
    """

    def __init__(
        self, program: Program, views: Iterable[View], bind: Callable[[Launch, Frame], Step]
    ) -> None:
        self.workspace_bytes = program.workspace_bytes
        self._alignments = {view.buffer: view.buffer_alignment for view in views}
        used = (a for each in program.launches for a in each.arguments if isinstance(a, View))
        self._frame = frame = Frame([*self._alignments, WORKSPACE], used)
        self._steps = [
            partial(step.prepare(), frame) if isinstance(step, Call) else bind(step, frame)
            for step in program.steps
        ]
        self._shifted = [
            (slot, frame.slots[buffer, 0], offset)
            for (buffer, offset), slot in frame.slots.items()
            if slot > len(self._alignments)
        ]
        self._scales = UNSCALED
        self._lock = Lock()  # Runs share the frame.

    def run(
        self,
        pointers: Mapping[str, int],
        workspace: int = 0,
        workspace_bytes: int = 0,
        stream: int = 0,
        scales: Scales = UNSCALED,
    ) -> None:
        """`pointers` holds each role's address. The workspace may hold anything."""
        if workspace_bytes < self.workspace_bytes or workspace % ALIGNMENT:
            raise ValueError(
                f"the plan needs {self.workspace_bytes} bytes of workspace aligned to {ALIGNMENT}; "
                f"got {workspace_bytes} at {workspace:#x}"
            )
        addresses = []
        for buffer, alignment in self._alignments.items():
            if pointers[buffer] % alignment:
                raise ValueError(f"the plan was built for {buffer} aligned to {alignment} bytes")
            addresses.append(pointers[buffer])
        self.start([*addresses, workspace], stream, scales)

    def start(self, addresses: Sequence[int], stream: int, scales: Scales = UNSCALED) -> None:
        """`run` without its checks: the views' buffers in order, then any workspace."""
        frame = self._frame
        with self._lock:
            table, frame.stream = frame.addresses, stream
            for slot, address in enumerate(addresses):
                table[slot] = address
            for slot, buffer, offset in self._shifted:
                table[slot] = table[buffer] + offset
            if scales is not self._scales:
                frame.scales[:], self._scales = array("d", scales), scales
            for step in self._steps:
                step()
