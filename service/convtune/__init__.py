"""convtune finds, remembers and runs the fastest correct algorithm for each convolution."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convkernels.errors import ConvtuneError, InvalidProblem, Refusal
    from convkernels.problem import Problem
    from convtune.client import Client
    from convtune.connection import ServiceError, Unreachable

__all__ = [
    "Client",
    "ConvtuneError",
    "InvalidProblem",
    "Problem",
    "Refusal",
    "ServiceError",
    "Unreachable",
]

_HOMES = {
    "Client": "convtune.client",
    "ConvtuneError": "convkernels.errors",
    "InvalidProblem": "convkernels.errors",
    "Problem": "convkernels.problem",
    "Refusal": "convkernels.errors",
    "ServiceError": "convtune.connection",
    "Unreachable": "convtune.connection",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line starts quickly."""
    if name == "torch":
        return import_module("convtune.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'convtune' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
