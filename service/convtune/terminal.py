"""Tables and JSON on standard output; messages and progress on standard error."""

import operator
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Rich takes a third of a millisecond to lay out a row.
_MAX_STYLED_ROWS = 1000
_MIN_WRAPPED_WIDTH = 28


def printable(text: object) -> str:
    """One line without control characters: names and reasons must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def say(message: str) -> None:
    print(printable(message))


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_json(value: object) -> None:
    from pydantic_core import to_json

    print(to_json(value, by_alias=True, inf_nan_mode="strings", ensure_ascii=True).decode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A title that starts with `>` aligns its column to the right. Empty columns are left out."""
    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    if not cells:
        return
    used = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    titles = [columns[index] for index in used]
    cells = [[row[index] for index in used] for row in cells]
    lines = [[title.lstrip(">") for title in titles], *cells] if any(titles) else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    # Keys and algorithms get copied, so only the last column may wrap, and never in a pipe.
    room = shutil.get_terminal_size().columns - sum(width + 2 for width in widths[:-1])
    if sys.stdout.isatty() and room >= _MIN_WRAPPED_WIDTH and len(cells) <= _MAX_STYLED_ROWS:
        _print_styled(titles, cells)
        return
    pads = [str.rjust if title.startswith(">") else str.ljust for title in titles]
    for line in lines:
        print("  ".join(map(operator.call, pads, line, widths)).rstrip())


def _print_styled(titles: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(titles), header_style="bold")
    for number, title in enumerate(titles, 1):
        table.add_column(
            title.lstrip(">"),
            justify="right" if title.startswith(">") else "left",
            no_wrap=number < len(titles),
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def progress(*, in_bytes: bool = False) -> "Progress":
    """A bar that shows only on a terminal and disappears when done."""
    from rich import progress as bars
    from rich.console import Console

    return bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


def duration(time_us: float | None) -> str | None:
    return None if time_us is None else f"{time_us:,.1f} us"


def size(count: int | None) -> str | None:
    from pydantic import ByteSize

    return None if count is None else ByteSize(count).human_readable(separator=" ")


def error_ratio(error: float | None) -> str | None:
    return None if error is None else f"{error:.1e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
