"""Finding convolutions as they really run, by watching a run."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from convkernels.errors import InvalidProblem, Unavailable
from convkernels.problem import Problem
from convkernels.vocabulary import OPS, Op
from convtune import workloads
from convtune.json_files import write_json
from convtune.torch import calls
from convtune.torch.intercept import Listener, call_of
from convtune.torch.router import Router


class Site(NamedTuple):
    """A call, by the name of the innermost module around it."""

    module: str
    problem: Problem | None
    """The forward op, or None with a `reason` if convtune cannot take the call."""
    ops: tuple[Op, ...] = ()
    strided: bool = False
    reason: str | None = None


@dataclass
class Trace:
    sites: Counter[Site] = field(default_factory=Counter)
    """How often each was reached."""
    functions: Counter[str] = field(default_factory=Counter)
    """How many of PyTorch's functions ran inside each module: a function mode taxes them all."""
    casts: bool = False
    """Whether autocast copied some float32 weight."""

    def workload(self, name: str | None = None) -> workloads.Workload:
        counts: Counter[tuple[Problem, ...]] = Counter()
        names: dict[tuple[Problem, ...], str] = {}
        for site, count in self.sites.items():
            if site.problem is not None:
                problems = tuple(calls.with_op(site.problem, op) for op in site.ops)
                # A layer of a workload file is one op, all ops, or all but the data gradient.
                whole = site.ops[-1] == OPS[-1]
                for group in [problems] if whole else [(problem,) for problem in problems]:
                    counts[group] += count
                    names.setdefault(group, site.module[-workloads.model.MAX_NAME_LENGTH :])
        layers = (workloads.Layer(group, names[group] or None, n) for group, n in counts.items())
        return workloads.Workload(name, tuple(layers))


class _Watcher(Listener):
    def __init__(self, place: torch.device | None, router: Router | None) -> None:
        self.trace, self.stack = Trace(), [""]
        self._place, self._router = place, router

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.trace.functions.update(set(self.stack))
        call, output = call_of(func, args, kwargs), None
        if call is not None:
            self.trace.sites[self._site(*call)] += 1
            output = self._router.convolve(*call) if self._router else None
        return func(*args, **kwargs) if output is None else output

    def _site(self, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Any) -> Site:
        module, geometry = self.stack[-1], calls.geometry_of(weight.shape[2:], arguments)
        if self._place not in (None, input.device):
            return Site(module, None, reason=f"on {input.device}, not {self._place}")
        try:
            problem = calls.problem_of(*calls.autocast(input, weight, bias), geometry)
        except Unavailable as reason:
            return Site(module, None, reason=str(reason))
        self.trace.casts |= weight.dtype is torch.float32 and problem.dtype != "float32"
        ops = tuple(calls.needed_ops(input, weight, bias))
        return Site(module, problem, ops, not calls.is_dense(input))


@contextmanager
def _watching(
    model: nn.Module | None, place: torch.device | None = None, router: Router | None = None
) -> Iterator[Trace]:
    watcher = _Watcher(place, router)
    names = (
        {id(module): name for name, module in model.named_modules()} if model is not None else {}
    )

    def enter(module: nn.Module, _: object) -> None:
        watcher.stack.append(names.get(id(module), watcher.stack[-1]))

    def leave(*_: object) -> None:
        watcher.stack.pop()

    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, always_call=True),
        watcher,
    ):
        yield watcher.trace


@contextmanager
def record(path: str | os.PathLike[str], model: nn.Module | None = None) -> Iterator[None]:
    """Write the convolutions that run inside the block as a workload file.

    A layer's `count` is its number of calls, so wrap one step. With `model`, layers get its
    modules' names. Inside the block PyTorch runs every convolution, uncompiled.
    """
    with _uncompiled(), _watching(None if model is None else unwrapped(model)) as found:
        yield
    if not (workload := found.workload(Path(path).stem)).layers:
        raise InvalidProblem(str(path), "no convolution that convtune can take ran in the block")
    write_json(Path(path), workload.body())


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile. DDP's own forward would await a backward."""
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def trace(model: nn.Module, example: object, place: torch.device, router: Router) -> Trace:
    """It takes `router`'s plans, which spares it the search of `cudnn.benchmark` for those."""
    with rehearsing(model, example, place) as run, _watching(model, place, router) as found:
        run()
    return found


@contextmanager
def rehearsing(
    model: nn.Module, example: object, place: torch.device
) -> Iterator[Callable[[], object]]:
    """An uncompiled forward pass that leaves buffers, random state and the example as they were."""
    gpus = [place] if place.type == "cuda" else []
    with _buffers_kept(model), torch.random.fork_rng(gpus), _uncompiled():
        yield _runner(model, tree_map_only(Tensor, _copy, example))
    # Autocast would hand the casts of this pass to the first step, whatever happens in between.
    torch.clear_autocast_cache()


def _uncompiled() -> AbstractContextManager[object]:
    """Without Dynamo nothing is compiled, and it loads slowly."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def _runner(model: nn.Module, example: Any) -> Callable[[], object]:
    if isinstance(example, Tensor | list):
        return lambda: model(example)
    if isinstance(example, Mapping):
        return lambda: model(**example)
    if isinstance(example, tuple):
        return lambda: model(*example)
    return example if callable(example) else lambda: model(example)


def _copy(tensor: Tensor) -> Tensor:
    """A model may change its input in place. Only a dense one can be copied with its strides."""
    return tensor.clone() if tensor.layout == torch.strided and calls.is_dense(tensor) else tensor


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Lend the modules copies of their buffers, such as batch norm's running statistics."""
    lent = [
        (module._buffers, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    try:
        for buffers, name, buffer in lent:
            buffers[name] = buffer.clone()
        yield
    finally:
        for buffers, name, buffer in lent:
            buffers[name] = buffer
