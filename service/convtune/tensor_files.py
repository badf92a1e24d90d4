"""Named NumPy arrays to and from safetensors, bfloat16 included, and the files that hold them."""

import json
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from convkernels.arrays import NUMPY_DTYPES, Array, rounded
from convkernels.errors import InvalidProblem
from convkernels.problem import Problem
from convkernels.vocabulary import SPELLINGS

# safetensors names a dtype as our keys do, in capitals. NumPy's defaults are read too.
_DTYPES = {SPELLINGS[name][0].upper(): dtype for name, dtype in NUMPY_DTYPES.items()}
_DTYPES |= {"F64": np.dtype(np.float64), "I64": np.dtype(np.int64)}


def pack(tensors: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in tensors.items()})


def unpack(content: bytes) -> dict[str, Array]:
    """`safetensors.numpy.load` does not know bfloat16."""
    tensors = {}
    for name, tensor in safetensors.deserialize(content):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in _DTYPES:
            raise InvalidProblem(f"tensors.{name}", f"has the unknown dtype {tensor['dtype']}")
        flat = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        tensors[name] = flat.reshape(tensor["shape"])
    return tensors


def as_inputs(problem: Problem, tensors: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Each tensor in its dtype. Floats are rounded; integers have to fit."""
    if tensors.keys() != problem.inputs.keys():
        raise InvalidProblem("tensors", f"must be {list(problem.inputs)}, not {list(tensors)}")
    inputs = {}
    for name, tensor in problem.inputs.items():
        try:
            given = np.asarray(tensors[name])
            if given.dtype.kind in "OSUc":
                given = np.asarray(given.astype(str), np.float64)  # JSON spells NaN as text.
        except ValueError:
            raise InvalidProblem(f"tensors.{name}", "is not an array of real numbers") from None
        inputs[name] = rounded(given, tensor.dtype)
        if inputs[name].dtype.kind == "i" and not np.array_equal(inputs[name], given):
            raise InvalidProblem(f"tensors.{name}", f"has values that are not {tensor.dtype}")
    return inputs


def as_lists(tensors: Mapping[str, Array]) -> dict[str, object]:
    return {
        name: (array if array.dtype.kind == "i" else array.astype(np.float64)).tolist()
        for name, array in tensors.items()
    }


def read(path: Path) -> Mapping[str, ArrayLike]:
    """From a `.json` object of nested lists, an `.npz` archive, or safetensors."""
    try:
        if path.suffix.lower() == ".json":
            return dict(json.loads(path.read_bytes()))
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        return unpack(path.read_bytes())
    except InvalidProblem:
        raise
    except (ValueError, TypeError, EOFError, BadZipFile, safetensors.SafetensorError) as error:
        raise InvalidProblem(str(path), f"does not hold tensors by name: {error}") from None
