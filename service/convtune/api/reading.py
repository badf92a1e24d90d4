"""Queries and bodies, read strictly and within their limits."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from convkernels.errors import InvalidProblem
from convkernels.problem import Parsed, Problem
from convtune.api.errors import Rejected, too_large
from convtune.api.service import Service

PROBLEM_FIELDS = frozenset({*Problem.model_fields, "key"})


def query_of(request: Request) -> dict[str, str]:
    """A repeated parameter is a list: `input=1&input=3` is `input=1,3`."""
    values: dict[str, list[str]] = {}
    for name, value in request.query_params.multi_items():
        values.setdefault(name, []).append(value)
    return {name: ",".join(listed) for name, listed in values.items()}


def read_query[Model: Parsed](request: Request, model: type[Model]) -> Model:
    return model.parse(query_of(request))


def no_query(request: Request) -> None:
    read_query(request, Parsed)


def problem_query[Model: Parsed](
    model: type[Model], query: Mapping[str, str]
) -> tuple[Problem, Model]:
    """The problem that a query names by its fields or its key, and the other parameters."""
    fields = {name: value for name, value in query.items() if name in PROBLEM_FIELDS}
    rest = model.parse({name: query[name] for name in query.keys() - fields.keys()})
    if "key" not in fields:
        return Problem.parse(fields), rest
    if others := sorted(fields.keys() - {"key"}):
        raise InvalidProblem(others[0], "cannot stand beside `key`, which names the whole problem")
    return Problem.from_key(fields["key"]), rest


def take_any_layout(fields: dict[str, Any]) -> bool:
    """Remove `layout=any`, which is a question about two problems and not a layout."""
    asked = str(fields.get("layout")).strip().lower() == "any"
    if asked:
        del fields["layout"]
    return asked


async def chunks_of(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    refusal = too_large(f"the body is larger than this call's limit of {limit_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise refusal
    received, stream = 0, request.stream()
    while chunk := await _next(stream, Service.of(request).settings.max_silence_s):
        received += len(chunk)
        if received > limit_bytes:
            raise refusal
        yield chunk


async def _next(stream: AsyncIterator[bytes], within_s: float) -> bytes:
    try:
        async with asyncio.timeout(within_s):
            return await anext(stream, b"")
    except TimeoutError:
        raise Rejected(408, "stalled", f"no part of the body came for {within_s:g} s") from None


async def read_body(request: Request, limit_bytes: int) -> bytes:
    return b"".join([chunk async for chunk in chunks_of(request, limit_bytes)])


def parse_json(body: bytes) -> Any:
    """Whatever the Content-Type says (curl's default is a form's), with or without a BOM."""
    try:
        return from_json(body.decode(json.detect_encoding(body)))
    except ValueError as error:
        raise InvalidProblem("body", f"is not JSON: {error}") from None


def parse_body[Model: Parsed](body: bytes, model: type[Model]) -> Model:
    if not isinstance(fields := parse_json(body), dict):
        raise InvalidProblem("body", "must be a JSON object")
    return model.parse(fields)
