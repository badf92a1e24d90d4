"""How a model's convolutions reach a Router, while the model stays what it was.

A stock `nn.ConvNd` gets its own `_conv_forward`. Any other module that makes a call gets a
`forward` that runs under a function mode. Both are instance attributes that pickling and copying
leave out.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_exporting
from torch.overrides import TorchFunctionMode

from convtune.torch.calls import PLAIN, Arguments, geometry_of
from convtune.torch.router import Router

Call = tuple[Tensor, Tensor, Tensor | None, Arguments]
_STOCK: tuple[Any, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_RECORD = "_convtune_replaced"


def _plain(input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
           dilation: Any = 1, groups: Any = 1) -> Call:  # fmt: skip
    return input, weight, bias, (stride, padding, dilation, False, 0, groups)


def _transposed(input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
                output_padding: Any = 0, groups: Any = 1, dilation: Any = 1) -> Call:  # fmt: skip
    return input, weight, bias, (stride, padding, dilation, True, output_padding, groups)


def _general(input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
             transposed: Any, output_padding: Any, groups: Any) -> Call:  # fmt: skip
    return input, weight, bias, (stride, padding, dilation, transposed, output_padding, groups)


_FUNCTIONS: dict[object, tuple[Callable[..., Call], int | None]] = {
    torch.conv1d: (_plain, 3),
    torch.conv2d: (_plain, 4),
    torch.conv3d: (_plain, 5),
    torch.conv_transpose1d: (_transposed, 3),
    torch.conv_transpose2d: (_transposed, 4),
    torch.conv_transpose3d: (_transposed, 5),
    torch.convolution: (_general, None),
}


def call_of(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
    """The tensors and arguments, if this is a convolution. PyTorch has checked their types."""
    if function not in _FUNCTIONS:
        return None
    read, axes = _FUNCTIONS[function]
    input, weight, bias, arguments = read(*args, **kwargs)
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor):  # A proxy of torch.fx.
        return None
    if axes is None and input.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        return None  # There autocast leaves `torch.convolution` in its own dtype.
    if axes is not None and weight.dim() != axes:
        return None
    return input, weight, bias, tuple([tuple(a) if isinstance(a, list) else a for a in arguments])


class Listener(TorchFunctionMode):
    """A mode that deals with every convolution under it, so patched modules stand back."""


def _heard() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(isinstance(mode, Listener) for mode in modes)


class Routing(Listener):
    def __init__(self, router: Router, name: str) -> None:
        self.router, self.name = router, name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = call_of(func, args, kwargs)
        if call is not None:
            output = _in_graph(*call, self.name) if is_compiling() else self.router.convolve(*call)
            if output is not None:
                return output
        return func(*args, **kwargs)


def _in_graph(
    input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Arguments, router: str
) -> Tensor | None:
    """Dynamo traces this. An exported program must run without convtune, so it gets no op."""
    plain = type(input) in PLAIN and type(weight) in PLAIN and type(bias) in PLAIN
    # PyTorch 2.11's Dynamo takes `is_exporting()` for true whenever it traces, but not its flag.
    exporting = getattr(torch.compiler, "_is_exporting_flag", is_exporting())
    if exporting or not plain or torch._C._are_functorch_transforms_active():
        return None
    geometry = geometry_of(weight.shape[2:], arguments)
    if geometry is None or input.dim() != weight.dim():
        return None
    output: Tensor = torch.ops.convtune.convolution(input, weight, bias, *geometry, router)
    return output


def is_stock(module: nn.Module) -> bool:
    """Whether the module's one convolution is what `_conv_forward` does by default."""
    kind: Any = type(module)
    return (
        any(kind.forward is s.forward and kind._conv_forward is s._conv_forward for s in _STOCK)
        and module.padding_mode == "zeros"
        and not {"forward", "_conv_forward"} & vars(module).keys()
    )


def patch_stock(module: nn.Module, router: Router, name: str, kept: Collection[object]) -> None:
    """`kept` are the input shapes at which PyTorch keeps every op: they skip the router."""
    stock, convolve = type(module)._conv_forward, router.convolve  # type: ignore[attr-defined]
    modes_active = torch._C._is_torch_function_mode_enabled

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        compiling, output = is_compiling(), None
        if not compiling and kept and type(input) is Tensor and input.shape in kept:
            return stock(self, input, weight, bias)
        arguments = (self.stride, self.padding, self.dilation, False, 0, self.groups)
        if self.padding_mode != "zeros":
            if not compiling:
                router.counts.fallbacks["padding_mode was changed after accelerate"] += 1
        elif compiling:
            output = _in_graph(input, weight, bias, arguments, name)
        elif not (modes_active() and _heard()):
            output = convolve(input, weight, bias, arguments)
        return stock(self, input, weight, bias) if output is None else output

    _patch(module, "_conv_forward", _conv_forward)


def patch_caller(module: nn.Module, router: Router, name: str) -> None:
    own, original = vars(module).get("forward"), type(module).forward

    def run(self: nn.Module, args: Any, kwargs: Any) -> Any:
        return original(self, *args, **kwargs) if own is None else own(*args, **kwargs)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and _heard():
            return run(self, args, kwargs)
        with Routing(router, name):
            return run(self, args, kwargs)

    # Training frameworks read the signature to choose which fields of a batch to pass.
    forward.__signature__ = signature(original)  # type: ignore[attr-defined]
    _patch(module, "forward", forward)


def _patch(module: nn.Module, attribute: str, function: Callable[..., object]) -> None:
    """Python looks these hooks up on the instance, so a pickle or a copy is the plain module."""

    def __getstate__(self: nn.Module) -> Any:
        return _restored(dict(type(self).__getstate__(self)))  # type: ignore[no-untyped-call]

    def _replicate_for_data_parallel(self: nn.Module) -> Any:
        replica = type(self)._replicate_for_data_parallel(self)  # type: ignore[no-untyped-call]
        _restored(vars(replica))
        return replica

    def __deepcopy__(self: nn.Module, memo: object) -> Any:
        copy = type(self).__deepcopy__(self, memo)  # type: ignore[attr-defined]
        _restored(vars(copy))
        return copy

    state = vars(module)
    methods = {attribute: function}
    methods |= {f.__name__: f for f in (__getstate__, _replicate_for_data_parallel)}
    if hasattr(type(module), "__deepcopy__"):  # That of a parametrized module skips __getstate__.
        methods["__deepcopy__"] = __deepcopy__
    state[_RECORD] = {name: state.get(name) for name in methods}
    state.update({name: MethodType(method, module) for name, method in methods.items()})


def _restored(state: dict[str, Any]) -> dict[str, Any]:
    for name, before in state.pop(_RECORD, {}).items():
        state.pop(name, None)
        if before is not None:
            state[name] = before
    return state


def unpatch(model: nn.Module) -> None:
    for module in model.modules():
        _restored(vars(module))
