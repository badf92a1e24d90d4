"""Target: what can be known about a device without holding it."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict

DeviceKind = Literal["cpu", "cuda"]


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: DeviceKind
    name: str
    sm_count: int = 0
    architecture: int = 0
    """Compute capability times ten: 90 for Hopper."""
    memory_bytes: int
    shared_bytes: int = 0
    """The most shared memory that one block can have."""
    l2_bytes: int = 0
    bandwidth_gbps: float
    """Measured: bytes read plus bytes written by a large copy."""
    fma_tflops: float
    """float32 arithmetic outside the tensor cores."""
    tensor_tflops: float
    """Dense 16-bit matrix products with float32 accumulation."""
    versions: dict[str, str]
    """Libraries and algorithm families on this device, by component."""

    @property
    def id(self) -> str:
        """Model and SM count, as in `nvidia-h200-132sm`, so that a MIG slice is its own device."""
        model = re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")
        return f"{model}-{self.sm_count}sm" if self.sm_count else model
