"""A workload from a file in any of the formats that people keep shapes in."""

import json
from pathlib import Path, PurePath

from convkernels.errors import InvalidProblem
from convtune.workloads import benchdnn, json_text, onnx_model, spreadsheet
from convtune.workloads.model import MAX_NAME_LENGTH, Defaults, Workload, expand
from convtune.workloads.shipped import network, network_names

MAX_TEXT_BYTES = 16 * 2**20
MAX_MODEL_BYTES = 2**31 - 1  # Protocol Buffers' own limit.
_ZIP, _OLD_OFFICE, _ONNX_FIRST_FIELD = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x08"


def load(
    source: str | Path, defaults: Defaults | None = None, batch: int | None = None
) -> Workload:
    """From a file's path, or the name of a shipped network. Raises InvalidProblem or OSError."""
    path = Path(source)
    if str(source) in network_names() and not path.is_file():
        return expand(network(str(source)), defaults)
    if not path.exists():
        shipped = ", ".join(network_names())
        raise InvalidProblem(str(source), f"is neither a file nor a shipped network ({shipped})")
    with path.open("rb") as file:
        limit = MAX_MODEL_BYTES if _is_model(path.name, file.peek(1)) else MAX_TEXT_BYTES
        size = path.stat().st_size
        _check_size(str(source), size, limit)
        return read(str(source), file.read(size or limit + 1), defaults, batch)


def read(
    file_name: str, data: bytes, defaults: Defaults | None = None, batch: int | None = None
) -> Workload:
    """JSON, CSV, ONNX or benchdnn. `batch` fills in a batch size that the file leaves open.

    Raises InvalidProblem, whose field starts with the file's name and the line or node.
    """
    if batch is not None and batch < 1:
        raise InvalidProblem("batch", "must be at least 1")
    _check_size(
        file_name, len(data), MAX_MODEL_BYTES if _is_model(file_name, data) else MAX_TEXT_BYTES
    )
    try:
        return _read(PurePath(file_name), data, defaults or Defaults(), batch)
    except InvalidProblem as error:
        raise InvalidProblem(f"{file_name}: {error.field}", error.cause) from None


def _read(path: PurePath, data: bytes, defaults: Defaults, batch: int | None) -> Workload:
    name = "".join(filter(str.isprintable, path.stem))[:MAX_NAME_LENGTH] or None
    if _is_model(path.name, data):
        return Workload.of(name, onnx_model.rows(data, batch), defaults)
    if data.startswith((_ZIP, _OLD_OFFICE)):
        raise InvalidProblem("format", "save a spreadsheet as CSV, and export a model as ONNX")
    # Sizes and field names are ASCII, so a legacy code page can spoil only a layer's name.
    text = data.decode(json.detect_encoding(data), errors="replace")
    suffix = path.suffix.lower()
    is_table = suffix in (".csv", ".tsv")
    if suffix in (".json", ".jsonl") or (not is_table and text.lstrip().startswith(("{", "["))):
        workload = json_text.workload(text, defaults)
        return Workload(workload.name or name, workload.layers)
    if is_table or spreadsheet.find_header(text):
        return Workload.of(name, spreadsheet.rows(text), defaults)
    return Workload.of(name, benchdnn.rows(text, batch), defaults)


def _is_model(file_name: str, start: bytes) -> bool:
    return file_name.lower().endswith(".onnx") or start.startswith(_ONNX_FIRST_FIELD)


def _check_size(file_name: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidProblem(file_name, f"is larger than {limit / 2**20:,.0f} MiB")
