"""The front end's side of a worker's private /run endpoint."""

import socket
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from convkernels.errors import ConvtuneError
from convkernels.problem import Problem
from convtune.schemas import TIME_HEADER
from convtune.settings import is_loopback
from convtune.store.records import Worker
from convtune.tensors import nbytes
from convtune.worker.protocol import ORDER_HEADER, RunFailed, RunOrder

_MOST_WORKERS_TRIED = 4
# The worker bounds a run's time itself. This only ends the wait for one that has frozen.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=3, sock_read=900)
_BUFFER_BYTES = 2**20


class NoWorker(ConvtuneError):
    """No worker could take the run. The same request may succeed later."""


class Reply(NamedTuple):
    time_us: float
    chunks: AsyncIterator[bytes]


@asynccontextmanager
async def run_on(
    http: aiohttp.ClientSession,
    workers: Sequence[Worker],
    order: RunOrder,
    chunks: AsyncIterable[bytes],
) -> AsyncIterator[Reply]:
    """Stream the inputs to the first worker that can be reached.

    Raises NoWorker, RunFailed, and whatever `chunks` raises.
    """
    async with await _send(http, workers, order, chunks) as response:
        if response.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            raise RunFailed(**await response.json())
        if response.status != HTTPStatus.OK:
            raise NoWorker(f"the worker answered {response.status}: {await response.text():.200}")
        yield Reply(float(response.headers[TIME_HEADER]), _received(response))


async def _received(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.content.iter_any():
            yield chunk
    except aiohttp.ClientError as error:
        raise NoWorker("the worker was lost while it sent the outputs") from error


async def _send(
    http: aiohttp.ClientSession,
    workers: Sequence[Worker],
    order: RunOrder,
    chunks: AsyncIterable[bytes],
) -> aiohttp.ClientResponse:
    cause = "no live worker has this device with the versions that the algorithm needs"
    size, faults = nbytes(Problem.from_key(order.key), order.inputs), list[Exception]()

    async def body() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield chunk
        except Exception as fault:  # aiohttp would report it as a broken connection.
            faults.append(fault)
            raise

    for worker in workers[:_MOST_WORKERS_TRIED]:
        local_only = is_loopback(urlsplit(worker.url).hostname or "")
        if local_only and worker.host != socket.gethostname():
            cause = f"{worker.id} listens on loopback: start it with CONVTUNE_WORKER_HOST=0.0.0.0"
            continue
        headers = {
            "Authorization": f"Bearer {worker.secret}",
            "Content-Length": str(size),
            ORDER_HEADER: order.model_dump_json(),
        }
        try:
            return await http.post(
                f"{worker.url}/run",
                data=body(),
                headers=headers,
                allow_redirects=False,
                timeout=_TIMEOUT,
                read_bufsize=_BUFFER_BYTES,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            cause = f"the worker {worker.id} cannot be reached"  # No chunk has been consumed yet.
        except aiohttp.ClientError as error:
            lost = NoWorker(f"the worker {worker.id} was lost during the run")
            raise (faults[0] if faults else lost) from error
    raise NoWorker(cause)
