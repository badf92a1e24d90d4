"""Files of named arrays: safetensors (bfloat16 included), JSON and `.npz`."""

import json
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike
from pydantic_core import to_json

from convkernels.arrays import NUMPY_DTYPES, Array
from convkernels.errors import InvalidProblem
from convtune.tensors import CODES, as_lists

_DTYPES = {CODES[name]: dtype for name, dtype in NUMPY_DTYPES.items()}
_DTYPES |= {"F64": np.dtype(np.float64), "I64": np.dtype(np.int64)}  # NumPy's defaults.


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


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    """As `.json`, or else as safetensors."""
    if path.suffix.lower() == ".json":
        path.write_bytes(to_json(as_lists(tensors), inf_nan_mode="strings"))
    else:
        path.write_bytes(pack(tensors))
