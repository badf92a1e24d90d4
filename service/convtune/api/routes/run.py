"""`/run`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from math import prod
from typing import Annotated, NamedTuple

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Send

from convkernels.errors import InvalidProblem
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.program import Scales
from convkernels.result import Description, Result
from convkernels.variant import Variant
from convtune import tensors
from convtune.api.chooser import Chooser
from convtune.api.errors import Rejected, too_large
from convtune.api.inputs import MAX_HEADER_BYTES, Inputs, from_lists, from_safetensors
from convtune.api.openapi import BINARY, FILE_BODY, json_body, reference, takes
from convtune.api.reading import (
    PROBLEM_FIELDS,
    chunks_of,
    parse_body,
    problem_query,
    query_of,
    read_body,
)
from convtune.api.service import Service
from convtune.schemas import ALGORITHM_HEADER, SAFETENSORS, TIME_HEADER, requests, responses
from convtune.settings import Settings
from convtune.worker.link import Reply, run_on
from convtune.worker.protocol import RunFailed, RunOrder

router = APIRouter(tags=["running"])

# A number in a JSON answer costs about 50 bytes while the answer is built.
MAX_JSON_OUTPUTS = 2**22

_EXAMPLE = {
    "problem": {"input": [1, 1, 4], "filter": [1, 1, 2]},
    "tensors": {"input": [[[1, 2, 3, 4]]], "filter": [[[1, 10]]]},
}
_BODIES = json_body(reference(requests.RunRequest), _EXAMPLE) | FILE_BODY
_FAILURES = {
    "wrong_result": (409, "wrong_result"),
    "too_large": (413, "too_large"),
    "timeout": (422, "too_slow"),
    "crashed": (500, "crashed"),
}


class Run(NamedTuple):
    problem: Problem
    options: requests.RunOptions
    inputs: Inputs


async def _stack() -> AsyncIterator[AsyncExitStack]:
    """FastAPI leaves a dependency only once the response has been sent."""
    async with AsyncExitStack() as stack:
        yield stack


@router.post(
    "/run",
    response_model=responses.RunResult,
    responses={200: {"content": {SAFETENSORS: BINARY}}},
    openapi_extra=takes(Problem, requests.RunOptions, body=_BODIES),
)
async def run(request: Request, until_sent: Annotated[AsyncExitStack, Depends(_stack)]) -> Response:
    """Compute on a worker. A safetensors body has its problem in the query."""
    service, query = Service.of(request), query_of(request)
    if service.runs.locked():
        raise Rejected(429, "busy", f"{service.settings.max_runs} runs are under way already")
    await until_sent.enter_async_context(service.runs)
    kind = request.headers.get("content-type", "")
    named = sorted(PROBLEM_FIELDS.intersection(query))
    if "safetensors" in kind or "octet-stream" in kind or (named and "json" not in kind):
        asked = await _read_safetensors(request, query)
        variant, reply = await until_sent.enter_async_context(_running(service, asked))
        return _Safetensors(asked.problem, variant, reply, service.settings)
    if named:
        raise InvalidProblem(named[0], "belongs under `problem` in a JSON body, not in the query")
    options = requests.RunOptions.parse(query)
    body = await read_body(request, service.settings.max_body_bytes)
    asked = await to_thread.run_sync(_read_json, service.settings, body, options)
    async with _running(service, asked) as (variant, reply):
        content = b"".join([chunk async for chunk in reply.chunks])
    return await to_thread.run_sync(_as_json, asked.problem, variant, reply.time_us, content)


async def _read_safetensors(request: Request, query: dict[str, str]) -> Run:
    problem, options = problem_query(requests.RunOptions, query)
    settings = Service.of(request).settings
    _check_size(problem, settings)
    body = chunks_of(request, settings.max_tensor_bytes + MAX_HEADER_BYTES)
    return Run(problem, options, await from_safetensors(problem, body))


def _read_json(settings: Settings, body: bytes, options: requests.RunOptions) -> Run:
    given = parse_body(body, requests.RunRequest)
    for name in ("algorithm", "scales"):
        if getattr(given, name) and getattr(options, name):
            raise InvalidProblem(name, "is given both in the query and in the body")
        if getattr(given, name):
            options = options.model_copy(update={name: getattr(given, name)})
    _check_size(given.problem, settings)
    if sum(prod(tensor.shape) for tensor in given.problem.outputs.values()) > MAX_JSON_OUTPUTS:
        raise too_large(f"JSON carries up to {MAX_JSON_OUTPUTS:,} outputs; use safetensors")
    return Run(given.problem, options, from_lists(given.problem, given.tensors))


def _check_size(problem: Problem, settings: Settings) -> None:
    nbytes, limit = (
        tensors.nbytes(problem, problem.inputs | problem.outputs),
        settings.max_tensor_bytes,
    )
    if nbytes > limit:
        raise too_large(f"the tensors take {nbytes:,} bytes, and the limit is {limit:,}")


def _scales(problem: Problem, given: requests.RunScales | None) -> Scales:
    """A scale that would be ignored is an error: the caller expects another result."""
    given = given or requests.RunScales()
    for name, value in given:
        if value != 1 and name == "residual" and "residual" not in problem.inputs:
            raise InvalidProblem("scales.residual", "needs a forward op with a residual")
        if value != 1 and name != "residual" and problem.dtype != "int8":
            raise InvalidProblem(f"scales.{name}", "is for int8 alone")
    if abs(product := given.input * given.filter) > requests.MAX_SCALE:
        raise InvalidProblem("scales.filter", "times the input's scale is too large for float32")
    return Scales(product, given.residual, given.output)


@asynccontextmanager
async def _running(service: Service, asked: Run) -> AsyncIterator[tuple[Variant, Reply]]:
    scales = _scales(asked.problem, asked.options.scales)
    chooser = await service.chooser(asked.options)
    chosen = await to_thread.run_sync(_choose, chooser, asked, service.settings.max_run_s)
    workers = await to_thread.run_sync(service.store.fleet.runners, chooser.device, chosen.requires)
    order = RunOrder(
        key=asked.problem.key,
        algorithm=chosen.algorithm,
        inputs=asked.inputs.names,
        scales=scales,
        verify=not isinstance(chosen, Result),
    )
    try:
        async with run_on(service.to_workers, workers, order, asked.inputs.chunks) as reply:
            yield chosen.algorithm, reply
    except RunFailed as failure:
        if failure.code in _FAILURES:
            raise Rejected(*_FAILURES[failure.code], failure.detail) from None
        field = "algorithm" if failure.code == "unavailable" else "tensors"
        raise InvalidProblem(field, failure.detail) from None


def _choose(chooser: Chooser, asked: Run, limit_s: float) -> Description:
    variant = asked.options.algorithm or chooser.answer(asked.problem).algorithm
    chosen = chooser.named(asked.problem, variant)
    known_us = chosen.time_us if isinstance(chosen, Result) else None
    least_s = (known_us or floor_us(Form.of(asked.problem), chooser.target)) / 1e6
    if least_s > limit_s:
        detail = f"it would take {least_s:,.3g} s or more, and a run may take {limit_s:g} s"
        raise Rejected(422, "too_slow", detail)
    return chosen


def _as_json(problem: Problem, variant: Variant, time_us: float, content: bytes) -> Response:
    outputs = tensors.as_lists(tensors.as_outputs(problem, content))
    result = responses.RunResult(tensors=outputs, algorithm=variant, time_us=time_us)
    return Response(result.model_dump_json(), media_type="application/json")


class _Safetensors(StreamingResponse):
    def __init__(
        self, problem: Problem, variant: Variant, reply: Reply, settings: Settings
    ) -> None:
        algorithm, time_us = str(variant), str(reply.time_us)
        header = tensors.safetensors_header(
            problem, problem.outputs, algorithm=algorithm, time_us=time_us
        )

        async def chunks() -> AsyncIterator[bytes]:
            yield header
            async for chunk in reply.chunks:
                yield chunk

        headers = {
            "Content-Length": str(len(header) + tensors.nbytes(problem, problem.outputs)),
            ALGORITHM_HEADER: algorithm,
            TIME_HEADER: time_us,
        }
        super().__init__(chunks(), headers=headers, media_type=SAFETENSORS)
        self._max_silence_s = settings.max_silence_s

    async def stream_response(self, send: Send) -> None:
        async def in_time(message: Message) -> None:
            async with asyncio.timeout(self._max_silence_s):
                await send(message)

        with suppress(TimeoutError):  # The server then hangs up on the unfinished response.
            await super().stream_response(in_time)
