"""Loading cuDNN, and a handle for each GPU."""

import ctypes
from functools import cache
from importlib.metadata import version
from threading import Lock
from typing import Any


@cache
def frontend() -> Any:
    """The frontend's compiled module, bound to the cuDNN that the process already has, if any.

    The Python graph class above it runs cuDNN's heuristics on every replay of a known plan, and
    more than doubles the host's time a call. That is one reason why the frontend is pinned.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudart")  # The frontend opens it by its bare name.
    path = load_nvidia_dynamic_lib("cudnn").abs_path
    import cudnn

    # Left alone, the frontend prefers a cuDNN on LD_LIBRARY_PATH to PyTorch's.
    cudnn._pybind_module._set_dlhandle_cudnn(ctypes.CDLL(path)._handle)
    return cudnn._pybind_module


def versions() -> dict[str, str]:
    return {
        "cudnn": str(frontend().backend_version()),
        "cudnn_frontend": version("nvidia-cudnn-frontend"),
    }


class Handle:
    """It carries a stream, so choosing the stream and running on it are one step."""

    def __init__(self) -> None:
        self.raw: int = frontend().create_handle()
        self._stream = 0
        self._lock = Lock()

    def execute(self, graph: Any, pointers: dict[int, int], workspace: int, stream: int) -> None:
        with self._lock:
            if stream != self._stream:
                frontend()._raw_set_stream(self.raw, stream)
                self._stream = stream
            graph._execute_plan_at_index(pointers, workspace, 0, self.raw)


_HANDLES: dict[int, Handle] = {}


def current_handle() -> Handle:
    from cupy.cuda import runtime

    index = runtime.getDevice()
    if index not in _HANDLES:
        _HANDLES[index] = Handle()
    return _HANDLES[index]
