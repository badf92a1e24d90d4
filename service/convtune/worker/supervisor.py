"""Starts a node's workers, replaces those that die, and passes signals on to them."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from secrets import token_hex
from typing import Self

from convkernels.devices import gpu_count
from convkernels.errors import ConvtuneError, DeviceError
from convkernels.target import DeviceKind
from convtune.settings import Settings
from convtune.store import DatabaseDown, Store
from convtune.worker.start import STOP_SIGNALS, Seat, run_worker

_log = logging.getLogger(__name__)
_LONGEST_PAUSE_S = 60
_EXIT_S = 15


def seats(settings: Settings) -> list[Seat]:
    gpus = 0 if settings.worker_device == "cpu" else gpu_count()
    if settings.worker_device == "cuda" and not gpus:
        raise DeviceError("no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    kind: DeviceKind = "cuda" if gpus else "cpu"
    indexes = [*range(gpus or 1)] * settings.workers_per_device
    port = settings.worker_port
    return [Seat(kind, index, port and port + n) for n, index in enumerate(indexes)]


class Supervisor:
    """Entering it migrates the database and waits until every worker has registered.

    SIGTERM lets each worker finish its task; SIGINT makes it hand the task back at once.
    """

    def __init__(self, settings: Settings, *, idle: bool = False) -> None:
        self._settings = settings
        self._seats = [] if idle else seats(settings)
        self._processes: dict[int, BaseProcess] = {}
        self._signal = signal.SIGTERM
        self.stopping = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._store = Store(self._settings)
            stack.callback(self._store.close)
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            threads = stack.enter_context(ThreadPoolExecutor(len(self._seats) or 1))
            stack.callback(self._stop_workers)
            slots = range(len(self._seats))
            list(threads.map(self._start, slots))
            for slot in slots:
                threads.submit(self._keep, slot)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number)
        self.stopping.set()
        for process in list(self._processes.values()):
            self._pass_signal(process)

    def _pass_signal(self, process: BaseProcess) -> None:
        if process.pid and process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, self._signal)

    def _stop_workers(self) -> None:
        self._on_signal(self._signal, None)
        for process in list(self._processes.values()):
            if not wait([process.sentinel], self._settings.drain_s + _EXIT_S):
                process.kill()

    def _start(self, slot: int) -> None:
        """Returns once the worker has registered."""
        context = multiprocessing.get_context("spawn")
        report, reporter = context.Pipe(duplex=False)
        name = f"{socket.gethostname()}-{slot}-{token_hex(4)}"
        arguments = (self._settings, self._seats[slot], name, reporter)
        process = context.Process(target=run_worker, args=arguments, name=name)
        with report:
            with reporter:
                process.start()
            self._processes[slot] = process
            if self.stopping.is_set():
                self._pass_signal(process)
            try:
                failure = report.recv()
            except EOFError:
                failure = "a worker ended while starting: see the log above"
        if failure and not self.stopping.is_set():
            raise ConvtuneError(failure)

    def _keep(self, slot: int) -> None:
        pause_s = 0.5
        while True:
            process = self._processes[slot]
            process.join()
            if self.stopping.is_set():
                return
            _log.error("worker died", extra={"worker": process.name, "code": process.exitcode})
            with suppress(DatabaseDown):
                self._store.fleet.remove(process.name)
            if self.stopping.wait(pause_s):
                return
            try:
                self._start(slot)
                pause_s = 0.5
            except (ConvtuneError, OSError) as error:
                _log.error("worker cannot start", extra={"reason": str(error)})
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
