"""Whole bfloat16 training steps with `accelerate`, against cudnn.benchmark=True, channels-last.

    python benchmarks/training.py --json training.json

A step is the forward pass under autocast, cross-entropy, the backward pass and SGD with momentum.
Both sides run in this process, in alternating rounds, and the median round counts.
"""

import argparse
import gc
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from training_models import INPUTS, Task, task

import convtune

if TYPE_CHECKING:
    from convtune.torch import Report

PLACE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ROUNDS, ROUND_S, WARM_UP_STEPS = 9, 0.2, 3
MODES, CHECKS = ("eager", "graph", "compile"), ("accuracy", "first-step", "profile")

Step = Callable[[], object]
Figures = dict[str, Any]


def synchronize() -> None:
    if PLACE.type == "cuda":
        torch.cuda.synchronize()


def autocast() -> torch.autocast:
    return torch.autocast(PLACE.type, torch.bfloat16, cache_enabled=False)


def accelerated(job: Task, plans: Path, server: Any = None, mode: Any = None) -> "Report":
    with autocast():
        report: Report = convtune.torch.accelerate(  # type: ignore[attr-defined]
            job.model, job.input, server, plans=plans, mode=mode, budget_s=3600
        )
    return report


def training_step(job: Task, mode: str) -> Step:
    optimizer = torch.optim.SGD(job.model.parameters(), lr=1e-4, momentum=0.9)
    model = torch.compile(job.model, fullgraph=True) if mode == "compile" else job.model

    def step() -> None:
        optimizer.zero_grad()
        with autocast():
            loss = functional.cross_entropy(model(job.input), job.labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step


def warmed_up(step: Step, mode: str) -> tuple[Step, float]:
    """The step as it will be timed, and the most memory in MiB that it takes on top."""
    if PLACE.type == "cpu":
        step()
        return step, 0
    for _ in range(WARM_UP_STEPS - 1):
        step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak_mib = (torch.cuda.max_memory_allocated() - before) / 2**20
    if mode != "graph":
        return step, peak_mib
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    vars(graph)["step"] = step  # It holds the optimizer's state, which the graph writes.
    return graph.replay, peak_mib


def milliseconds(step: Step, repeats: int) -> float:
    synchronize()
    start = perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (perf_counter() - start) / repeats * 1e3


def kernel_times(step: Step) -> tuple[float, dict[str, float]]:
    """The GPU's busy time in one step, and the kernels that take most of it, in ms."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        milliseconds(step, 1)
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        times[event.key[:120]] += event.self_device_time_total
    top = {name: round(us / 1e3, 2) for name, us in times.most_common(15)}
    return times.total() / 1e3, top


def speed(plain: Task, ours: Task, report: "Report", mode: str, profile: bool) -> Figures:
    steps, peaks = zip(
        *(warmed_up(training_step(j, mode), mode) for j in (plain, ours)), strict=True
    )
    repeats = [max(1, round(ROUND_S * 1e3 / milliseconds(step, 1))) for step in steps]
    rounds = [list(map(milliseconds, steps, repeats)) for _ in range(ROUNDS)]
    theirs_ms, ours_ms = map(median, zip(*rounds, strict=True))
    ratios = sorted(theirs / own for theirs, own in rounds)
    figures: Figures = {
        "pytorch_ms": theirs_ms,
        "convtune_ms": ours_ms,
        "ratio": theirs_ms / ours_ms,
        "ratio_range": [round(ratios[0], 3), round(ratios[-1], 3)],
        "pytorch_convolutions_ms": sum(x.count * (x.pytorch_us or 0) for x in report.lines) / 1e3,
        "expected_gain_ms": report.gain_us / 1e3,
        "replaced_ops": f"{sum(line.replaced for line in report.lines)}/{len(report.lines)}",
        "extra_peak_mib": peaks[1] - peaks[0],
        "fallbacks": dict(report.fallbacks),
    }
    for side, step in zip(("pytorch", "convtune"), steps, strict=True) if profile else ():
        figures[f"{side}_busy_ms"], figures[f"{side}_kernels_ms"] = kernel_times(step)
    return figures


def outputs_and_gradients(job: Task, exact: bool) -> list[Tensor]:
    """From one pass without randomness. The exact one goes in halves where batch norm allows it,
    since float64 takes four times the memory."""
    model = deepcopy(job.model).double() if exact else job.model
    model.zero_grad()
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.eval()
    coupled = any(isinstance(m, nn.BatchNorm2d | nn.BatchNorm3d) for m in model.modules())
    parts, outputs = 2 if exact and not coupled else 1, []
    with torch.backends.cudnn.flags(enabled=True, benchmark=not exact):
        for input, labels in zip(job.input.chunk(parts), job.labels.chunk(parts), strict=True):
            with autocast():
                output = model(input.double() if exact else input)
                loss = functional.cross_entropy(output, labels) / parts
            loss.backward()  # type: ignore[no-untyped-call]
            outputs.append(output.detach())
    job.model.train()
    return [torch.cat(outputs), *(p.grad for p in model.parameters() if p.grad is not None)]


def accuracy(plain: Task, ours: Task) -> Figures:
    """Our distance from a float64 run over PyTorch's, in the Euclidean norm."""
    exact = outputs_and_gradients(plain, exact=True)

    def errors(job: Task) -> Tensor:
        pairs = zip(outputs_and_gradients(job, exact=False), exact, strict=True)
        return torch.stack([(own.double() - true).norm() for own, true in pairs])

    theirs, own = errors(plain), errors(ours)
    each = (own[1:] / theirs[1:]).nan_to_num(1.0)
    return {
        "output": float(own[0] / theirs[0]),
        "gradients": float(own[1:].norm() / theirs[1:].norm()),
        "median_parameter": float(each.median()),
        "worst_parameter": float(each.max()),
    }


def first_step(name: str, small: bool, plans: Path) -> Figures:
    """In fresh processes: from a model on the GPU to the end of its first step."""
    command = [sys.executable, __file__, "--models", name, *["--small"] * small, "--first-step"]
    theirs, ours = (json.loads(subprocess.check_output([*command, str(p)])) for p in ("", plans))
    seconds = ours.pop("seconds")
    times = {"pytorch_s": theirs["seconds"], "convtune_s": seconds}
    return times | {"share": seconds / theirs["seconds"]} | ours


def time_first_step(job: Task, plans: str) -> Figures:
    step = training_step(job, "eager")
    synchronize()
    start = perf_counter()
    # This imports convtune.torch, CuPy and the rest, so they count too.
    report = accelerated(job, Path(plans)) if plans else None
    ready = perf_counter()
    milliseconds(step, 1)
    seconds = {"seconds": perf_counter() - start, "in_accelerate_s": ready - start}
    return seconds | {"replayed_ops": report.replayed if report else 0}


def measure(name: str, options: argparse.Namespace, server: Any, results: Figures) -> None:
    def keep(title: str, figures: Figures) -> None:
        results.setdefault(name, {})[title] = figures
        brief = {key: value for key, value in figures.items() if "kernels" not in key}
        shown = (f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in brief.items())
        print(f"{name} {title}: {', '.join(shown)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
        gc.collect()
        torch.cuda.empty_cache()

    def pair(mode: str) -> tuple[Task, Task, "Report"]:
        ours = Task(deepcopy(original.model), original.input, original.labels)
        report = accelerated(ours, plans, server, mode)
        (options.plans / f"{name}-{mode}.txt").write_text(f"{report}\n")
        return original._replace(model=deepcopy(original.model)), ours, report

    original, plans = task(name, PLACE, options.small), options.plans / f"{name}.json"
    start = perf_counter()
    keep("setup", {"ops": len(pair("eager")[2].lines), "seconds": perf_counter() - start})
    if "first-step" in options.checks and name in (
        "convnext_tiny",
        *options.models * options.small,
    ):
        keep("first step", first_step(name, options.small, plans))
    for mode in options.modes:
        keep(mode, speed(*pair(mode), mode, "profile" in options.checks))
        torch.compiler.reset()
    if "accuracy" in options.checks:  # The graph mode replaces the most.
        keep("error over PyTorch's", accuracy(*pair("always" if options.small else "graph")[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES[:2])
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=CHECKS[:2])
    parser.add_argument("--server", help="a running service; by default it starts its own")
    parser.add_argument("--database", help="that of its own service; by default a temporary one")
    parser.add_argument("--plans", type=Path, help="a folder that keeps plan files and reports")
    parser.add_argument("--json", type=Path, help="written after each figure")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to see that it runs")
    parser.add_argument("--first-step", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if options.first_step is not None:
        job = task(options.models[0], PLACE, options.small)
        print(json.dumps(time_first_step(job, options.first_step)))
        return

    from convtune.bench.own_server import own_server

    device = torch.cuda.get_device_name() if PLACE.type == "cuda" else "cpu"
    results: Figures = {"device": device, "torch": torch.__version__}
    with ExitStack() as stack:
        server = options.server or stack.enter_context(own_server(options.database))
        options.plans = options.plans or Path(stack.enter_context(TemporaryDirectory()))
        for name in options.models:
            measure(name, options, server, results)
    print(f"\n{device}, PyTorch {torch.__version__}: PyTorch's step time over convtune's")
    print(f"{'model':16}", *(f"{mode:>8}" for mode in options.modes))
    for name in options.models:
        print(f"{name:16}", *(f"{results[name][mode]['ratio']:7.2f}x" for mode in options.modes))


if __name__ == "__main__":
    main()
