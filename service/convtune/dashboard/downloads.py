"""Tables as CSV files for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from fastapi.responses import StreamingResponse

# Where a spreadsheet would start a formula: at the head of a cell or, if it splits at semicolons
# or tabs and so overlooks our quotes, after one of those or a line break.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[ \"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=\s)")
_ROWS_A_CHUNK = 1000


def download(
    name: str, columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> StreamingResponse:
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return StreamingResponse(_chunks(columns, iter(rows)), 200, headers, "text/csv")


def _chunks(columns: Sequence[str], rows: Iterator[Sequence[object]]) -> Iterator[str]:
    yield "\N{BYTE ORDER MARK}"  # Without it Excel assumes a legacy code page.
    chunk: list[Sequence[object]] = [columns]
    while chunk:
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in chunk)
        yield text.getvalue()
        chunk = list(islice(rows, _ROWS_A_CHUNK))


def _inert(cell: object) -> object:
    return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell
