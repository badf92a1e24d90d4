"""A worker's private /run. Tensors pass to and from the child in a memory file, not a pipe."""

import asyncio
import ctypes
import mmap
import os
import socket
import threading
from collections.abc import AsyncIterator
from secrets import compare_digest
from typing import IO

import uvicorn
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from convkernels.errors import ConvtuneError, InvalidProblem, TooLarge, Unavailable, WrongResult
from convkernels.problem import Problem
from convtune.schemas import TIME_HEADER
from convtune.settings import Settings
from convtune.tensors import nbytes
from convtune.worker.device import ChildLost, DeviceProcess
from convtune.worker.protocol import ORDER_HEADER, RunCode, RunFailed, RunOrder

_CHUNK_BYTES = 2**20
# Longer than a client keeps an idle connection, so that it never sends into one being closed.
_KEEP_ALIVE_S = 75
_LIBC, _MFD_CLOEXEC = ctypes.CDLL(None, use_errno=True), 1


class Endpoint:
    def __init__(
        self, settings: Settings, device: DeviceProcess, secret: str, listener: socket.socket
    ) -> None:
        self._device = device
        self._authorization = f"Bearer {secret}".encode()
        self._max_bytes = settings.max_tensor_bytes
        self._held_bytes = 0
        self._room = asyncio.Condition()
        config = uvicorn.Config(
            self,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def stop(self, timeout_s: float) -> None:
        """Take no more runs, and wait for those that have begun."""
        self._server.should_exit = True
        self._thread.join(timeout_s)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        refusal: Response
        try:
            if compare_digest(
                request.headers.get("authorization", "").encode(), self._authorization
            ):
                return await self._run(request, send)
            refusal = PlainTextResponse("this endpoint is for convtune's front ends", 401)
        except RunFailed as failure:
            refusal = JSONResponse({"code": failure.code, "detail": failure.detail}, 422)
        except ConvtuneError as error:
            refusal = PlainTextResponse(str(error), 503)
        except ClientDisconnect:
            return None
        return await refusal(scope, receive, send)

    async def _run(self, request: Request, send: Send) -> None:
        try:
            order = RunOrder.model_validate_json(request.headers.get(ORDER_HEADER, ""))
        except ValidationError as error:
            raise RunFailed("bad_tensors", str(InvalidProblem.of(error))) from None
        problem = Problem.from_key(order.key)
        input_bytes, output_bytes = nbytes(problem, order.inputs), nbytes(problem, problem.outputs)
        if (total := input_bytes + output_bytes) > self._max_bytes:
            detail = f"the tensors hold {total:,} bytes, and a worker takes {self._max_bytes:,}"
            raise RunFailed("too_large", detail)
        # The limit on one run also bounds the memory of all that are under way.
        async with self._room:
            await self._room.wait_for(lambda: self._held_bytes + total <= self._max_bytes)
            self._held_bytes += total
        try:
            with _memory_file() as file:
                await _receive(request, file, input_bytes)
                file.truncate(max(input_bytes, output_bytes))
                time_us = await run_in_threadpool(self._execute, order, file)
                headers = {TIME_HEADER: str(time_us), "Content-Length": str(output_bytes)}
                response = StreamingResponse(_read(file, output_bytes), headers=headers)
                await response(request.scope, request.receive, send)
        finally:
            async with self._room:
                self._held_bytes -= total
                self._room.notify_all()

    def _execute(self, order: RunOrder, file: IO[bytes]) -> float:
        try:
            return self._device.run(order, file.fileno())
        except ChildLost as loss:
            code: RunCode = "timeout" if loss.status == "timeout" else "crashed"
            raise RunFailed(code, f"{order.algorithm} {loss}") from None
        except Unavailable as error:
            raise RunFailed("unavailable", str(error)) from None
        except WrongResult as error:
            raise RunFailed("wrong_result", str(error)) from None
        except TooLarge as error:
            raise RunFailed("too_large", str(error)) from None


def _memory_file() -> IO[bytes]:
    """Builds of Python that are made to run on any Linux have no `os.memfd_create`."""
    descriptor = _LIBC.memfd_create(b"convtune-run", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


async def _receive(request: Request, file: IO[bytes], expected: int) -> None:
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > expected:
            break
        file.write(chunk)
    file.flush()
    if received != expected:
        amount = "more" if received > expected else f"{received:,}"
        raise RunFailed("bad_tensors", f"the inputs must hold {expected:,} bytes, not {amount}")


async def _read(file: IO[bytes], count: int) -> AsyncIterator[memoryview]:
    mapped = memoryview(mmap.mmap(file.fileno(), count, prot=mmap.PROT_READ))
    for offset in range(0, count, _CHUNK_BYTES):
        yield mapped[offset : offset + _CHUNK_BYTES]
