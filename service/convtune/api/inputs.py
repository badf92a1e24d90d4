"""The input tensors of `/run`, checked and turned into a stream for a worker."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from convkernels.errors import InvalidProblem
from convkernels.problem import Problem
from convtune.tensors import (
    LENGTH_BYTES,
    Place,
    as_inputs,
    check_names,
    check_shape,
    nbytes,
    places,
    wrong,
)

MAX_HEADER_BYTES = 2**20

_HEADER = TypeAdapter(dict[str, Any])
_PLACES = TypeAdapter(dict[str, Place])


class Inputs(NamedTuple):
    names: tuple[str, ...]
    chunks: AsyncIterator[bytes]
    """The bytes of the named tensors, one after another."""


def from_lists(problem: Problem, tensors: Mapping[str, object]) -> Inputs:
    inputs = as_inputs(problem, tensors)

    async def chunks() -> AsyncIterator[bytes]:
        for content in inputs.values():
            yield bytes(content)

    return Inputs(tuple(inputs), chunks())


async def from_safetensors(problem: Problem, body: AsyncIterator[bytes]) -> Inputs:
    """Reads no further than the header. A body of the wrong length fails as it streams."""
    start = bytearray()

    async def take(count: int) -> bytearray:
        while len(start) < count:
            if (chunk := await anext(body, None)) is None:
                raise InvalidProblem("body", "is not safetensors: it ends within the header")
            start.extend(chunk)
        taken, start[:count] = start[:count], b""
        return taken

    length = int.from_bytes(await take(LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise InvalidProblem("body", "is not safetensors: it does not start with a header's length")
    names = _order(problem, await take(length))
    return Inputs(names, _exactly(nbytes(problem, names), bytes(start), body))


def _order(problem: Problem, header: bytearray) -> tuple[str, ...]:
    """The tensors' names, in the order of their bytes."""
    try:
        entries = _HEADER.validate_json(header)
        entries.pop("__metadata__", None)
        stored = _PLACES.validate_python(entries)
    except ValidationError:
        raise InvalidProblem("body", "is not safetensors: its header cannot be read") from None
    check_names(problem, stored)
    names = sorted(stored, key=lambda name: stored[name].data_offsets)
    for name, expected in places(problem, names).items():
        if stored[name].dtype != expected.dtype:
            raise wrong(problem, name, f"has dtype {stored[name].dtype:.20}")
        check_shape(problem, name, stored[name].shape)
        if stored[name] != expected:
            raise wrong(problem, name, "has data offsets that do not fit its size")
    return tuple(names)


async def _exactly(count: int, first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The last chunk is held back until the body has ended, so a bad body never starts a run."""
    held, received = first, len(first)
    async for chunk in rest:
        received += len(chunk)
        if received > count:
            break
        if chunk:
            yield held
            held = chunk
    if received != count:
        amount = "more" if received > count else f"{received:,} bytes"
        raise InvalidProblem("body", f"should hold {count:,} bytes of tensors, but holds {amount}")
    yield held
