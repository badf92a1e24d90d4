"""Backlog: shapes that a run meets too late, on their way to the next run."""

import atexit
import logging
import time
from collections.abc import Callable
from queue import Queue
from threading import Thread

from convkernels.errors import ConvtuneError
from convkernels.problem import Problem

MAX_UNSEEN = 1024
# With those of earlier runs, so that a plan file does not grow for ever.
MAX_ENTRIES = 8192
# The other layers of the same step follow within moments, and go in the same request.
GATHER_S = 0.5
EXIT_WAIT_S = 5.0

log = logging.getLogger(__name__)


class Backlog:
    """Hands problems to `handle` on another thread: each once, and a bounded number."""

    def __init__(self, handle: Callable[[list[Problem]], None], entries: int) -> None:
        self.problems: dict[str, Problem] = {}
        self._handle, self._room = handle, min(MAX_UNSEEN, MAX_ENTRIES - entries)
        self._queue: Queue[Problem] = Queue()

    def add(self, problems: list[Problem]) -> bool:
        """Whether there is room for more."""
        for problem in problems:
            if len(self.problems) < self._room and problem.key not in self.problems:
                if not self.problems:
                    Thread(target=self._work, name="convtune-unseen", daemon=True).start()
                    atexit.register(self._finish)
                self.problems[problem.key] = problem
                self._queue.put(problem)
        return len(self.problems) < self._room

    def _work(self) -> None:
        while True:
            batch = [self._queue.get()]
            time.sleep(GATHER_S)
            batch += [self._queue.get() for _ in range(self._queue.qsize())]
            try:
                self._handle(batch)
            except (ConvtuneError, OSError) as error:
                log.warning("convtune could not pass on %d unseen ops: %s", len(batch), error)
            for _ in batch:
                self._queue.task_done()

    def _finish(self) -> None:
        """The short last batch of a run comes just before its end."""
        deadline = time.monotonic() + EXIT_WAIT_S
        while self._queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.05)
