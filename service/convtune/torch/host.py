"""The host's time for a layer in an eager step, on its plans and on PyTorch's convolution."""

from collections.abc import Callable, Collection
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from convkernels.errors import Unavailable
from convkernels.vocabulary import Op
from convtune.torch.calls import format_for
from convtune.torch.layer import Counts, Layer
from convtune.torch.router import Router

# A timing repeats one call, so all its code is in the caches. Amid a step most of PyTorch's still
# is, since every layer runs it, but ours is not: whole steps on an H100's host showed 1.4 to 1.8.
COLD_FACTOR = 1.5
WARM_UPS, ROUNDS = 2, 15


def measure_host_us(layer: Layer, ops: Collection[Op], place: torch.device) -> tuple[float, float]:
    """Ours and PyTorch's, for the passes that run `ops`, autocast's copies included."""
    problem, casts = layer.problem, layer.casts
    dtype = torch.float32 if casts else layer.dtype
    router = Router(place, [layer], Counts(), known=[problem.key])

    def zeros(shape: tuple[int, ...], dtype: torch.dtype, op: Op | None = None) -> Tensor:
        layout = format_for(shape, layer.format)
        tensor = torch.empty(shape, dtype=dtype, device=place, memory_format=layout)
        return tensor.zero_().requires_grad_(op in ops)

    with torch.inference_mode(False), torch.set_grad_enabled(len(ops) > 1):
        input = zeros(problem.input, layer.dtype, "backward_data")
        weight = zeros(problem.filter, dtype, "backward_filter")
        bias = zeros(problem.output[1:2], dtype, "backward_filter") if problem.bias else None
        leaves = [t for t in (input, weight, bias) if t is not None and t.requires_grad]
        gradient, marks = zeros(problem.output, layer.dtype), [0.0]

        def mark(_: Tensor) -> None:
            marks.append(perf_counter())

        for leaf in leaves:
            leaf.register_hook(mark)  # type: ignore[no-untyped-call]

        def seconds(convolve: Callable[[], Tensor | None]) -> float:
            with torch.autocast(place.type, layer.dtype if casts else None, casts, False):
                start = perf_counter()
                output = convolve()
                forward_s = perf_counter() - start
            if output is None:
                raise Unavailable("the router does not know the layer on these tensors")
            if not leaves:
                return forward_s
            # Hooks leave out the start of autograd's engine, which a step pays only once.
            marks.clear()
            output.register_hook(mark)  # type: ignore[no-untyped-call]
            with torch.autocast(place.type, enabled=False):
                torch.autograd.grad(output, leaves, gradient)
            return forward_s + marks[-1] - marks[0]

        sides = (
            partial(router.convolve, input, weight, bias, tuple(layer.geometry)),
            partial(_functional(layer), input, weight, bias),
        )
        rounds = [[seconds(side) for side in sides] for _ in range(WARM_UPS + ROUNDS)]
    ours, theirs = (median(times) * 1e6 for times in zip(*rounds[WARM_UPS:], strict=True))
    return ours, theirs


def _functional(layer: Layer) -> Callable[..., Tensor]:
    """The function that a module calls."""
    arguments, rank = layer.geometry._asdict(), layer.problem.rank
    if arguments.pop("transposed"):
        return partial(getattr(torch, f"conv_transpose{rank}d"), **arguments)
    del arguments["output_padding"]
    return partial(getattr(torch, f"conv{rank}d"), **arguments)
