"""A Layer as a node of autograd.

Amid a step each Python function on this path costs the host a few microseconds, so the shortcuts
are taken right here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from convtune.torch.layer import Layer

Gradients = tuple[Tensor | None, ...]


class _Convolution(torch.autograd.Function):
    """Saves what PyTorch's convolution saves, so that a checkpoint may recompute with either.

    It makes autocast's copies of the weight and bias itself, which spares each a node of its own.
    Autograd converts a gradient to its tensor's dtype anyway.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer
    ) -> Tensor:
        output: Tensor | None = None
        dtype, source = layer.dtype, None
        if weight.dtype is not dtype:
            source = weight
            if layer.whole_forward:
                try:
                    layer.check_flags(input)
                    output, weight = layer.whole_forward(input, weight, bias)
                    layer.counts.replayed += 1
                except Exception:
                    pass
        if output is None:
            weight = weight if source is None else weight.to(dtype=dtype)
            bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype=dtype)
            output = layer.forward(input, weight, bias)
        ctx.own, ctx.to_save = (layer, source), (input, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        """Only compiled autograd calls this."""
        return _op_by_op(ctx, grad_output, *ctx.saved_tensors)


def _backward(ctx: Any, grad_output: Tensor) -> Gradients:
    (layer, source), (input, weight) = ctx.own, ctx.saved_tensors
    if (
        layer.whole_backward
        and ctx.needs_input_grad == layer.planned
        and layer.casts is (source is not None)
        and not is_grad_enabled()
    ):
        try:
            layer.check_flags(input)
            gradients: Gradients = *layer.whole_backward(grad_output, input, weight), None
            layer.counts.replayed += layer.gradient_ops
            return gradients
        except Exception:
            pass
    return _op_by_op(ctx, grad_output, input, weight)


def _op_by_op(ctx: Any, grad_output: Tensor, input: Tensor, weight: Tensor) -> Gradients:
    layer, source = ctx.own
    backward, create_graph = layer.backward, is_grad_enabled()
    if create_graph and source is not None:
        weight = weight + (source - source.detach()).to(weight.dtype)  # The missing node.
    if is_dynamo_compiling():  # Compiled autograd would free tensors whose address is in use.
        backward = torch.compiler.disable(backward)  # type: ignore[no-untyped-call]
    return *backward(grad_output, input, weight, ctx.needs_input_grad, create_graph), None


# These skip the Python halves of `Function`. Forward, that serves functorch, which never gets here.
# Backward, it looks for the method to call.
differentiable: Callable[[Tensor, Tensor, Tensor | None, Layer], Tensor]
differentiable = super(torch.autograd.Function, _Convolution).apply
_Convolution._backward_cls.apply = _backward  # type: ignore[attr-defined]
