"""Implicit GEMM on tensor cores, for layers that are too narrow for a library's tiles."""
