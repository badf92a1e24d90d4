"""Guards: whether a call is like an earlier one, in a single call to C++.

Amid a step the caches are cold, and each distinct binding that Python touches costs microseconds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

bindings: Any = torch._C._dynamo.guards

Guard = Callable[..., bool]


def guard_like(*tensors: Tensor) -> Guard:
    """Passes as many tensors of the same type, shape, strides, dtype, device and `requires_grad`.

    It compares dispatch keys too, the thread's included. So autocast, a dispatch mode, a tracer or
    a function transform fails it, unless it was made under the same.
    """
    guards = bindings.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Guard = guards.check
    return check


def never(*_: Tensor) -> bool:
    return False
