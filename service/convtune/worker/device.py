"""The worker's side of its child: whose turn it is on the device, time limits, replacement."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle
from typing import Any, Literal

from convkernels.errors import ConvtuneError, DeviceError, DeviceLost
from convkernels.measure.tuner import Attempt
from convkernels.result import Description, Result
from convkernels.target import DeviceKind, Target
from convtune.settings import Settings
from convtune.worker.child import PREPARATION, Drop, Paused, Resume, Tune, run_child
from convtune.worker.protocol import RunOrder

_START_S = 300


class ChildLost(ConvtuneError):
    """The child crashed or overran its time, while working on `candidate` if that is known."""

    def __init__(self, reason: str, status: Literal["failed", "timeout"], killed: bool) -> None:
        super().__init__(reason)
        self.status = status
        self.killed = killed
        self.candidate: Description | None = None


class Interrupted(ConvtuneError):
    """The task is no longer wanted, or the worker is stopping."""


class _Child:
    def __init__(self, settings: Settings, kind: DeviceKind, index: int, pause: c_bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=run_child, args=(settings, kind, index, far_end, pause)
        )
        with far_end:
            self.process.start()
        self.ready = False
        self.lost = False

    def send(self, order: object, descriptor: int | None = None) -> None:
        with suppress(OSError):  # `receive` then says how the child ended.
            self.pipe.send(order)
            if descriptor is not None:
                send_handle(self.pipe, descriptor, self.process.pid)

    def receive(self, limit_s: float) -> Any:
        """The next message. Raises it if it is an error, and ChildLost if there is none."""
        try:
            if not self.pipe.poll(limit_s):
                self.kill()
                raise ChildLost(f"did not finish within {limit_s:.3g} s", "timeout", False)
            message = self.pipe.recv()
        except (EOFError, OSError):
            wait([self.process.sentinel], 1)
            self.kill()
            code = self.process.exitcode or 0
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            killed = code == -signal.SIGKILL
            raise ChildLost(f"crashed the device process ({how})", "failed", killed) from None
        if isinstance(message, DeviceLost):
            self.kill()
            raise ChildLost(f"crashed the device ({message})", "failed", False)
        if isinstance(message, ConvtuneError):
            raise message
        return message

    def kill(self) -> None:
        if not self.lost and self.process.pid:
            self.lost = True
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # It may not have started its group yet.
            self.process.join(30)


class DeviceProcess:
    """A tuning holds the device until a run asks for it, and then steps aside for that one run."""

    def __init__(self, settings: Settings, kind: DeviceKind, index: int) -> None:
        self._pause = multiprocessing.get_context("spawn").RawValue(c_bool)
        self._arguments = (settings, kind, index, self._pause)
        self._max_run_s = settings.max_run_s
        self._next_in_line = threading.Lock()
        self._device = threading.Lock()
        self._closed = False
        self._target: Target | None = None
        self._child = _Child(*self._arguments)

    def target(self) -> Target:
        """Raises DeviceError, naming the fix, if the device cannot be opened."""
        if self._target is None:
            with self._turn():
                pass
        assert self._target is not None
        return self._target

    def tune(self, order: Tune, unwanted: threading.Event) -> list[Result]:
        """Raises ChildLost, Interrupted, or the tuner's own error."""
        tuning_in = None
        while True:
            with self._turn() as child:
                if unwanted.is_set():
                    child.send(Drop())
                    child.receive(PREPARATION.limit_s)
                    raise Interrupted
                # A run may have cost the child that held the paused tuning.
                child.send(Resume() if child is tuning_in else order)
                tuning_in = child
                outcome = self._follow(child, unwanted)
            if not isinstance(outcome, Paused):
                return outcome

    def run(self, order: RunOrder, descriptor: int) -> float:
        """Overwrite the file's inputs with the outputs, and return the time in us."""
        with self._turn() as child:
            child.send(order, descriptor)
            return float(child.receive(self._max_run_s))

    def close(self) -> None:
        self._closed = True
        self._child.kill()

    def _follow(self, child: _Child, unwanted: threading.Event) -> list[Result] | Paused:
        message: Attempt | list[Result] | Paused = PREPARATION
        while isinstance(attempt := message, Attempt):
            if unwanted.is_set():
                self._pause.value = True
            try:
                message = child.receive(attempt.limit_s)
            except ChildLost as loss:
                loss.candidate = attempt.candidate
                raise
        return attempt

    @contextmanager
    def _turn(self) -> Iterator[_Child]:
        # Whoever waits for the device also bars the way to it, so its holder cannot take it again.
        with self._next_in_line:
            self._pause.value = True
            self._device.acquire()
            self._pause.value = False
        try:
            yield self._ready_child()
        except ConvtuneError:
            if self._closed:
                raise Interrupted("the worker is stopping") from None
            raise
        finally:
            self._device.release()

    def _ready_child(self) -> _Child:
        """Raises DeviceError if no child can take the place of a lost one."""
        if self._closed:
            raise Interrupted
        for tries_left in reversed(range(3)):
            if self._child.lost or (self._child.ready and self._child.pipe.poll()):
                self._child.kill()
                self._child = _Child(*self._arguments)
            try:
                if not self._child.ready:
                    self._adopt(self._child.receive(_START_S))
                break
            except ChildLost as loss:
                if not tries_left or self._closed:
                    raise DeviceError(f"opening the device {loss}") from None
            except ConvtuneError as error:
                self._child.kill()
                raise DeviceError(str(error)) from None
        return self._child

    def _adopt(self, target: Target) -> None:
        self._target = self._target or target
        if (target.id, target.versions) != (self._target.id, self._target.versions):
            raise DeviceError("the device or the installed versions have changed: restarting")
        self._child.ready = True
