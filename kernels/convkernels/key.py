"""A problem's key, such as `fwd.bf16.nhwc.i128x64x56x56.f64x64x3x3.p1.bias.relu`.

A key is op, dtype and layout, then one token for each field that differs from its default. It needs
no escaping in a URL or a shell.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_args

from convkernels.errors import InvalidProblem
from convkernels.vocabulary import SPELLINGS, Activation

_LEADING = ("op", "dtype", "layout")
_NUMBERS = {
    "i": ("input", None),
    "f": ("filter", None),
    "s": ("stride", "1"),
    "d": ("dilation", "1"),
    "p": ("padding", "0"),
    "g": ("groups", "1"),
    "op": ("output_padding", "0"),
}
_FLAGS: dict[str, tuple[str, object]] = {
    "ip": ("kind", "inner_product"),
    "transposed": ("transposed", True),
    "flip": ("mode", "convolution"),
    "bias": ("bias", True),
    "fullbias": ("bias", "full"),
    "residual": ("residual", True),
    **{name: ("activation", name) for name in get_args(Activation)[1:]},
}
_DTYPES = {"bias": "bias_dtype", "out": "output_dtype", "math": "compute"}


def dtype_defaults(dtype: str) -> dict[str, str]:
    """The defaults that depend on `dtype`."""
    if dtype == "int8":
        return {"bias_dtype": "float32", "output_dtype": dtype, "compute": "int32"}
    return {"bias_dtype": dtype, "output_dtype": dtype, "compute": "float32"}


@lru_cache(maxsize=4096)
def _numbers(field: str, value: Any) -> str:
    if field == "groups":
        return str(value)
    if field == "padding":
        value = [before if before == after else f"{before}:{after}" for before, after in value]
    if field not in ("input", "filter") and len(set(value)) == 1:
        value = value[:1]
    return "x".join(map(str, value))


def write(fields: Mapping[str, Any]) -> str:
    tokens = [SPELLINGS[fields[field]][0] for field in _LEADING]
    for prefix, (field, default) in _NUMBERS.items():
        if (text := _numbers(field, fields[field])) not in (default, ""):
            tokens.append(prefix + text)
    tokens += [token for token, (field, value) in _FLAGS.items() if fields[field] == value]
    defaults = dtype_defaults(fields["dtype"])
    for prefix, field in _DTYPES.items():
        if fields[field] != defaults[field]:
            tokens.append(f"{prefix}-{SPELLINGS[fields[field]][0]}")
    return ".".join(tokens)


def read(key: str) -> dict[str, object]:
    """The fields that a key names, not yet validated."""
    tokens = key.strip().split(".")
    if len(tokens) < 5:
        raise InvalidProblem("key", "is not of the form fwd.f32.nchw.i1x3x8x8.f4x3x3x3")
    fields: dict[str, object] = dict(zip(_LEADING, tokens, strict=False))
    for token in tokens[len(_LEADING) :]:
        prefix, _, dtype = token.partition("-")
        if token in _FLAGS:
            field, value = _FLAGS[token]
        elif prefix in _DTYPES:
            field, value = _DTYPES[prefix], dtype
        elif (match := re.fullmatch(r"([a-z]+)([-0-9][-0-9:x]*)", token)) and match[1] in _NUMBERS:
            field, value = _NUMBERS[match[1]][0], match[2]
        else:
            raise InvalidProblem("key", f"has an unknown part {token!r:.40}")
        if field in fields:
            raise InvalidProblem("key", f"gives {field} twice")
        fields[field] = value
    return fields
