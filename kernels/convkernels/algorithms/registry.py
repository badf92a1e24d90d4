"""The installed families. A tuning tries them, and a guess prefers them, in this order."""

from convkernels.algorithms.contract import Algorithm, Rewrite

FAMILIES: dict[str, Algorithm | Rewrite] = {}


def register(family: Algorithm | Rewrite) -> None:
    FAMILIES[family.name] = family
