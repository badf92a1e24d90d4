"""The tensors of `/run`, held against their problem before a worker sees them."""

import json
from collections.abc import AsyncIterator, Collection, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, StrictInt, TypeAdapter, ValidationError

from convkernels.arrays import NUMPY_DTYPES, Array, rounded
from convkernels.errors import InvalidProblem
from convkernels.problem import Problem, Tensor
from convkernels.vocabulary import ITEM_BYTES, SPELLINGS

MAX_HEADER_BYTES = 2**20
_LENGTH_BYTES = 8


class Inputs(NamedTuple):
    names: tuple[str, ...]
    chunks: AsyncIterator[bytes]
    """The bytes of the named tensors, one after another."""


class _Stored(BaseModel):
    dtype: str
    shape: tuple[StrictInt, ...]
    data_offsets: tuple[StrictInt, StrictInt]


_HEADER = TypeAdapter(dict[str, Any])


def nbytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(prod(shape) * ITEM_BYTES[dtype] for shape, dtype in tensors.values())


def from_lists(problem: Problem, tensors: Mapping[str, object]) -> Inputs:
    """Floats are rounded to their dtype. Integers have to fit it."""
    _check_names(problem, tensors)
    arrays = [_array(problem, name, value) for name, value in tensors.items()]

    async def chunks() -> AsyncIterator[bytes]:
        for array in arrays:
            yield array.tobytes()

    return Inputs(tuple(tensors), chunks())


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

    length = int.from_bytes(await take(_LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise InvalidProblem("body", "is not safetensors: it does not start with a header's length")
    names = _order(problem, await take(length))
    return Inputs(names, _exactly(nbytes(problem.inputs), bytes(start), body))


def to_arrays(problem: Problem, content: bytes) -> dict[str, Array]:
    """The outputs, from their bytes one after another."""
    return {
        name: np.ndarray(problem.stored_shape(name), NUMPY_DTYPES[tensor.dtype], content, begin)
        for name, tensor, begin, _ in _places(problem)
    }


def safetensors_header(problem: Problem, metadata: Mapping[str, str]) -> bytes:
    """What precedes the outputs' bytes. The library can write only tensors that it holds whole."""
    header: dict[str, object] = {"__metadata__": metadata}
    for name, tensor, begin, end in _places(problem):
        shape = problem.stored_shape(name)
        header[name] = {"dtype": _code(tensor), "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _places(problem: Problem) -> list[tuple[str, Tensor, int, int]]:
    places, end = [], 0
    for name, tensor in problem.outputs.items():
        begin, end = end, end + nbytes({name: tensor})
        places.append((name, tensor, begin, end))
    return places


def _code(tensor: Tensor) -> str:
    """safetensors names a dtype as our keys do, in capitals."""
    return SPELLINGS[tensor.dtype][0].upper()


def _expected(problem: Problem, name: str) -> str:
    return f"{problem.inputs[name].dtype} {list(problem.stored_shape(name))}"


def _wrong(problem: Problem, name: str, fault: str) -> InvalidProblem:
    return InvalidProblem(f"tensors.{name}", f"{fault}; expected {_expected(problem, name)}")


def _check_names(problem: Problem, names: Collection[str]) -> None:
    for name in names:
        if name not in problem.inputs:
            taken = ", ".join(f"{one} ({_expected(problem, one)})" for one in problem.inputs)
            raise InvalidProblem(f"tensors.{name:.60}", f"is not read here; expected {taken}")
    for name in problem.inputs:
        if name not in names:
            raise _wrong(problem, name, "is missing")


def _check_shape(problem: Problem, name: str, shape: tuple[int, ...]) -> None:
    if shape != problem.stored_shape(name):
        logical = shape == problem.inputs[name].shape
        hint = f", but a tensor travels in {problem.layout}'s own axis order" if logical else ""
        raise _wrong(problem, name, f"has shape {list(shape)!s:.100}{hint}")


def _array(problem: Problem, name: str, value: object) -> Array:
    dtype = problem.inputs[name].dtype
    try:
        # As objects first: NumPy would read null as NaN, and widen all to the longest string.
        items = np.array(value, dtype=object)
        if not set(map(type, items.ravel().tolist())) <= {int, float, str}:
            raise ValueError
        values = items.astype(np.float64)
    except (ValueError, OverflowError):
        raise _wrong(problem, name, "is not a rectangular array of numbers") from None
    _check_shape(problem, name, values.shape)
    array = rounded(values, dtype)
    if array.dtype.kind == "i" and not np.array_equal(array, values):
        raise _wrong(problem, name, f"holds values that {dtype} cannot")
    return array


def _order(problem: Problem, header: bytearray) -> tuple[str, ...]:
    """The tensors' names, in the order of their bytes."""
    try:
        entries = _HEADER.validate_json(header)
        entries.pop("__metadata__", None)
        stored = {name: _Stored.model_validate(entry) for name, entry in entries.items()}
    except ValidationError:
        raise InvalidProblem("body", "is not safetensors: its header cannot be read") from None
    _check_names(problem, stored)
    names, end = sorted(stored, key=lambda name: stored[name].data_offsets), 0
    for name in names:
        tensor = problem.inputs[name]
        if stored[name].dtype != _code(tensor):
            raise _wrong(problem, name, f"has dtype {stored[name].dtype:.20}")
        _check_shape(problem, name, stored[name].shape)
        begin, end = end, end + nbytes({name: tensor})
        if stored[name].data_offsets != (begin, end):
            raise _wrong(problem, name, "has data offsets that do not fit its size")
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
