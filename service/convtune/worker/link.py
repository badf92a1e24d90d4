"""The front end's side of a worker's private /run endpoint."""

import socket
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import httpx

from convkernels.errors import ConvtuneError
from convtune.settings import is_loopback
from convtune.store.records import Worker
from convtune.worker.protocol import ORDER_HEADER, TIME_HEADER, RunFailed, RunOrder

__all__ = ["NoWorker", "Reply", "RunFailed", "RunOrder", "run_on"]

_MOST_WORKERS_TRIED = 4
# The worker bounds a run's time itself. This only ends the wait for one that has frozen.
_TIMEOUT = httpx.Timeout(900, connect=3)


class NoWorker(ConvtuneError):
    """No worker could take the run. The same request may succeed later."""


class Reply(NamedTuple):
    time_us: float
    chunks: AsyncIterator[bytes]


@asynccontextmanager
async def run_on(
    http: httpx.AsyncClient,
    workers: Sequence[Worker],
    order: RunOrder,
    chunks: AsyncIterable[bytes | memoryview],
) -> AsyncIterator[Reply]:
    """Stream the inputs to the first worker that can be reached. Raises NoWorker and RunFailed."""
    response = await _send(http, workers, order, chunks)
    try:
        if response.status_code != httpx.codes.OK:
            await response.aread()
            if response.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
                raise RunFailed(**response.json())
            raise NoWorker(f"the worker answered {response.status_code}: {response.text:.200}")
        yield Reply(float(response.headers[TIME_HEADER]), response.aiter_raw())
    finally:
        await response.aclose()


async def _send(
    http: httpx.AsyncClient,
    workers: Sequence[Worker],
    order: RunOrder,
    chunks: AsyncIterable[bytes | memoryview],
) -> httpx.Response:
    cause = "no live worker has this device with the versions that the algorithm needs"
    for worker in workers[:_MOST_WORKERS_TRIED]:
        local_only = is_loopback(httpx.URL(worker.url).host)
        if local_only and worker.host != socket.gethostname():
            cause = f"{worker.id} listens on loopback: start it with CONVTUNE_WORKER_HOST=0.0.0.0"
            continue
        headers = {
            "Authorization": f"Bearer {worker.secret}",
            ORDER_HEADER: order.model_dump_json(),
        }
        request = http.build_request(
            "POST",
            f"{worker.url}/run",
            headers=headers,
            content=cast(AsyncIterable[bytes], chunks),
            timeout=_TIMEOUT,
        )
        try:
            return await http.send(request, stream=True)
        except (httpx.ConnectError, httpx.ConnectTimeout):  # No chunk has been consumed yet.
            cause = f"the worker {worker.id} cannot be reached"
        except httpx.TransportError as error:
            raise NoWorker(f"the worker {worker.id} was lost during the run") from error
    raise NoWorker(cause)
