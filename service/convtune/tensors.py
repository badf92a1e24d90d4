"""The tensors of a run, held against their problem and laid out as they travel."""

import json
from collections.abc import Collection, Mapping
from math import prod
from numbers import Real
from typing import NamedTuple

import numpy as np

from convkernels.arrays import NUMPY_DTYPES, Array, rounded
from convkernels.errors import InvalidProblem
from convkernels.problem import Problem
from convkernels.vocabulary import ITEM_BYTES, SPELLINGS, Dtype

LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header."""
CODES: dict[Dtype, str] = {dtype: SPELLINGS[dtype][0].upper() for dtype in ITEM_BYTES}
"""safetensors names a dtype as our keys do, in capitals."""


class Place(NamedTuple):
    """A tensor's entry in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def places(problem: Problem, names: Collection[str]) -> dict[str, Place]:
    """Of tensors whose bytes follow one another."""
    tensors, found, end = problem.inputs | problem.outputs, {}, 0
    for name in names:
        shape, dtype = tensors[name]
        begin, end = end, end + prod(shape) * ITEM_BYTES[dtype]
        found[name] = Place(CODES[dtype], problem.stored_shape(name), (begin, end))
    return found


def nbytes(problem: Problem, names: Collection[str]) -> int:
    return max(place.data_offsets[1] for place in places(problem, names).values())


def safetensors_header(problem: Problem, names: Collection[str], **metadata: str) -> bytes:
    """What precedes the tensors' bytes. The library can write only a copy of them all."""
    entries = {name: place._asdict() for name, place in places(problem, names).items()}
    text = json.dumps({"__metadata__": metadata, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def as_inputs(problem: Problem, tensors: Mapping[str, object]) -> dict[str, memoryview]:
    """The bytes of arrays or nested lists. Floats are rounded to their dtype; integers must fit."""
    check_names(problem, tensors)
    return {
        name: _array(problem, name, value).ravel().view(np.uint8).data
        for name, value in tensors.items()
    }


def as_outputs(problem: Problem, content: bytes) -> dict[str, Array]:
    """From their bytes, one after another."""
    dtypes = {name: NUMPY_DTYPES[tensor.dtype] for name, tensor in problem.outputs.items()}
    return {
        name: np.ndarray(place.shape, dtypes[name], content, place.data_offsets[0])
        for name, place in places(problem, dtypes).items()
    }


def as_lists(tensors: Mapping[str, Array]) -> dict[str, object]:
    return {
        name: (array if array.dtype.kind == "i" else array.astype(np.float64)).tolist()
        for name, array in tensors.items()
    }


def _expected(problem: Problem, name: str) -> str:
    return f"{problem.inputs[name].dtype} {list(problem.stored_shape(name))}"


def wrong(problem: Problem, name: str, fault: str) -> InvalidProblem:
    return InvalidProblem(f"tensors.{name}", f"{fault}; expected {_expected(problem, name)}")


def check_names(problem: Problem, names: Collection[str]) -> None:
    for name in names:
        if name not in problem.inputs:
            taken = ", ".join(f"{one} ({_expected(problem, one)})" for one in problem.inputs)
            raise InvalidProblem(f"tensors.{name:.60}", f"is not read here; expected {taken}")
    for name in problem.inputs:
        if name not in names:
            raise wrong(problem, name, "is missing")


def check_shape(problem: Problem, name: str, shape: tuple[int, ...]) -> None:
    if shape != problem.stored_shape(name):
        logical = shape == problem.inputs[name].shape
        hint = f", but a tensor travels in {problem.layout}'s own axis order" if logical else ""
        raise wrong(problem, name, f"has shape {list(shape)!s:.100}{hint}")


def _array(problem: Problem, name: str, value: object) -> Array:
    try:
        values = np.asarray(value) if hasattr(value, "__array__") else _from_lists(value)
    except (ValueError, OverflowError):
        raise wrong(problem, name, "is not a rectangular array of numbers") from None
    except (TypeError, RuntimeError) as error:
        raise wrong(problem, name, f"cannot be read by NumPy: {error}") from None
    if values.dtype.kind not in "biuf" and values.dtype != NUMPY_DTYPES["bfloat16"]:
        raise wrong(problem, name, f"has dtype {values.dtype}")
    check_shape(problem, name, values.shape)
    dtype = problem.inputs[name].dtype
    array = rounded(values, dtype)
    if array.dtype.kind == "i" and not np.array_equal(array, values):
        raise wrong(problem, name, f"holds values that {dtype} cannot")
    return array


def _from_lists(value: object) -> Array:
    """As objects first: NumPy would read null as NaN, and widen all to the longest string."""
    items = np.array(value, dtype=object)
    kinds = set(map(type, items.ravel().tolist()))
    if bool in kinds or not all(issubclass(kind, Real | str) for kind in kinds):
        raise ValueError
    return items.astype(np.float64)
