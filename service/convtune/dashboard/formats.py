"""How numbers, moments and algorithm families appear in pages."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from zlib import crc32

from convkernels.algorithms.registry import FAMILIES
from convtune import terminal

NOTHING = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"
_HUES = 26
# The first hues are the easiest to tell apart, so they go to the families that win most often.
_FREQUENT = (
    *("depthwise", "implicit_gemm", "gemm", "implicit_gemm_filter", "depthwise_banded"),
    *("planar_gemm", "merge_groups", "channels_last", "direct", "tap_gemm", "im2col"),
)
_TIME_UNITS = ((1e6, "s"), (1e3, "ms"), (1, "\N{MICRO SIGN}s"))
_AGE_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def digits(value: float) -> str:
    """Three significant digits, as times are stored, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(time_us: float | None) -> str:
    if time_us is None:
        return NOTHING
    scale, unit = next((u for u in _TIME_UNITS if time_us >= 0.9995 * u[0]), _TIME_UNITS[-1])
    return f"{digits(time_us / scale)} {unit}"


def size(count: int | None) -> str:
    return (terminal.size(count) or NOTHING).replace(".0 ", " ")


def ratio(value: float | None) -> str:
    return NOTHING if value is None else digits(value) + TIMES


def age(moment: float) -> str:
    seconds = time.time() - moment
    return next((f"{seconds // s:.0f} {u} ago" for s, u in _AGE_UNITS if seconds >= s), "just now")


def utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def hue(family: str) -> str:
    """The CSS class of a family's colour, which is the same on every page."""
    if family == "cudnn":
        return "hue-baseline"
    others = [name for name in dict.fromkeys([*_FREQUENT, *FAMILIES]) if name != "cudnn"]
    return f"hue-{(others.index(family) if family in others else crc32(family.encode())) % _HUES}"


FILTERS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (digits, duration, size, ratio, age, utc, hue)},
    "counted": terminal.counted,
    "error_ratio": terminal.error_ratio,
    "whole": "{:,}".format,
    "percent": "{:.1%}".format,
}
