"""Takes one task from its ticket to its stored results."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from convkernels.errors import ConvtuneError, DeviceError
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Description, Result
from convtune.settings import Settings
from convtune.store import DatabaseDown, Store, Task, Worker
from convtune.worker.child import Tune
from convtune.worker.device import ChildLost, DeviceProcess, Interrupted

T = TypeVar("T")

_log = logging.getLogger(__name__)
_DECLARED = Description.model_fields
_MOST_BLAMED = 32
_MOST_UNEXPLAINED = 3


class TaskRunner:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        me: Worker,
        device: DeviceProcess,
        stopping: threading.Event,
    ) -> None:
        self._settings = settings
        self._store = store
        self._me = me
        self._device = device
        self._stopping = stopping
        self._current: tuple[Task, threading.Event] | None = None
        self._storing = threading.Thread()
        self._next_began = threading.Event()
        self._working = False
        self.redeemed = 0

    @property
    def busy(self) -> bool:
        return self._working or self._storing.is_alive()

    def redeem(self, ticket: str) -> None:
        """The body of the DBOS workflow. It never returns once the worker is stopping.

        That keeps DBOS from giving this worker more, and leaves the ticket to be recovered.
        """
        self.redeemed += 1
        self._working = True
        with _or_die():
            claim = self._store.queue.claim
            if not self._stopping.is_set() and (task := _insist(lambda: claim(ticket, self._me))):
                self._work(task)
        self._current, self._working = None, False
        if self._stopping.is_set():
            threading.Event().wait()

    def check_task(self) -> None:
        """Stop tuning what has been cancelled, or has gone to another worker."""
        if (current := self._current) and not self._store.queue.holds(current[0], self._me):
            current[1].set()

    def abandon(self) -> None:
        if current := self._current:
            current[1].set()

    def _work(self, task: Task) -> None:
        began, unwanted = time.monotonic(), threading.Event()
        self._current = task, unwanted
        found: list[Result] = []
        try:
            found = self._tune(task, unwanted)
            failure = self._why_useless(task, found)
        except Interrupted:
            _log.info("task dropped", extra={"problem": task.problem.key})
            return
        except DeviceError as error:
            _log.error("device unusable", extra={"reason": str(error)})
            self._stopping.set()
            return
        except ConvtuneError as error:
            failure = str(error)
        if self._storing.is_alive():
            self._storing.join()
        outcome = (task, found, failure, time.monotonic() - began)
        # The results are stored while the device works on the next task, unless that one may be
        # the killer of this task's last worker.
        if task.upcoming and not task.losses:
            self._next_began.clear()
            self._storing = threading.Thread(target=self._finish_later, args=outcome, daemon=True)
            self._storing.start()
        else:
            self._finish(*outcome)

    def _finish_later(
        self, task: Task, found: list[Result], failure: str | None, seconds: float
    ) -> None:
        self._next_began.wait(0.1)
        with _or_die():
            self._finish(task, found, failure, seconds)

    def _finish(self, task: Task, found: list[Result], failure: str | None, seconds: float) -> None:
        _insist(lambda: self._store.queue.finish(task, self._me, found, failure))
        facts = {"problem": task.problem.key, "seconds": round(seconds, 3)}
        if failure:
            _log.warning("task failed", extra=facts | {"reason": failure})
        else:
            _log.info("task done", extra=facts | {"results": len(found)})

    def _tune(self, task: Task, unwanted: threading.Event) -> list[Result]:
        """Starts over in a fresh child for as long as each loss of one teaches something."""
        form = Form.of(task.problem)
        upcoming = [
            (Form.of(Problem.from_key(key)), effort)
            for key, effort in task.upcoming[: self._settings.prefetch]
        ]
        blamed: list[Result] = []
        deaths = Counter[object]()
        while True:
            known = [*task.known, *blamed]
            try:
                order = Tune(form, task.effort, known, task.force, blamed, upcoming)
                return [*blamed, *self._device.tune(order, unwanted, self._next_began.set)]
            except ChildLost as loss:
                suspect = loss.candidate and loss.candidate.algorithm
                facts = {"problem": task.problem.key, "algorithm": suspect, "reason": str(loss)}
                _log.warning("device process lost", extra=facts)
                deaths[suspect] += 1
                if loss.candidate is None or any(r.algorithm == suspect for r in blamed):
                    if deaths[suspect] >= _MOST_UNEXPLAINED:
                        raise ConvtuneError(f"tuning {loss}, {deaths[suspect]} times") from None
                # SIGKILL usually comes from outside, so its victim gets a second chance.
                elif not loss.killed or deaths[suspect] > 1:
                    declared = {name: getattr(loss.candidate, name) for name in _DECLARED}
                    blamed.append(Result(**declared, status=loss.status, reason=str(loss)))
                    save = self._store.results.save
                    _insist(lambda: save(self._me.platform, task.problem, blamed))  # noqa: B023
                    if len(blamed) >= _MOST_BLAMED:
                        raise ConvtuneError(f"{len(blamed)} variants crashed or stalled") from None

    def _why_useless(self, task: Task, found: list[Result]) -> str | None:
        versions = self._device.target().versions
        latest = {r.algorithm: r for r in (*task.known, *found) if r.runs_with(versions)}
        if any(result.status == "ok" for result in latest.values()):
            return None
        tried = sorted(latest.values(), key=lambda result: result.status == "unavailable")
        reasons = "; ".join(f"{result.algorithm}: {result.reason}" for result in tried[:3])
        return f"no algorithm passed ({reasons})"


@contextmanager
def _or_die() -> Iterator[None]:
    """Dying hands the task to the recovery, which fails it if that keeps happening."""
    try:
        yield
    except Exception:
        _log.exception("worker failed")
        os._exit(1)


def _insist(call: Callable[[], T]) -> T:
    """Wait out an outage of the database."""
    while True:
        try:
            return call()
        except DatabaseDown:
            time.sleep(0.5)
