"""The fleet's upkeep, done by the live worker with the lowest id."""

import logging
import time
from datetime import UTC, datetime, timedelta

from dbos import DBOS

from convtune.settings import Settings
from convtune.store import Store, Worker

_log = logging.getLogger(__name__)
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_KEEP_WORKFLOWS = timedelta(minutes=1)


class Janitor:
    def __init__(self, settings: Settings, store: Store, me: Worker) -> None:
        self._settings = settings
        self._store = store
        self._me = me
        self._last_heartbeat = time.monotonic()
        self._hold_until = 0.0

    def note_heartbeat(self) -> None:
        """After an outage every worker looks dead, so the others get time to report back."""
        moment = time.monotonic()
        if self._was_cut_off(moment):
            self._hold_until = moment + self._settings.worker_timeout_s
        self._last_heartbeat = moment

    def tidy(self) -> None:
        moment = time.monotonic()
        if self._was_cut_off(moment) or moment < self._hold_until:
            return
        if self._store.fleet.live_worker_ids(limit=1) == [self._me.id]:
            with self._store.database.reachable():
                self._recover()
                self._prune()

    def _was_cut_off(self, moment: float) -> bool:
        return moment > self._last_heartbeat + self._settings.worker_timeout_s / 2

    def _recover(self) -> None:
        for worker in self._store.fleet.retire_dead():
            _log.warning("worker is silent", extra={"silent": worker})
        for problem in self._store.queue.recover(self._settings.max_worker_losses):
            _log.warning("task lost its worker", extra={"problem": problem})
        if moved := self._store.queue.reroute():
            _log.info("tasks moved to other versions", extra={"tasks": moved})
        # A worker can also die between taking a ticket and claiming its task.
        pending = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
        holders = {workflow.executor_id for workflow in pending if workflow.executor_id}
        if dead := holders.difference(self._store.fleet.live_worker_ids()):
            DBOS.recover_workflows(sorted(dead))

    def _prune(self) -> None:
        self._store.jobs.prune(self._settings.keep_jobs_s)
        ended = DBOS.list_workflows(
            status=_ENDED,
            end_time=(datetime.now(UTC) - _KEEP_WORKFLOWS).isoformat(),
            limit=1000,
            load_input=False,
            load_output=False,
        )
        if ended:
            DBOS.delete_workflows([workflow.workflow_id for workflow in ended])
