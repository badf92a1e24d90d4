"""convtune inside a PyTorch job: see docs/pytorch.md."""

from convtune.torch.acceleration import accelerate
from convtune.torch.report import Line, Report
from convtune.torch.trace import record

__all__ = ["Line", "Report", "accelerate", "record"]
