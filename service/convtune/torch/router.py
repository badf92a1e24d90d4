"""Router: from a call in a running job to its Layer, or back to PyTorch."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from convkernels.errors import Unavailable
from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune.torch import calls
from convtune.torch.calls import Arguments, autocast_dtype, tf32_allowed
from convtune.torch.layer import Counts, Layer, differentiable

MAX_ROUTES = 4096
PLAIN = (Tensor, Parameter, type(None))


class Route(NamedTuple):
    layer: Layer | None
    fallback: str | None = None
    """A reason to count. A layer that was left to PyTorch on purpose has none."""


class Router:
    """Its layers never change, so a run keeps the answers that it began with."""

    def __init__(
        self,
        place: torch.device,
        layers: Iterable[Layer],
        counts: Counts,
        known: Iterable[str] = (),
        strided: Iterable[str] = (),
        on_unseen: Callable[[list[Problem]], bool] = lambda _: False,
    ) -> None:
        """`known` are the keys of all ops that have an entry. `strided` are those of the layers
        whose input is a strided view in every step, which is copied as PyTorch would.
        `on_unseen` returns whether it wants to hear of more."""
        self.place, self.counts, self.on_unseen = place, counts, on_unseen
        self.layers = {layer.problem.key: layer for layer in layers}
        self._kind, self._known, self._strided = place.type, frozenset(known), frozenset(strided)
        self._routes: dict[object, Route] = {}
        self._shapes = {layer.problem.input for layer in self.layers.values()}
        self._listening = True

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Arguments
    ) -> Tensor | None:
        """The output, or None to let PyTorch make the call."""
        if type(input) not in PLAIN or type(weight) not in PLAIN or type(bias) not in PLAIN:
            return self._fall_back("tensor subclass")
        if (
            torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or forward_ad._current_level >= 0
        ):
            return self._fall_back("under a tracer, dispatch mode or function transform")
        cast, grad = autocast_dtype(self._kind), torch.is_grad_enabled()
        try:
            input_dtype, weight_dtype = input.dtype, weight.dtype
            signature = (
                (input.shape, input.stride(), input_dtype, input.device, input.requires_grad),
                (weight.shape, weight.stride(), weight_dtype, weight.device, weight.requires_grad),
                None if bias is None else (bias.shape, bias.dtype, bias.device),
                arguments,
                cast,
                grad,
                (cast or input_dtype) is torch.float32 and tf32_allowed(self._kind),
            )
            route = self._routes.get(signature)
        except (AttributeError, RuntimeError, TypeError):
            return self._fall_back("not a dense tensor, or invalid arguments")
        if route is None:
            if len(self._routes) >= MAX_ROUTES:
                self._routes.clear()
            route = self._routes[signature] = self._find(input, weight, bias, arguments)
        layer, fallback = route
        if layer is None:
            return self._fall_back(fallback) if fallback else None
        if cast is not None:
            if input_dtype is not cast:
                input = input.to(dtype=cast)
            if weight_dtype is not cast:
                weight = weight.to(dtype=cast)
            if bias is not None:
                bias = bias.to(dtype=cast)
        if grad:
            return differentiable(input, weight, bias, layer)
        return layer.forward(input, weight, bias)

    def is_known(self, problem: Problem, ops: Iterable[Op]) -> bool:
        """If not, the ops that are new are passed on to be tuned for the next run."""
        wanted = [calls.with_op(problem, op) for op in ops]
        if unseen := [each for each in wanted if each.key not in self._known]:
            self._listening = self.on_unseen(unseen)
        return problem.key in self._known

    def _find(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Arguments
    ) -> Route:
        if input.device != self.place:
            return Route(None, "another device")
        if not self._listening and input.shape not in self._shapes:
            return Route(None, "unseen shape")  # Spares a job of endless shapes the work below.
        geometry = calls.geometry_of(weight.shape[2:], arguments)
        try:
            problem = calls.problem_of(*calls.autocast(input, weight, bias), geometry)
        except Unavailable as reason:
            return Route(None, str(reason))
        if not self.is_known(problem, calls.needed_ops(input, weight, bias)):
            return Route(None, "unseen shape")
        layer = self.layers.get(problem.key)
        if layer and problem.key not in self._strided and not calls.is_dense(input):
            return Route(None, "strided view")
        return Route(layer)

    def _fall_back(self, reason: str) -> Tensor | None:
        self.counts.fallbacks[reason] += 1
        return None
