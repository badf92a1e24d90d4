"""convtune finds, remembers and runs the fastest correct algorithm for each convolution."""

from convkernels.problem import Problem

__all__ = ["Problem"]
