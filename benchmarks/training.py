"""Whole bfloat16 training steps with `accelerate`, against cudnn.benchmark=True, channels-last.

    python benchmarks/training.py --json training.json

A step is the forward pass under autocast, cross-entropy, the backward pass and SGD with momentum.
Both sides run in this process, in short alternating rounds, and the median of their ratios counts.
"""

import argparse
import gc
import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median, stdev
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from training_accuracy import accuracy
from training_models import INPUTS, Task, import_models, task

import convtune

if TYPE_CHECKING:
    from convtune.torch import Report

PLACE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ROUND_S, MIN_ROUNDS = 0.1, 4
PRECISION = 0.003
"""Rounds go on until the ratio's standard error is this share of it, or the time is up."""
FIRST_STEP_MODEL = "convnext_tiny"
MODES, CHECKS = ("eager", "graph", "compile"), ("accuracy", "first-step", "profile")
SIDES = "pytorch", "convtune"

Step = Callable[[], object]
Figures = dict[str, Any]


def synchronize() -> None:
    if PLACE.type == "cuda":
        torch.cuda.synchronize()


def accelerated(job: Task, plans: Path, server: Any = None, mode: Any = None) -> "Report":
    with job.autocast():
        report: Report = convtune.torch.accelerate(  # type: ignore[attr-defined]
            job.model, job.input, server, plans=plans, mode=mode, budget_s=3600
        )
    return report


def training_step(job: Task, mode: str) -> Step:
    optimizer = torch.optim.SGD(job.model.parameters(), lr=1e-4, momentum=0.9)
    model = torch.compile(job.model, fullgraph=True) if mode == "compile" else job.model

    def step() -> None:
        optimizer.zero_grad()
        with job.autocast():
            loss = functional.cross_entropy(model(job.input), job.labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step


def warmed_up(step: Step, mode: str) -> tuple[Step, float]:
    """The step as it will be timed, and the most memory in MiB that it takes on top."""
    step()
    if PLACE.type == "cpu":
        return step, 0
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
    activity = getattr(torch.profiler.ProfilerActivity, PLACE.type.upper())
    with torch.profiler.profile(activities=[activity]) as recorded:
        milliseconds(step, 1)
    times: Counter[str] = Counter()
    for event in recorded.key_averages():
        times[event.key[:120]] += event.self_device_time_total
    top = {name: round(us / 1e3, 2) for name, us in times.most_common(15)}
    return times.total() / 1e3, top


def host_ms(step: Step) -> float:
    """How long the host takes to queue a step. A full queue makes it wait for the GPU."""
    times = []
    for _ in range(3):
        synchronize()
        start = perf_counter()
        step()
        times.append((perf_counter() - start) * 1e3)
    return median(times)


def race(theirs: Step, ours: Step, seconds: float) -> Figures:
    """A host's speed drifts, so each round is a short pair, and the sides take turns to lead."""
    repeats = {step: math.ceil(ROUND_S * 1e3 / milliseconds(step, 1)) for step in (theirs, ours)}
    times: dict[Step, list[float]] = {step: [] for step in repeats}
    ratios: list[float] = []
    error, deadline = math.inf, perf_counter() + seconds
    while len(ratios) < MIN_ROUNDS or (error > PRECISION and perf_counter() < deadline):
        for step in (ours, theirs) if len(ratios) % 2 else (theirs, ours):
            times[step].append(milliseconds(step, repeats[step]))
        ratios.append(times[theirs][-1] / times[ours][-1])
        if len(ratios) > 1:  # A median's error is a quarter more than a mean's.
            error = 1.25 * stdev(map(math.log, ratios)) / math.sqrt(len(ratios))
    return {
        "pytorch_ms": median(times[theirs]),
        "convtune_ms": median(times[ours]),
        "ratio": median(ratios),
        "standard_error": error * median(ratios),
        "rounds": len(ratios),
    }


def speed(
    plain: Task, ours: Task, report: "Report", mode: str, options: argparse.Namespace
) -> Figures:
    steps, peaks = zip(
        *(warmed_up(training_step(j, mode), mode) for j in (plain, ours)), strict=True
    )
    figures = race(steps[0], steps[1], options.seconds) | {
        "pytorch_convolutions_ms": sum(x.count * (x.pytorch_us or 0) for x in report.lines) / 1e3,
        "expected_gain_ms": report.gain_us / 1e3,
        "replaced_ops": f"{sum(line.replaced for line in report.lines)}/{len(report.lines)}",
        "extra_peak_mib": peaks[1] - peaks[0],
        "fallbacks": dict(report.fallbacks),
    }
    if mode != "graph":
        figures |= {f"{s}_host_ms": host_ms(step) for s, step in zip(SIDES, steps, strict=True)}
    return figures


def profile(name: str, options: argparse.Namespace) -> Figures:
    """Where the GPU's time goes, with every plan that gains."""
    job, figures = task(name, PLACE, options.small), dict[str, Any]()
    for side in SIDES:
        if side == "convtune":
            accelerated(job, options.plans / f"{name}.json", mode="graph")
        step, _ = warmed_up(training_step(job, "eager"), "eager")
        figures[f"{side}_busy_ms"], figures[f"{side}_kernels_ms"] = kernel_times(step)
    return figures


def fresh_process(name: str, small: bool) -> "subprocess.Popen[str]":
    """It imports PyTorch now, and leaves the GPU alone until it is told its plan file."""
    command = [sys.executable, __file__, "--models", name, *["--small"] * small, "--first-step"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def first_step(process: "subprocess.Popen[str]", plans: Path | str = "") -> Figures:
    """From a model on the GPU to the end of its first step."""
    figures: Figures = json.loads(process.communicate(f"{plans}\n")[0])
    return figures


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


def note(results: Figures, path: Path | None, name: str, title: str, figures: Figures) -> None:
    results.setdefault(name, {})[title] = figures
    brief = {key: value for key, value in figures.items() if "kernels" not in key}
    shown = (f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in brief.items())
    print(f"{name} {title}: {', '.join(shown)}", flush=True)
    if path:
        path.write_text(json.dumps(results, indent=1))
    gc.collect()
    torch.cuda.empty_cache()


def measure(
    name: str, options: argparse.Namespace, server: Any, fresh: list[Any], results: Figures
) -> None:
    keep = partial(note, results, options.json, name)

    def pair(mode: str) -> tuple[Task, Task, "Report"]:
        ours = Task(deepcopy(original.model), original.input, original.labels)
        report = accelerated(ours, plans, server, mode)
        (options.plans / f"{name}-{mode}.txt").write_text(f"{report}\n")
        report.save(options.plans / f"{name}-{mode}.json")
        return original._replace(model=deepcopy(original.model)), ours, report

    original, plans = task(name, PLACE, options.small), options.plans / f"{name}.json"
    start = perf_counter()
    eager = pair("eager")
    host = {"slack_us": json.loads(plans.read_text()).get("slack_us")}
    keep("setup", {"ops": len(eager[2].lines), "seconds": perf_counter() - start} | host)
    for mode in options.modes:
        keep(mode, speed(*(eager if mode == "eager" else pair(mode)), mode, options))
        torch.compiler.reset()
    if fresh:
        theirs_s = first_step(fresh[0])["seconds"]
        for mode, process in zip(options.modes, fresh[1:], strict=True):
            ours = first_step(process, options.plans / f"{name}-{mode}.json")
            share = {"pytorch_s": theirs_s, "share": ours["seconds"] / theirs_s}
            keep(f"first step on the plans for {mode}", ours | share)
    if "accuracy" in options.checks:  # The graph mode replaces the most.
        plain, accelerated_job, _ = pair("always" if options.small else "graph")
        keep("error over PyTorch's", errors := accuracy(plain, accelerated_job))
        if errors["beyond_twice"]:  # How far two correct sets of kernels differ.
            keep("PyTorch's error without cuDNN over that with", accuracy(plain, plain, False))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES[:2])
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=CHECKS[:2])
    parser.add_argument("--seconds", type=float, default=8, help="the most for a ratio's rounds")
    parser.add_argument("--server", help="a running service; by default it starts its own")
    parser.add_argument("--database", help="that of its own service; by default a temporary one")
    parser.add_argument("--plans", type=Path, help="a folder that keeps plan files and reports")
    parser.add_argument("--json", type=Path, help="written after each figure")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to see that it runs")
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if options.first_step:
        import_models(options.models)
        if line := sys.stdin.readline():
            job = task(options.models[0], PLACE, options.small)
            print(json.dumps(time_first_step(job, line.strip())))
        return

    from convtune.bench.own_server import own_server

    device = torch.cuda.get_device_name() if PLACE.type == "cuda" else "cpu"
    results: Figures = {"device": device, "torch": torch.__version__}
    with ExitStack() as stack:
        fresh: dict[str, list[Any]] = {name: [] for name in options.models}
        for name in fresh if "first-step" in options.checks else ():
            if name == FIRST_STEP_MODEL or options.small:
                fresh[name] = [
                    stack.enter_context(fresh_process(name, options.small))
                    for _ in range(1 + len(options.modes))
                ]
        meanwhile = partial(import_models, options.models)
        server = options.server or stack.enter_context(own_server(options.database, meanwhile))
        options.plans = options.plans or Path(stack.enter_context(TemporaryDirectory()))
        options.plans.mkdir(parents=True, exist_ok=True)
        for name in options.models:
            measure(name, options, server, fresh[name], results)
        # Last, since every launch is slower once the profiler has run.
        for name in options.models if "profile" in options.checks else ():
            note(results, options.json, name, "profile", profile(name, options))
    print(f"\n{device}, PyTorch {torch.__version__}: PyTorch's step time over convtune's")
    print(f"{'model':16}", *(f"{mode:>8}" for mode in options.modes))
    for name in options.models:
        print(f"{name:16}", *(f"{results[name][mode]['ratio']:7.2f}x" for mode in options.modes))


if __name__ == "__main__":
    main()
