"""The process that holds the device. A kernel that crashes or hangs costs only this process."""

import logging
import mmap
import multiprocessing
import os
import signal
import threading
from collections.abc import Collection, Generator, Sequence
from ctypes import c_bool
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

import numpy as np

from convkernels.algorithms.contract import Effort
from convkernels.arrays import Array
from convkernels.devices import open_device
from convkernels.errors import ConvtuneError, DeviceLost
from convkernels.form import Form, Role, roles
from convkernels.measure.tuner import Attempt, Tuner
from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import DeviceKind
from convtune.logs import set_up_logs
from convtune.plugins import load_plugins
from convtune.settings import Settings
from convtune.tensors import places
from convtune.worker.protocol import RunOrder

_log = logging.getLogger(__name__)
# For listing a form's variants and queueing their compiles, which touches no device.
PREPARATION = Attempt(None, 600)


class Tune(NamedTuple):
    """Answered by an Attempt before each piece of work, and at last by Paused or the results."""

    form: Form
    effort: Effort
    known: Sequence[Result]
    force: bool
    blamed: Sequence[Result]
    upcoming: Sequence[tuple[Form, Effort]]


class Resume:
    """Go on with a paused tuning."""


class Drop:
    """Forget a paused tuning. Answered by None."""


class Paused:
    """The tuning waits between two pieces of work, because the parent asked for the device."""


def run_child(
    settings: Settings, kind: DeviceKind, index: int, parent: Connection, pause: c_bool
) -> None:
    """Sends the Target, then answers each order. An error is sent in place of its answer."""
    os.setsid()  # The compilers that it starts are then killed with it, as one group.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    set_up_logs(settings)
    try:
        load_plugins(settings)
        child = _Child(Tuner(open_device(kind, index), settings.patience_s), parent, pause)
        parent.send(child.tuner.device.target)
        while True:
            parent.send(child.answer(parent.recv()))
    except ConvtuneError as error:
        parent.send(error)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        _log.exception("device process failed")
    finally:
        os._exit(1)  # Tearing down a faulted CUDA context can hang.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


class _Child:
    def __init__(self, tuner: Tuner, parent: Connection, pause: c_bool) -> None:
        self.tuner = tuner
        self._parent = parent
        self._pause = pause
        self._tuning: Generator[Attempt, None, list[Result]] | None = None
        self._next: Attempt | None = None

    def answer(self, order: Tune | Resume | Drop | RunOrder) -> object:
        try:
            match order:
                case Tune():
                    self._tuning, self._next = self._tune(order), None
                    return self._advance()
                case Resume():
                    return self._advance()
                case Drop():
                    self._tuning = None
                    return None
                case RunOrder():
                    return self._run(order)
        except DeviceLost:
            raise
        except ConvtuneError as error:
            return error.with_traceback(None)

    def _tune(self, order: Tune) -> Generator[Attempt, None, list[Result]]:
        yield PREPARATION
        for form, effort in order.upcoming:
            self.tuner.prefetch(form, effort)
        return (
            yield from self.tuner.tune(
                order.form, order.effort, order.known, order.force, order.blamed
            )
        )

    def _advance(self) -> list[Result] | Paused:
        """Always does at least one piece, so that a stream of runs cannot stop a tuning."""
        assert self._tuning is not None
        try:
            while True:
                if self._next is not None:
                    self._parent.send(self._next)
                self._next = next(self._tuning)
                if self._pause.value:
                    return Paused()
        except StopIteration as end:
            results: list[Result] = end.value
            return results

    def _run(self, order: RunOrder) -> float:
        """A memory file follows the order. The outputs overwrite the inputs that it holds."""
        with os.fdopen(recv_handle(self._parent), "r+b") as file:
            problem = Problem.from_key(order.key)
            role_of = roles(problem)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, flags), np.uint8)

        def placed(names: Collection[str]) -> dict[Role, Array]:
            found = places(problem, names)
            return {role_of[name]: data[slice(*found[name].data_offsets)] for name in names}

        form, inputs, into = Form.of(problem), placed(order.inputs), placed(problem.outputs)
        _, timing = self.tuner.run(form, order.algorithm, inputs, order.scales, order.verify, into)
        return timing.device_us
