"""A plugin that leaves a GPU worker one library and one kernel of ours, to tune quickly."""

from convkernels.algorithms.registry import FAMILIES

for name in FAMILIES.keys() - {"cudnn", "direct", "unfused"}:
    del FAMILIES[name]
