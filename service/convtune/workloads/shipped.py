"""The networks that ship in the package, traced from their public implementations."""

import json
from pathlib import Path
from typing import Any

from convkernels.errors import InvalidProblem

_FOLDER = Path(__file__).with_name("networks")


def network_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def network(name: str) -> dict[str, Any]:
    """A shipped network's workload file, as `expand` and `/tune` take it."""
    names = network_names()
    if name not in names:
        raise InvalidProblem("workload", f"{name!r:.60} is not one of {', '.join(names)}")
    body: dict[str, Any] = json.loads((_FOLDER / f"{name}.json").read_bytes())
    return body
