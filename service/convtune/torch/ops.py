"""The torch.library ops through which torch.compile reaches a plan.

Dynamo sees only `convtune::convolution`. Below it, that op decomposes: into `aten.convolution` for
whatever PyTorch keeps, which Inductor then treats as usual, and into three opaque ops for the rest.
An opaque op names its layer as text, so compiled code holds no object, and computes the right
result with PyTorch if the plan is gone.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from convkernels.errors import InvalidProblem, Unavailable
from convkernels.problem import Problem
from convkernels.vocabulary import Op
from convtune.torch import calls
from convtune.torch.calls import Geometry
from convtune.torch.layer import Counts, Layer
from convtune.torch.node import differentiable
from convtune.torch.router import MAX_ROUTES, Router

_routers: WeakValueDictionary[str, Router] = WeakValueDictionary()
_issued: Counter[str] = Counter()


def register(router: Router) -> str:
    """The router's name in a graph. It follows from the decisions alone, since PyTorch caches
    compiled graphs on disk by their text."""
    decisions = sorted((key, sorted(layer.ops)) for key, layer in router.layers.items())
    digest = sha256(repr(decisions).encode()).hexdigest()[:16]
    _issued[digest] += 1
    name = f"{digest}-{_issued[digest]}"
    _routers[name] = router
    return name


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *arguments, name = rest
    geometry = calls.geometry_of(weight.shape[2:], tuple(arguments))
    assert geometry is not None
    router, layer = _routers.get(name), None
    if router and input.device == router.place:
        input, weight, bias = calls.autocast(input, weight, bias)
        try:
            layer = _layer_for(router, input, weight, bias, geometry)
        except Unavailable as reason:
            router.counts.fallbacks[f"{reason} (in a compiled graph)"] = 1
    if layer is None:
        return torch.convolution(input, weight, bias, *geometry)
    return differentiable(input, weight, bias, _opaque(layer, name))


def _layer_for(
    router: Router, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Layer | None:
    if all(type(size) is int for size in (*input.shape, *weight.shape)):
        problem = calls.problem_of(input, weight, bias, geometry)
        if not router.is_known(problem, calls.needed_ops(input, weight, bias)):
            raise Unavailable("unseen shape")
        return router.layers.get(problem.key)
    if not all(type(size) is int for size in weight.shape):
        raise Unavailable("a filter of dynamic shape")
    # Looking at symbolic sizes would recompile for each. Any layer that differs only in its input's
    # shape will do: the opaque ops find the right one when they run.
    fields = calls.fields_of(input, weight, bias, geometry)
    for layer in router.layers.values():
        try:
            if Problem.parse({**fields, "input": layer.problem.input}).key == layer.problem.key:
                return layer
        except InvalidProblem:
            continue
    return None


def _opaque(layer: Layer, router: str) -> Layer:
    """The layer with each plan behind its op. Copies stay outside, where Inductor can fuse them."""
    name, layout = f"{router} {layer.problem.key}", calls.memory_format(layer.problem)
    ops: Any = torch.ops.convtune

    def run(op: Op, *tensors: Tensor | None) -> Any:
        packed = [
            t if t is None or t.dim() == 1 else t.contiguous(memory_format=layout) for t in tensors
        ]
        result = getattr(ops, op)(*packed, name)
        return (None, *result, None)[:3] if op == "backward_filter" else (result,)

    # Tracing runs no plan, but a fault in it must still show in the report.
    counts = Counts()
    counts.fallbacks = _routers[router].counts.fallbacks
    return Layer(layer.problem, {op: partial(run, op) for op in layer.ops}, counts, True)


@lru_cache(MAX_ROUTES)
def _pytorch_layer(key: str) -> Layer:
    return Layer(Problem.from_key(key), {}, Counts())


@lru_cache(MAX_ROUTES)
def _locate(name: str, shape: torch.Size) -> tuple[str, str, torch.memory_format]:
    """The router's name, and the key of the named layer at this input shape."""
    router, key = name.split()
    problem = Problem.from_key(key)
    if shape != problem.input and shape.numel():
        key = problem.replace(input=tuple(shape)).key
    return router, key if shape.numel() else "", calls.memory_format(problem)


def _running(name: str, input: Tensor, op: Op) -> tuple[Layer, torch.memory_format]:
    router_name, key, layout = _locate(name, input.shape)
    router = _routers.get(router_name)
    layer = router and router.layers.get(key)
    if router and key and not layer and not router.is_known(_pytorch_layer(key).problem, [op]):
        router.counts.fallbacks["unseen shape"] += 1
    return layer or _pytorch_layer(name.split()[1]), layout


def _fake(name: str, input: Tensor, op: Op) -> tuple[Layer, torch.memory_format]:
    layer = _pytorch_layer(name.split()[1])
    return layer, calls.memory_format(layer.problem)


Find = Callable[[str, Tensor, Op], tuple[Layer, torch.memory_format]]


def _forward(find: Find, input: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    layer, layout = find(name, input, "forward")
    return layer.forward(input, weight, bias).contiguous(memory_format=layout)


def _gradients(
    find: Find, op: Op, name: str, grad_output: Tensor, input: Tensor, weight: Tensor
) -> Sequence[Tensor]:
    layer, layout = find(name, input, op)
    filter = op == "backward_filter"
    wanted = (not filter, filter, filter and bool(layer.problem.bias))
    grad_input, grad_weight, grad_bias = layer.backward(grad_output, input, weight, wanted, False)
    main = grad_weight if filter else grad_input
    assert main is not None
    main = main.contiguous(memory_format=layout)
    return [main] if grad_bias is None else [main, grad_bias]


def _backward_data(find: Find, grad: Tensor, input: Tensor, weight: Tensor, name: str) -> Tensor:
    return _gradients(find, "backward_data", name, grad, input, weight)[0]


def _backward_filter(
    find: Find, grad: Tensor, input: Tensor, weight: Tensor, name: str
) -> Sequence[Tensor]:
    return _gradients(find, "backward_filter", name, grad, input, weight)


_library: Any = torch.library.Library("convtune", "DEF")  # type: ignore[no-untyped-call]
_library.define(
    "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, bool transposed, int[] output_padding, int groups, str router) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("convolution", _convolution, "CompositeImplicitAutograd")
_OPAQUE: dict[str, Callable[..., object]] = {
    "forward(Tensor input, Tensor weight, Tensor? bias, str layer) -> Tensor": _forward,
    "backward_data(Tensor grad, Tensor input, Tensor weight, str layer) -> Tensor": _backward_data,
    "backward_filter(Tensor grad, Tensor input, Tensor weight, str layer) -> Tensor[]": (
        _backward_filter
    ),
}
for _schema, _kernel in _OPAQUE.items():
    _name = _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, partial(_kernel, _running), "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"convtune::{_name}", partial(_kernel, _fake), lib=_library)
