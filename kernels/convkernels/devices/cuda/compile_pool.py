"""Compiles kernels into the disk cache in other processes, most urgent first.

NVRTC holds locks of its own, so threads stop scaling at about four. The processes are plain
children that read requests from a pipe: they end with their parent, and never import its __main__.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from queue import PriorityQueue
from threading import Event, Lock, Thread

from convkernels.devices.cuda.compiler import CompileError, cache_path, compile_kernel
from convkernels.program import Kernel

_AWAITED, _URGENT, _LATER = range(3)


class CompilePool:
    def __init__(self, architecture: int) -> None:
        self._architecture = architecture
        self._queue: PriorityQueue[tuple[int, int, Kernel]] = PriorityQueue()
        self._order = count()
        self._pending: dict[Kernel, Event] = {}
        self._running: set[Kernel] = set()
        self._lock = Lock()
        # Two cores stay free for the thread that feeds the GPU, and for the service.
        self._unstarted = max(1, min(32, len(os.sched_getaffinity(0)) - 2))

    def submit(self, kernels: Iterable[Kernel], urgent: bool) -> None:
        for kernel in kernels:
            if kernel not in self._pending and cache_path(kernel, self._architecture).exists():
                continue
            with self._lock:
                self._pending.setdefault(kernel, Event())
                self._queue.put((_URGENT if urgent else _LATER, next(self._order), kernel))
                if self._unstarted:
                    self._unstarted -= 1
                    Thread(target=self._feed, daemon=True, name="compiler").start()

    def wait(self, kernel: Kernel) -> None:
        """Returns once the pool has no more work to do on the kernel."""
        if done := self._pending.get(kernel):
            self._queue.put((_AWAITED, next(self._order), kernel))
            done.wait()

    def _feed(self) -> None:
        child = None
        while True:
            *_, kernel = self._queue.get()
            with self._lock:
                if kernel not in self._pending or kernel in self._running:
                    continue
                self._running.add(kernel)
            # After any failure here, whoever needs the kernel compiles it and sees the error.
            with suppress(OSError):
                if child is None or child.poll() is not None:
                    command = [sys.executable, "-m", __name__]
                    child = subprocess.Popen(
                        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
                    )
                assert child.stdin and child.stdout
                child.stdin.write(pickle.dumps((kernel, self._architecture)))
                child.stdout.read(1)
            with self._lock:
                self._running.remove(kernel)
                self._pending.pop(kernel).set()


def _serve() -> None:
    os.nice(10)  # The parent's launches must not wait for a core.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            kernel, architecture = pickle.load(sys.stdin.buffer)
            with suppress(CompileError):
                compile_kernel(kernel, architecture)
            os.write(sys.stdout.fileno(), b".")


if __name__ == "__main__":
    _serve()
