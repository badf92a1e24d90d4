"""What the routes of one front end share, and the loop that keeps it current."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
from starlette.requests import HTTPConnection

from convtune.api.cache import AnswerCache
from convtune.api.chooser import Chooser
from convtune.api.metrics import Metrics
from convtune.api.tokens import Tokens
from convtune.schemas.requests import Wishes
from convtune.settings import Settings
from convtune.store import DatabaseDown, Platform, Store, StoredBan, UnknownDevice

POLL_S = 0.25

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """The small tables, which every answer needs."""

    platforms: list[Platform]
    bans: list[StoredBan]


class Service:
    to_workers: aiohttp.ClientSession

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tokens = Tokens(settings)
        self.store = Store(settings)
        self.cache = AnswerCache(settings.cache_bytes)
        self.metrics = Metrics(self.store, self.cache)
        self.runs = asyncio.Semaphore(settings.max_runs)
        self.snapshot = Snapshot([], [])
        self._revision: int | None = None
        self._reads = 0
        self._current_as_of = 0
        self._reading = asyncio.Lock()

    @staticmethod
    def of(request: HTTPConnection) -> "Service":
        service: Service = request.app.state.service
        return service

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.refresh()
        # A collection stalls every request. Skip the imports' objects, and let a request's own die
        # by their reference counts first.
        gc.freeze()
        gc.set_threshold(50_000)
        follower = asyncio.create_task(self._follow())
        try:
            async with aiohttp.ClientSession() as self.to_workers:
                yield
        finally:
            follower.cancel()
            self.store.close()

    async def refresh(self) -> None:
        """Take in all that was committed before this call. Concurrent callers share one read."""
        asked_after = self._reads
        async with self._reading:
            if self._current_as_of > asked_after:
                return
            self._reads += 1
            # On asyncio's own threads, which busy requests cannot use up.
            changes = await asyncio.to_thread(self.store.changes, self._revision)
            if changes.forms is None:
                self.snapshot = await asyncio.to_thread(self._read_snapshot)
            if changes.forms is None or changes.forms:
                self.cache.forget(changes.forms)
            self._revision, self._current_as_of = changes.revision, self._reads

    async def chooser(self, wishes: Wishes) -> Chooser:
        try:
            return Chooser(self.store, *self.snapshot, wishes)
        except UnknownDevice:  # Its first worker may have started a moment ago.
            await self.refresh()
            return Chooser(self.store, *self.snapshot, wishes)

    def _read_snapshot(self) -> Snapshot:
        return Snapshot(self.store.fleet.platforms(), self.store.rules.bans())

    async def _follow(self) -> None:
        was_up = True
        while True:
            await asyncio.sleep(POLL_S)
            try:
                await self.refresh()
            except Exception as error:  # If this loop ended, the cache would go stale for good.
                if was_up:
                    log.warning("database down", exc_info=not isinstance(error, DatabaseDown))
                was_up = False
            else:
                if not was_up:
                    log.info("database back")
                was_up = True
