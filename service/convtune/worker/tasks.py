"""Takes one task from its ticket to its stored results."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convkernels.errors import ConvtuneError, DeviceError
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Description, Result
from convtune.settings import Settings
from convtune.store import DatabaseDown, Store, Task, Worker
from convtune.store.tickets import WINDOW
from convtune.worker.child import Tune
from convtune.worker.device import ChildLost, DeviceProcess, Interrupted

_log = logging.getLogger(__name__)
_DECLARED = Description.model_fields
_MOST_BLAMED = 32
_MOST_UNEXPLAINED = 3
# Lets the next task reach the device before this one's results take the interpreter lock.
_HEAD_START_S = 0.01


@contextmanager
def _or_die() -> Iterator[None]:
    """Dying hands the task to the recovery, which fails it if that keeps happening."""
    try:
        yield
    except Exception:
        _log.exception("worker failed")
        os._exit(1)


def _insist[T](call: Callable[[], T]) -> T:
    """Wait out an outage of the database."""
    waited = False
    while True:
        try:
            return call()
        except DatabaseDown as error:
            if not waited:
                _log.warning("waiting for the database", extra={"reason": str(error)})
            waited = True
            time.sleep(0.5)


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
        self._tuning = threading.Lock()
        self._current: tuple[Task, threading.Event] | None = None
        self._threads: list[threading.Thread] = []
        self.redeemed = 0

    @property
    def busy(self) -> bool:
        return self._tuning.locked() or any(thread.is_alive() for thread in self._threads)

    def redeem(self, ticket: str) -> None:
        """The body of the DBOS workflow. It never returns once the worker is stopping.

        That keeps DBOS from giving this worker more, and leaves the ticket to be recovered.
        """
        self.redeemed += 1
        with _or_die():
            claim = self._store.queue.claim
            if not self._stopping.is_set() and (task := _insist(lambda: claim(ticket, self._me))):
                self._start(task)
        if self._stopping.is_set():
            threading.Event().wait()

    def check_task(self) -> None:
        """Stop tuning what has been cancelled, or has gone to another worker."""
        if (current := self._current) and not self._store.queue.holds(current[0], self._me):
            current[1].set()

    def abandon(self) -> None:
        if current := self._current:
            current[1].set()

    def _start(self, task: Task) -> None:
        """Under a backlog it returns as the task starts, so that the next is fetched meanwhile.

        A task that has lost a worker runs alone, so that another loss is surely its own.
        """
        queue, fetched_ahead = self._store.queue, self._tuning.locked()
        for earlier in self._threads if task.losses else ():
            earlier.join()
        self._tuning.acquire()
        if self._stopping.is_set() or (
            fetched_ahead and not _insist(lambda: queue.is_next(task, self._me))
        ):
            self._tuning.release()
            _insist(lambda: queue.hand_back(self._me, task))
            return
        overlap = len(task.upcoming) == WINDOW and not task.losses
        thread = threading.Thread(target=self._work, args=(task, overlap), daemon=True)
        thread.start()
        self._threads = [*(earlier for earlier in self._threads if earlier.is_alive()), thread]
        if not overlap:
            thread.join()

    @_or_die()
    def _work(self, task: Task, overlap: bool) -> None:
        began, unwanted = time.time(), threading.Event()
        self._current = task, unwanted
        found: list[Result] = []
        failure = None
        try:
            found = self._tune(task, unwanted)
        except Interrupted:
            _log.info("task dropped", extra={"problem": task.problem.key})
            return
        except DeviceError as error:
            _log.error("device unusable", extra={"reason": str(error)})
            self._stopping.set()
            return
        except ConvtuneError as error:
            failure = str(error)
        finally:
            self._current = None
            self._tuning.release()
        seconds = round(time.time() - began, 4)
        facts = {"problem": task.problem.key, "began": round(began, 4), "seconds": seconds}
        if overlap:
            time.sleep(_HEAD_START_S)
        failure = failure or self._why_useless(task, found)
        _insist(lambda: self._store.queue.finish(task, self._me, found, failure))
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
                return [*blamed, *self._device.tune(order, unwanted)]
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
