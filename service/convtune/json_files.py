"""The JSON files that convtune writes and reads back: plans, benchmarks, recorded workloads."""

import json
from pathlib import Path
from uuid import uuid4

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from convkernels.errors import InvalidProblem


def read_json[Model: BaseModel](path: Path, model: type[Model], what: str) -> Model:
    """Read a model that has a `version`. Raises InvalidProblem, with the path as its field."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidProblem(str(path), f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidProblem(str(path), f"is not {what}: not JSON ({error})") from None
    known = model.model_fields["version"].default
    version = content.get("version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > known:
        raise InvalidProblem(str(path), f"has format version {version}: upgrade convtune")
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InvalidProblem(str(path), f"is not {what}: {InvalidProblem.of(error)}") from None


def write_json(path: Path, content: object) -> None:
    """Replace the file whole, so that a killed writer leaves the last version."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        partial.write_bytes(to_json(content, indent=1) + b"\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
