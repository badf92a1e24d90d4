"""JSON files: any body of `/tune`, a bare list of problems, or one problem a line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from convkernels.errors import InvalidProblem
from convtune.workloads.model import Defaults, Row, Workload, expand

_TOKEN = re.compile(r"\S")


def workload(text: str, defaults: Defaults) -> Workload:
    documents = _documents(text)
    first, second = next(documents, None), next(documents, None)
    if first is None:
        raise InvalidProblem("workload", "the file is empty")
    if second is not None:
        return Workload.of(None, chain([first, second], documents), defaults)
    body = first.fields
    return expand({"problems": body} if isinstance(body, list) else body, defaults)


def _documents(text: str) -> Iterator[Row]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while token := _TOKEN.search(text, end):
        line += text.count("\n", counted, token.start())
        counted = token.start()
        try:
            document, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON at column {error.colno}: {error.msg}"
            raise InvalidProblem(f"line {error.lineno}", cause) from None
        except InvalidProblem:
            raise
        except (RecursionError, ValueError):
            raise InvalidProblem(
                f"line {line}", "nests too deeply or has too long a number"
            ) from None
        yield Row(f"line {line}", document)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidProblem(name[:60], "is given twice in one object")
    return fields
