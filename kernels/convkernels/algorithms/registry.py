"""The installed families, in the order in which a rule-based guess prefers them."""

from convkernels.algorithms.contract import Algorithm, Rewrite

FAMILIES: dict[str, Algorithm | Rewrite] = {}


def register(family: Algorithm | Rewrite) -> None:
    FAMILIES[family.name] = family


_BUILT_IN: list[Algorithm | Rewrite] = []
for _family in _BUILT_IN:
    register(_family)
