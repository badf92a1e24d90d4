"""CSV as spreadsheets save it: a problem a row, with Problem's fields as columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from convkernels.errors import InvalidProblem
from convkernels.problem import Problem
from convtune.workloads.model import LayerNotes, Row

MAX_TITLE_LINES = 100
_DELIMITERS = ",;\t|"
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
_COLUMNS = {*Problem.model_fields, *LayerNotes.model_fields, "key", *_REMARKS}
_OTHER_TITLES = {
    "layer": "name",
    "layer_name": "name",
    "input_shape": "input",
    "filter_shape": "filter",
}


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def find_header(text: str) -> Header | None:
    """The first line that names `input` and `filter`, or `key`. What is above it is a title."""
    for number, line in enumerate(islice(io.StringIO(text, newline=None), MAX_TITLE_LINES), 1):
        if len(line) > csv.field_size_limit():
            return None
        for delimiter in _DELIMITERS:
            columns = [_column(cell) for cell in next(_reader([line], delimiter))]
            if {"input", "filter"} <= set(columns) or "key" in columns:
                return Header(number, delimiter, columns)
    return None


def rows(text: str) -> Iterator[Row]:
    header = find_header(text)
    if header is None:
        raise InvalidProblem("header", "no line has the columns `input` and `filter`, or `key`")
    _check(header)
    below = islice(io.StringIO(text, newline=None), header.line, None)
    reader = _reader(below, header.delimiter)
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        try:
            record = next(reader, None)
            if record is None:
                return
            cells = [cell.strip() for cell in record]
            if any(cells) and not _is_aside(cells, header):
                yield Row(place, _fields(cells, header))
        except csv.Error as error:
            raise InvalidProblem(place, f"is not valid CSV: {error}") from None
        except InvalidProblem as error:
            raise InvalidProblem(f"{place}: {error.field}", error.cause) from None


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _column(title: str) -> str:
    name = re.sub(r"[\s-]+", "_", title.replace("\ufeff", "").strip().lower())
    return _OTHER_TITLES.get(name, name)


def _check(header: Header) -> None:
    seen = set()
    for column in filter(None, header.columns):
        place = f"line {header.line}: {column:.60}"
        if column not in _COLUMNS:
            known = ", ".join([*Problem.model_fields, "name", "count", "needs_input_grad", "notes"])
            raise InvalidProblem(place, f"unknown column; the columns are {known}")
        if column in seen:
            raise InvalidProblem(place, "two columns have this title")
        seen.add(column)


def _is_aside(cells: list[str], header: Header) -> bool:
    """A comment, or the header again, as where two files were joined."""
    may_be_a_layer = header.columns[0] in ("name", "") and re.search("[0-9]", "".join(cells[1:]))
    if cells[0].startswith("#") and not may_be_a_layer:
        return True
    return [_column(cell) for cell in cells] == header.columns


def _fields(cells: list[str], header: Header) -> dict[str, object]:
    fields: dict[str, object] = {}
    for index, cell in enumerate(cells):
        column = header.columns[index] if index < len(header.columns) else ""
        if "\n" in cell and column not in _REMARKS and header.delimiter in cell:
            raise InvalidProblem(
                column or "row", "runs on into the next line: a quote is left open"
            )
        if cell and column and column not in _REMARKS:
            fields[column] = _value(column, cell)
        elif cell and not column and index > 0:  # An untitled first column numbers the rows.
            cause = f"holds {cell!r:.40} but has no title; write a shape as 8x64x56x56, or quote it"
            raise InvalidProblem(f"column {index + 1}", cause)
    return fields


def _value(column: str, cell: str) -> object:
    if column == "count" and re.fullmatch(r"[0-9]{1,3}[.,][0-9]{3}", cell):
        raise InvalidProblem(column, f"{cell!r} is ambiguous: write it without a separator")
    if column != "name" and re.fullmatch(r"[0-9]+(\.[0-9]+)?E\+[0-9]{1,2}", cell, re.IGNORECASE):
        return float(cell)
    return cell
