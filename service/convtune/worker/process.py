"""The life of one worker: register, take tasks from DBOS, keep a heartbeat, drain."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from secrets import token_urlsafe

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer

from convtune.listening import listen, url_of
from convtune.settings import Settings
from convtune.store import DatabaseDown, Store, Worker
from convtune.store.tickets import APPLICATION, APPLICATION_VERSION, WORKFLOW
from convtune.worker.device import DeviceProcess
from convtune.worker.endpoint import Endpoint
from convtune.worker.janitor import Janitor
from convtune.worker.start import STOP_SIGNALS, Seat
from convtune.worker.tasks import TaskRunner

_log = logging.getLogger(__name__)


class WorkerProcess:
    def __init__(self, settings: Settings, seat: Seat, name: str, device: DeviceProcess) -> None:
        self._settings = settings
        self._device = device
        self._stopping = threading.Event()
        self._left = threading.Event()
        self._drain_s = settings.drain_s
        listener = listen(settings.worker_host, seat.port)
        # A transaction that a power cut undoes here only leaves its task queued.
        self._store = Store(settings, durable=False)
        platform = self._store.fleet.add_platform(device.target())
        everywhere = settings.worker_host in ("0.0.0.0", "::")
        host = socket.gethostname() if everywhere else settings.worker_host
        self._me = Worker(
            id=name,
            platform=platform.id,
            device=platform.device,
            host=socket.gethostname(),
            index=seat.device_index,
            pid=os.getpid(),
            url=url_of(listener, settings.worker_address or host),
            secret=token_urlsafe(32),
            started_at=platform.started_at,
        )
        self._endpoint = Endpoint(settings, device, self._me.secret, listener)
        self._runner = TaskRunner(settings, self._store, self._me, device, self._stopping)
        self._janitor = Janitor(settings, self._store, self._me)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        self._store.fleet.heartbeat(self._me, settings.worker_timeout_s)
        self._launch_dbos()

    def run(self) -> None:
        _log.info("worker started", extra={"device": self._me.device, "pid": self._me.pid})
        threading.Thread(target=self._stop_with_supervisor, daemon=True).start()
        heartbeat = self._repeat(self._beat)
        self._repeat(self._janitor.tidy)
        self._repeat(self._runner.check_task)
        self._stopping.wait()
        _log.info("worker draining")
        began = time.monotonic()
        while time.monotonic() < began + self._drain_s and self._runner.busy:
            time.sleep(0.02)
        self._runner.abandon()
        self._endpoint.stop(timeout_s=max(began + self._drain_s - time.monotonic(), 0))
        self._device.close()
        self._left.set()
        heartbeat.join()
        with suppress(DatabaseDown):  # Then a survivor does the same after the time-out.
            self._store.queue.hand_back(self._me)
            self._store.fleet.remove(self._me.id)
        _log.info("worker stopped")

    def _launch_dbos(self) -> None:
        queue = self._me.platform
        config = DBOSConfig(
            name=APPLICATION,
            application_version=APPLICATION_VERSION,
            executor_id=self._me.id,
            system_database_engine=self._store.database.engine,
            serializer=DBOSPortableJSONSerializer(),
            log_level="WARNING",
            run_migrations=False,
            use_listen_notify=False,
        )
        DBOS(config=config)

        @DBOS.step()
        def redeem(ticket: str) -> None:
            self._runner.redeem(ticket)

        @DBOS.workflow(name=WORKFLOW)
        def tune(ticket: str) -> None:
            redeem(ticket)
            threading.Thread(target=self._hurry, daemon=True).start()

        self._store.tickets.register(queue, self._settings.poll_s)
        DBOS.listen_queues([queue])
        with self._store.database.reachable():
            DBOS.launch()

    def _hurry(self) -> None:
        """Fetch the next task without waiting for the poll, once DBOS has closed the last one."""
        redeemed = self._runner.redeemed
        for step in range(1, 8):
            time.sleep(0.002 * step)
            if self._runner.redeemed != redeemed:
                return
            DBOS.wake_queue(self._me.platform)

    def _beat(self) -> None:
        self._store.fleet.heartbeat(self._me, self._settings.worker_timeout_s)
        self._janitor.note_heartbeat()

    def _repeat(self, action: Callable[[], None]) -> threading.Thread:
        def loop() -> None:
            while not self._left.is_set():
                try:
                    action()
                except DatabaseDown as error:
                    _log.warning("database unavailable", extra={"reason": str(error)})
                except Exception:
                    _log.exception("upkeep failed", extra={"action": action.__name__})
                self._left.wait(self._settings.heartbeat_s)

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        return thread

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            self._drain_s = 0
        self._stopping.set()

    def _stop_with_supervisor(self) -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor is not None
        supervisor.join()
        self._on_signal(signal.SIGINT, None)
