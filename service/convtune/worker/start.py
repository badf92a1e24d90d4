"""The entry point of a worker's process."""

import logging
import os
import signal
from multiprocessing.connection import Connection
from typing import NamedTuple

from convkernels.errors import ConvtuneError
from convkernels.target import DeviceKind
from convtune.logs import set_up_logs
from convtune.settings import Settings
from convtune.worker.device import DeviceProcess

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_log = logging.getLogger(__name__)


class Seat(NamedTuple):
    kind: DeviceKind
    device_index: int
    port: int


def run_worker(settings: Settings, seat: Seat, name: str, reporter: Connection) -> None:
    """A process's main function. It reports None once it is registered, or why it cannot start."""
    set_up_logs(settings, worker=name)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    device = DeviceProcess(settings, seat.kind, seat.device_index)
    status = 1
    try:
        # DBOS and SQLAlchemy load while the child opens the device.
        from convtune.worker.process import WorkerProcess

        worker = WorkerProcess(settings, seat, name, device)
        reporter.send(None)
        worker.run()
        status = 0
    except ConvtuneError as error:
        reporter.send(str(error))
    except BaseException:
        _log.exception("worker failed")
    finally:
        device.close()
        os._exit(status)  # DBOS's threads may be waiting for a database that is down.
