"""Compiles kernels into the disk cache in other processes, most urgent first.

NVRTC holds locks of its own, so threads stop scaling at about four. The processes are plain
children that read requests from a pipe: they end with their parent, and never import its __main__.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from queue import PriorityQueue
from threading import Lock, Thread
from typing import Any

from convkernels.devices.cuda.compiler import cache_path, compile_kernel
from convkernels.program import Kernel

_AWAITED, _URGENT, _LATER = range(3)


class CompilePool:
    """After any failure here, whoever needs the result does the work again and sees the error."""

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture
        self._queue: PriorityQueue[tuple[int, int, Future[Any]]] = PriorityQueue()
        self._order = count()
        self._waiting: dict[Future[Any], Callable[[], object]] = {}
        self._kernels: dict[Kernel, Future[Any]] = {}
        self._lock = Lock()
        # Two cores stay free for the thread that feeds the GPU, and for the service.
        self._unstarted = max(1, min(32, len(os.sched_getaffinity(0)) - 2))

    def submit(self, kernels: Iterable[Kernel], urgent: bool) -> None:
        for kernel in kernels:
            if future := self._kernels.get(kernel):
                self._queue.put((_URGENT if urgent else _LATER, next(self._order), future))
            elif not cache_path(kernel, self._architecture).exists():
                work = partial(compile_kernel, kernel, self._architecture)
                future = self._kernels[kernel] = self.call(work, urgent)
                future.add_done_callback(partial(self._kernels.pop, kernel))

    def wait(self, kernel: Kernel) -> None:
        """Returns once the pool has no more work to do on the kernel."""
        if future := self._kernels.get(kernel):
            self._queue.put((_AWAITED, next(self._order), future))
            wait([future])

    def call[T](self, work: Callable[[], T], urgent: bool = True) -> Future[T]:
        """Any other work that can be pickled, as its result must be."""
        future = Future[T]()
        with self._lock:
            self._waiting[future] = work
            self._queue.put((_URGENT if urgent else _LATER, next(self._order), future))
            if self._unstarted:
                self._unstarted -= 1
                Thread(target=self._feed, daemon=True, name="compiler").start()
        return future

    def _feed(self) -> None:
        child = None
        while True:
            *_, future = self._queue.get()
            work = self._waiting.pop(future, None)  # Each rise in urgency has queued it again.
            if work is None or not future.set_running_or_notify_cancel():
                continue
            try:
                if child is None or child.poll() is not None:
                    command = [sys.executable, "-m", __name__]
                    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                assert child.stdin and child.stdout
                child.stdin.write(pickle.dumps(work))
                child.stdin.flush()
                result = pickle.load(child.stdout)
                if isinstance(result, Exception):
                    raise result
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)


def _serve() -> None:
    os.nice(10)  # The parent's launches must not wait for a core.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no reply.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt), replies:
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                reply = pickle.dumps(work())
            except Exception as error:
                reply = pickle.dumps(RuntimeError(str(error)))
            replies.write(reply)
            replies.flush()


if __name__ == "__main__":
    _serve()
