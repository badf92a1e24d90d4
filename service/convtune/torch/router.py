"""Router: from a call in a running job to its Layer, or back to PyTorch."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, get_autocast_dtype, is_grad_enabled
from torch.autograd import forward_ad

from convkernels.errors import Unavailable
from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune.torch import calls
from convtune.torch.calls import PLAIN, Arguments, tf32_allowed
from convtune.torch.guards import Guard, guard_like, never
from convtune.torch.layer import Counts, Layer
from convtune.torch.node import differentiable

MAX_ROUTES = 4096


@dataclass(slots=True)
class Route:
    """Where a call goes, and how to know the next one like it."""

    layer: Layer | None = None
    fallback: str | None = None
    """A reason to count. A layer that was left to PyTorch on purpose has none."""
    cast: Callable[[Tensor], Tensor] | None = None
    """Autocast's copy of the input."""
    fits: Guard = never
    state: object = None
    tf32: bool | None = None
    """PyTorch's flag, where it matters."""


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
        self.dormant: list[Callable[[], None]] = []
        """Patches that wait for the first unseen shape."""
        self._kind, self._known, self._strided = place.type, frozenset(known), frozenset(strided)
        self._routes: dict[object, list[Route]] = {}
        self._route_count = 0
        self._shapes = {layer.problem.input for layer in self.layers.values()}
        self._listening = True

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Arguments
    ) -> Tensor | None:
        """The output, or None to let PyTorch make the call."""
        tensors = (input, weight) if bias is None else (input, weight, bias)
        grad, cast = is_grad_enabled(), get_autocast_dtype(self._kind)
        state = arguments, bias is None, grad, cast, forward_ad._current_level
        try:
            for route in self._routes.get(input.shape, ()):
                if (
                    route.state == state
                    and route.fits(*tensors)
                    and (route.tf32 is None or route.tf32 == tf32_allowed(self._kind))
                ):
                    break
            else:
                route = self._learn(tensors, arguments, state)
        except (AttributeError, RuntimeError, TypeError):
            route = Route(fallback="not a dense tensor, or invalid arguments")
        if (layer := route.layer) is None:
            if route.fallback:
                self.counts.fallbacks[route.fallback] += 1
            return None
        if route.cast:
            input = route.cast(input)
        if grad or layer.casts:
            return differentiable(input, weight, bias, layer)
        return layer.forward(*calls.autocast(input, weight, bias))

    def is_known(self, problem: Problem, ops: Iterable[Op]) -> bool:
        """If not, the ops that are new are passed on to be tuned for the next run."""
        wanted = [calls.with_op(problem, op) for op in ops]
        if unseen := [each for each in wanted if each.key not in self._known]:
            self._listening = self.on_unseen(unseen)
        return problem.key in self._known

    def _learn(self, tensors: tuple[Tensor, ...], arguments: Arguments, state: object) -> Route:
        input, weight, bias = tensors[0], tensors[1], tensors[2] if tensors[2:] else None
        if any(type(tensor) not in PLAIN for tensor in tensors):
            return Route(fallback="tensor subclass")
        if (
            torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or forward_ad._current_level >= 0
        ):
            return Route(fallback="under a tracer, dispatch mode or function transform")
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return Route(fallback="not a dense tensor")
        route = self._find(input, weight, bias, arguments)
        route.fits, route.state = guard_like(*tensors), deepcopy(state)
        if (calls.autocast_dtype(self._kind) or input.dtype) is torch.float32:
            route.tf32 = tf32_allowed(self._kind)
        if self._route_count >= MAX_ROUTES:
            self._routes, self._route_count = {}, 0
        self._routes.setdefault(input.shape, []).append(route)
        self._route_count += 1
        return route

    def _find(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Arguments
    ) -> Route:
        if input.device != self.place:
            return Route(fallback="another device")
        if not self._listening and input.shape not in self._shapes:
            return Route(fallback="unseen shape")  # Spares a job of endless shapes the work below.
        geometry = calls.geometry_of(weight.shape[2:], arguments)
        try:
            problem = calls.problem_of(*calls.autocast(input, weight, bias), geometry)
        except Unavailable as reason:
            return Route(fallback=str(reason))
        if not self.is_known(problem, calls.needed_ops(input, weight, bias)):
            while self.dormant:
                self.dormant.pop()()
            return Route(fallback="unseen shape")
        layer = self.layers.get(problem.key)
        if layer and problem.key not in self._strided and not calls.is_dense(input):
            return Route(fallback="strided view")
        return Route(layer, cast=_cast(input, layer) if layer else None)


def _cast(input: Tensor, layer: Layer) -> Callable[[Tensor], Tensor] | None:
    if input.dtype is layer.dtype:
        return None
    if input.is_contiguous(memory_format=layer.format):  # These have no arguments to parse.
        return Tensor.half if layer.dtype is torch.float16 else Tensor.bfloat16
    # One copy for autocast and the layout, which the filter gradient then finds done too.
    return partial(Tensor.to, dtype=layer.dtype, memory_format=layer.format)
