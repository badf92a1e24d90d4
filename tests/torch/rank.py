"""One rank of a DDP job: python -m tests.torch.rank RANK FOLDER SERVER."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from convtune import InvalidProblem
from convtune.torch import accelerate
from tests.torch.models import assert_same, image, network, step


def main(rank, folder, server):
    warnings.filterwarnings("error", "Grad strides do not match")
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    plain = network().to(memory_format=torch.channels_last)
    model = network().to(memory_format=torch.channels_last)
    model.load_state_dict(plain.state_dict())
    plain = DistributedDataParallel(plain)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch.manual_seed(rank)
    example = image(layout="last", batch=2 - rank)

    # Only the first rank's file counts, and its error is everybody's.
    (path := folder / f"plans-{rank}.json").write_text("[")
    with pytest.raises(InvalidProblem, match=r"plans-0\.json"):
        accelerate(model, example, server, plans=path)
    path.unlink()

    report = accelerate(model, example, None if rank else server, plans=path, mode="always")
    for _ in range(3):
        assert_same(step(model, example), step(plain, example))
    assert (report.replayed, report.fallbacks) == (33, {})
    report.save(folder / f"used-{rank}.json")
    distributed.destroy_process_group()
    model.module(image(layout="last", batch=4))  # An unseen shape, just before the exit.


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
