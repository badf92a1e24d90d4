"""The lines of an export file: a header, then devices, forms, pins and bans, in JSON Lines."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from convkernels.algorithms.contract import Effort
from convkernels.errors import InvalidProblem
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Measure, Result
from convkernels.target import Target
from convkernels.variant import Name, Variant
from convtune.store.errors import InvalidImport
from convtune.store.records import platform_id

VERSION = 1
HEADER = json.dumps({"format": "convtune", "version": VERSION}).encode() + b"\n"
_LATER_HEADER = re.compile(rb'\{\s*"(format|version)"')
MAX_LINE_BYTES = 32 * 2**20

DeviceId = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,200}$")]
Key = Annotated[str, Field(max_length=1000)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DeviceLine(_Record):
    type: Literal["device"]
    target: Target
    started_at: Measure

    @model_validator(mode="after")
    def _is_plausible(self) -> Self:
        target = self.target
        rates = (target.bandwidth_gbps, target.fma_tflops, target.tensor_tflops)
        sizes = (target.sm_count, target.architecture, target.shared_bytes, target.l2_bytes)
        if not all(1e-9 < rate < 1e9 for rate in rates) or not all(0 <= n < 2**40 for n in sizes):
            raise InvalidProblem("target", "has a rate or a size out of range")
        if not 0 < len(target.id) <= 200:
            raise InvalidProblem("target.name", "must have 1 to 200 letters or digits")
        return self


class Tuning(_Record):
    platform: str
    """A digest of the device and the versions of an earlier line."""
    effort: Effort
    tuned_at: Measure


class Measured(_Record):
    result: Result
    measured_at: Measure


class FormLine(_Record):
    """Problems that share one canonical form, with their results."""

    type: Literal["form"]
    device: DeviceId
    problems: list[Key] = Field(min_length=1)
    tunings: list[Tuning] = []
    results: list[Measured]

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        if len({Form.of(Problem.from_key(key)) for key in self.problems}) > 1:
            raise InvalidProblem("problems", "do not share one canonical form")
        for result in (measured.result for measured in self.results):
            if result.status == "ok" and None in (result.time_us, result.workspace_bytes):
                raise InvalidProblem("results", f"{result.algorithm} lacks its time or workspace")
        return self


class PinLine(_Record):
    type: Literal["pin"]
    device: DeviceId
    key: Key
    algorithm: Variant
    reason: str | None = None
    created_at: Measure

    @model_validator(mode="after")
    def _names_a_problem(self) -> Self:
        Problem.from_key(self.key)
        return self


class BanLine(_Record):
    type: Literal["ban"]
    device: str | None = None
    family: Name
    algorithm: Variant | None = None
    versions: dict[Name, str] = {}
    reason: str | None = None
    created_at: Measure


Line = DeviceLine | FormLine | PinLine | BanLine
_LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="type")])


def write_line(line: Line) -> bytes:
    return line.model_dump_json(exclude_defaults=True).encode() + b"\n"


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    """From the file's start. Exports may be concatenated. Raises InvalidImport."""
    file.seek(0)
    devices: dict[str, str] = {}
    headed = False
    for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        text = raw.removeprefix(BOM_UTF8).strip()
        try:
            if len(raw) > MAX_LINE_BYTES:
                raise ValueError(f"is longer than {MAX_LINE_BYTES >> 20} MiB")
            if text and (not headed or _LATER_HEADER.match(text)):
                _check_header(text)
                headed = True
            elif text:
                line = _LINE.validate_json(text)
                _check_devices(line, devices)
                yield line
        except ValidationError as error:
            raise InvalidImport(f"line {number}: {_cause(error)}") from None
        except ValueError as error:
            raise InvalidImport(f"line {number}: {error}") from None
    if not headed:
        raise InvalidImport("the file is empty")


def _check_header(text: bytes) -> None:
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise ValueError("is in UTF-16; save the file as UTF-8")
    if text.startswith(b"\x1f\x8b"):
        raise ValueError("is compressed with gzip; decompress the file")
    header = json.loads(text) if len(text) < 500 and text[:1] + text[-1:] == b"{}" else {}
    if header.get("format") != "convtune":
        raise ValueError(f"is not the header of an export, {HEADER.decode().strip()}")
    if header.get("version") != VERSION:
        raise ValueError(
            f"the file has version {header.get('version')!r} and this release reads {VERSION}: "
            "upgrade convtune"
        )


def _check_devices(line: Line, devices: dict[str, str]) -> None:
    """`devices` has the device of each platform that the file has described so far."""
    if isinstance(line, DeviceLine):
        devices[platform_id(line.target)] = line.target.id
    elif isinstance(line, FormLine) and (
        line.device not in devices.values()
        or any(devices.get(tuning.platform) != line.device for tuning in line.tunings)
    ):
        raise ValueError(f"no earlier line describes {line.device} with these versions")


def _cause(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"is cut off or is not JSON ({first['ctx']['error']})"
    return str(InvalidProblem.of(error)) if first["loc"] else first["msg"]
