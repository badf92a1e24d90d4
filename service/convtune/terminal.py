"""Tables and JSON on standard output; messages and progress on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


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
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    used = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    table = Table(box=None, pad_edge=False, show_header=any(columns), header_style="bold")
    for title in (columns[index] for index in used):
        if title.startswith(">"):
            table.add_column(title[1:], justify="right", no_wrap=True)
        else:
            table.add_column(title, overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[index]) for index in used))
    # In a pipe a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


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
