"""What an answer is worth inside this job: against its PyTorch, its flags and its host."""

from collections.abc import Callable

import torch

from convkernels.devices.base import Device, Timing
from convkernels.problem import Problem
from convtune.torch.host import COLD_FACTOR
from convtune.torch.plans import Entry
from convtune.torch.replay import Replay
from convtune.torch.trial import Run, Trial, on_stream_zero


def audition(
    problem: Problem, entry: Entry, replay: Replay, device: Device, place: torch.device, timed: bool
) -> Entry:
    """Check the plan against PyTorch and, if `timed`, put this job's times in the entry."""
    timings: list[Timing] = []

    def hear() -> None:
        with on_stream_zero(place):
            trial = Trial(problem, device, place)
            runs: list[Run] = [trial.checked(replay), trial.pytorch]
            if timed and problem.bias and problem.op != "backward_data":
                runs.append(trial.pytorch_without_bias())
            timings.extend(trial.race(runs) if timed else ())

    if problem.op == "forward":
        hear()
    else:
        _on_autograds_thread(hear, place)
    if not timed:
        return entry
    ours, theirs, *bare = timings
    # On the CPU the host's time is the op's own, which the gain has counted.
    added_us = COLD_FACTOR * ours.host_us - theirs.host_us if place.type == "cuda" else 0
    figures = {
        "time_us": ours.device_us,
        "pytorch_us": theirs.device_us,
        "pytorch_without_bias_us": bare[0].device_us if bare else None,
        "host_added_us": added_us,
    }
    return entry.model_copy(update={name: us and round(us, 2) for name, us in figures.items()})


def _on_autograds_thread(work: Callable[[], None], place: torch.device) -> None:
    """PyTorch keeps what `cudnn.benchmark` found by thread, and would search again in the step."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device=place, requires_grad=True)
        leaf.register_hook(lambda _: work())  # type: ignore[no-untyped-call]
        leaf.clone().backward()  # type: ignore[no-untyped-call]
