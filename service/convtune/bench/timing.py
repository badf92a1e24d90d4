"""One winner timed afresh beside PyTorch. The time from its own search is biased low."""

import torch

from convkernels.algorithms.catalog import guesses
from convkernels.devices.base import Device
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Description
from convtune.bench.sheet import Measurement
from convtune.torch.replay import Replay
from convtune.torch.trial import Trial, on_stream_zero


def measure(
    problem: Problem, winner: Description, device: Device, regret: bool
) -> tuple[Measurement, float]:
    """The figures, and the seconds of PyTorch's first call. Raises if the results disagree."""
    form, target = Form.of(problem), device.target
    place = torch.device("cuda:0" if target.kind == "cuda" else "cpu")
    guess = next(guesses(form, target), None) if regret else None
    entrants = [winner, guess] if guess and guess.algorithm != winner.algorithm else [winner]
    tf32 = problem.compute == "tf32"
    with on_stream_zero(place), torch.backends.cudnn.flags(True, True, allow_tf32=tf32):
        trial = Trial(problem, device, place)
        replays = [Replay(problem, {problem.op: each}, device, place) for each in entrants]
        theirs, *ours = trial.race([trial.pytorch, *map(trial.checked, replays)])
    measurement = Measurement(
        algorithm=str(winner.algorithm),
        time_us=round(ours[0].device_us, 2),
        torch_us=round(theirs.device_us, 2),
        floor_us=round(floor_us(form, target), 2),
        guess=str(guess.algorithm) if guess else None,
        guess_us=round(ours[-1].device_us, 2) if guess else None,
    )
    return measurement, trial.search_s
