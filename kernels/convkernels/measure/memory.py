"""A form's tensors on a device, each between guard zones."""

import numpy as np

from convkernels.devices.base import Device
from convkernels.errors import WrongResult
from convkernels.form import Form
from convkernels.plan import Plan
from convkernels.program import Scales

GUARD_BYTES = 2**15
NAN_BYTE = 0xFF
"""Repeated, it is a NaN in every float type, so that reading past a tensor shows in the result."""


def needed_bytes(form: Form) -> int:
    """The least device memory with which a form can be tuned."""
    return form.nbytes + 2 * GUARD_BYTES * (len(form.views()) + 2)


class Arena:
    """The inputs come first, so that one checksum covers them and their guards."""

    def __init__(self, device: Device, form: Form) -> None:
        self._device, self._form, self._views = device, form, form.views()
        self._tensors = device.allocate(needed_bytes(form))
        self._workspace = device.allocate(2 * GUARD_BYTES)
        self.pointers: dict[str, int] = {}
        end = self._tensors.address
        for role in (*form.inputs, *form.outputs):
            self.pointers[role] = -(-end // 256) * 256 + GUARD_BYTES
            end = self.pointers[role] + self._views[role].nbytes
        start = self._tensors.address
        self.read_only = start, self.pointers[form.outputs[0]] - start
        """The address and length of what no run may change."""
        self.wipe()

    def wipe(self) -> None:
        self._device.set_bytes(self._tensors.address, NAN_BYTE, self._tensors.nbytes)

    def make_room(self, plan: Plan) -> None:
        """Raises TooLarge."""
        if plan.workspace_bytes + 2 * GUARD_BYTES > self._workspace.nbytes:
            self._workspace = self._device.allocate(2 * GUARD_BYTES)  # Frees the old one first.
            self._workspace = self._device.allocate(plan.workspace_bytes + 2 * GUARD_BYTES)

    def run(self, plan: Plan, scales: Scales) -> None:
        self.make_room(plan)
        workspace = self._workspace.address + GUARD_BYTES
        plan.run(self.pointers, workspace, plan.workspace_bytes, scales=scales)

    def run_guarded(self, plan: Plan, scales: Scales, poison: int = NAN_BYTE) -> None:
        """Run on poisoned outputs and workspace. Raises WrongResult if a guard was written."""
        device = self._device
        self.make_room(plan)
        workspace = self._workspace.address
        device.set_bytes(workspace, NAN_BYTE, plan.workspace_bytes + 2 * GUARD_BYTES)
        guards = {
            "before its workspace": workspace,
            "past its workspace": workspace + GUARD_BYTES + plan.workspace_bytes,
        }
        for role in self._form.outputs:
            start, nbytes = self.pointers[role], self._views[role].nbytes
            device.set_bytes(start, NAN_BYTE, nbytes + GUARD_BYTES)
            if poison != NAN_BYTE:
                device.set_bytes(start, poison, nbytes)
            name = "bias gradient" if role == "grad_bias" else "output"
            guards[f"past its {name}"] = start + nbytes
        self.run(plan, scales)
        guard = np.empty(GUARD_BYTES, np.uint8)
        for where, address in guards.items():
            device.read(address, guard)
            if guard.min() != NAN_BYTE:
                raise WrongResult(f"writes {where}")
