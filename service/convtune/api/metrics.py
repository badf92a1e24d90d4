"""What a front end reports to Prometheus."""

import time
from collections.abc import Iterator
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convtune.api.cache import AnswerCache
from convtune.store import DatabaseDown, Store

_BUCKETS_S = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)


class Metrics(Collector):
    def __init__(self, store: Store, cache: AnswerCache) -> None:
        self._store = store
        self._cache = cache
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "convtune_requests",
            "Requests that reached a route; cached GET /best answers do not",
            ["method", "route", "status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "convtune_request_seconds",
            "Their duration",
            ["method", "route"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    def collect(self) -> Iterator[Metric]:
        """What is read at each scrape, so that it costs a request nothing."""
        yield CounterMetricFamily("convtune_cache_hits", "Cached /best answers", self._cache.hits)
        yield GaugeMetricFamily("convtune_cache_bytes", "The cache's size", self._cache.nbytes)
        try:
            workers, queued = self._store.fleet.workers(), self._store.jobs.queue_lengths()
            devices = sorted({platform.device for platform in self._store.fleet.platforms()})
        except DatabaseDown:
            yield GaugeMetricFamily("convtune_database_up", "1 or 0", 0)
            return
        yield GaugeMetricFamily("convtune_database_up", "1 or 0", 1)
        alive = GaugeMetricFamily("convtune_workers", "Live workers", labels=["device"])
        busy = GaugeMetricFamily("convtune_busy_workers", "Workers that tune", labels=["device"])
        tasks = GaugeMetricFamily("convtune_queued_tasks", "Unfinished tasks", labels=["device"])
        for device in devices:
            own = [worker for worker in workers if worker.alive and worker.device == device]
            alive.add_metric([device], len(own))
            busy.add_metric([device], sum(worker.problem is not None for worker in own))
            tasks.add_metric([device], queued.get(device, 0))
        yield from (alive, busy, tasks)


class Metered:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, watched)
        finally:
            # Labels come from closed sets, or callers could grow the registry without end.
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.seconds.labels(method, route).observe(time.perf_counter() - start)
