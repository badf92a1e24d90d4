"""Cutting a size into pieces."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def evenly(size: int, most: int, multiple: int = 1) -> int:
    """The shortest multiple that cuts `size` into as few pieces as the longest within `most`."""
    pieces = ceil_div(size, most - most % multiple)
    return ceil_div(size, pieces * multiple) * multiple
