"""oneDNN benchdnn shape files, conv and ip: lines such as `mb50ic64ih56oc64kh3ph1n"res2a*3"`."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from convkernels.errors import InvalidProblem
from convtune.workloads.model import Row

DEFAULT_BATCH = 2
_WORD = re.compile(r'#.*|(?:[^\s"#]++|"[^"]*+"?)++')
_DESCRIPTOR = re.compile(r"((?:[a-mo-z]{1,2}[0-9]{1,18}|_)*+)(?:n(.*))?", re.IGNORECASE)
_ENTRY = re.compile(r"([a-z]+)([0-9]+)")
_AXES = "dhw"
_ENTRIES = {"g", "mb", "ic", "oc", *(what + axis for what in "iokspd" for axis in _AXES)}


class _Axis(NamedTuple):
    size: int
    window: int
    stride: int
    dilation: int
    padding: tuple[int, int]


def rows(text: str, batch: int | None) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        for word in _WORD.finditer(line.rstrip()):
            if not word[0].startswith("#"):
                try:
                    yield Row(f"line {number}", _layer(word[0], batch or DEFAULT_BATCH))
                except InvalidProblem as error:
                    raise InvalidProblem(f"line {number}: {error.field}", error.cause) from None


def _layer(word: str, batch: int) -> dict[str, object]:
    if word.startswith("--"):
        raise InvalidProblem(word[:60], "is a benchdnn option; give a file that has only shapes")
    match = _DESCRIPTOR.fullmatch(word) if len(word) < 1000 else None
    if not match or not match[1]:
        cause = (
            "is not a benchdnn descriptor such as mb8ic64ih56oc64kh3ph1, "
            "and the file is not JSON, ONNX, or CSV with the columns `input` and `filter`"
        )
        raise InvalidProblem(f"{word!r:.60}", cause)
    entries: dict[str, int] = {}
    for name, value in _ENTRY.findall(match[1].lower()):
        if name not in _ENTRIES or name in entries:
            raise InvalidProblem(name, "is given twice" if name in entries else "unknown entry")
        entries[name] = int(value)
    # A name that ends in *3 stands for three such layers.
    name, count = re.split(r"\*(?=[0-9]+$)|$", (match[2] or "").strip('"'), maxsplit=1)
    return {**_problem({"mb": batch} | entries), "name": name or None, "count": count or 1}


def _problem(entries: dict[str, int]) -> dict[str, object]:
    axes = "".join(a for a in _AXES if any(what + a in entries for what in "iokspd"))
    if axes not in ("", "w", "h", "hw", "d", "dhw"):
        raise InvalidProblem(f"i{axes[0]}", "give the depth axis alone, or with both the others")
    # An axis that is given alone stands for those below it too.
    axes = {"h": "hh", "d": "ddd"}.get(axes, axes)
    batch, channels, features = (_positive(entries, name) for name in ("mb", "ic", "oc"))
    if entries.keys() <= {"mb", "ic", "oc", "id", "ih", "iw"}:
        sample = [channels, *(_positive(entries, f"i{axis}") for axis in axes)]
        return {"kind": "inner_product", "input": [batch, *sample], "filter": [features, *sample]}
    groups = _positive({"g": 1} | entries, "g")
    if channels % groups:
        raise InvalidProblem("g", f"{groups} does not divide {channels} channels")
    sizes, window, stride, dilation, padding = zip(
        *(_axis(entries, axis) for axis in axes or "h"), strict=True
    )
    return {
        "input": [batch, channels, *sizes],
        "filter": [features, channels // groups, *window],
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "groups": groups,
    }


def _axis(entries: dict[str, int], axis: str) -> _Axis:
    size, window = _positive(entries, f"i{axis}"), _positive(entries, f"k{axis}")
    stride = _positive({f"s{axis}": 1} | entries, f"s{axis}")
    dilation = entries.get(f"d{axis}", 0) + 1
    span = (window - 1) * dilation + 1
    before = after = entries.get(f"p{axis}", 0)
    if output := entries.get(f"o{axis}"):
        total = (output - 1) * stride + span - size
        before = after = entries.get(f"p{axis}", int(total / 2))  # C's division.
        # Padding that no window reaches changes nothing, and PyTorch's is the same on both sides.
        if not 0 <= before + after - total < stride:
            after = total - before
    return _Axis(size, window, stride, dilation, (before, after))


def _positive(entries: dict[str, int], name: str) -> int:
    if not entries.get(name):
        raise InvalidProblem(name, "must be at least 1" if name in entries else "is missing")
    return entries[name]
