"""Values as people type them into a query, an option or a variable."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field
from pydantic_core import from_json

_BYTE_COUNT = re.compile(r"\s*([0-9]+(_[0-9]+)*|[0-9]*\.?[0-9]+\s*[a-zA-Z]+)\s*")


def words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def named_values(value: Any) -> Any:
    """`a:1,b:2`, or a JSON object as text, to a dict."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return from_json(value)
    pairs = [word.replace("=", ":", 1).partition(":") for word in words(value)]
    if not all(text for _, _, text in pairs):
        raise ValueError(f"{value!r:.60} is not of the form name:value,name:value")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise ValueError("gives a name twice")
    return {name: text for name, _, text in pairs}


def _whole_text(value: Any) -> Any:
    """ByteSize ignores what follows a number: it would read `2,5GB` and `2**30` as two bytes."""
    if isinstance(value, str) and not _BYTE_COUNT.fullmatch(value):
        raise ValueError(f"{value!r:.60} is not a size such as 0, 1000000, 1.5GB or 64MiB")
    return value


ByteCount = Annotated[ByteSize, Field(ge=0), BeforeValidator(_whole_text)]
