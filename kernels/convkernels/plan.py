"""Plan: a program made ready to run."""

from collections.abc import Mapping, Sequence
from threading import Lock

from convkernels.form import Views
from convkernels.program import WORKSPACE, Frame, Runner, Scales
from convkernels.view import ALIGNMENT

UNSCALED = Scales()


class Plan:
    """Runs on the caller's buffers, workspace and stream.

    On a GPU a run allocates nothing, never synchronises, and can be captured in a CUDA graph.
    """

    def __init__(self, runners: Sequence[Runner], views: Views, workspace_bytes: int) -> None:
        self.workspace_bytes = workspace_bytes
        self._runners = tuple(runners)
        self._alignments = tuple((view.buffer, view.buffer_alignment) for view in views.values())
        self._frame = Frame({}, 0, UNSCALED)
        self._lock = Lock()  # Runs share the frame, and the runners' argument buffers.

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
        for buffer, alignment in self._alignments:
            if pointers[buffer] % alignment:
                raise ValueError(f"the plan was built for {buffer} aligned to {alignment} bytes")
        frame = self._frame
        with self._lock:
            frame.pointers |= pointers
            frame.pointers[WORKSPACE], frame.stream, frame.scales = workspace, stream, scales
            for runner in self._runners:
                runner(frame)
