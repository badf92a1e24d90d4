"""A schedule as the steps of a program."""

from math import prod
from pathlib import Path

from convkernels.algorithms.depthwise import banks, bias
from convkernels.algorithms.depthwise.schedule import SPOT_AXES, WARP, Schedule
from convkernels.errors import Unavailable
from convkernels.form import Role, Views
from convkernels.program import Argument, Constant, Kernel, Program
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.sums import sum_partials
from convkernels.view import View

_SWEEP_FIELDS = [
    "tile",
    "unroll",
    "window",
    "up",
    "down",
    "dilation",
    "offset",
    "spacing",
    "last_origin",
]


class Launcher:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        """Raises Unavailable."""
        for sweep in schedule.tile.sweeps:
            reach = (sweep.size + sweep.period) * sweep.up + 2 * sweep.window * sweep.dilation
            if reach + abs(sweep.offset) >= 2**31:
                raise Unavailable("keeps positions in 32 bits")
        if prod(schedule.spots) >= 2**24:
            raise Unavailable("has too many tiles in a box")
        self.program, self.schedule = program, schedule
        self.lead, (self.source, *_), (self.tiled, *_) = banks.arrange(schedule)
        self.shared_bytes = schedule.shared_bytes(self.source, self.tiled)

    def apply_filter(self, views: Views) -> None:
        form, tile, w = self.schedule.form, self.schedule.tile, views["w"]
        constants = self._constants(w) | epilogue_constants(form)
        constants |= {
            "FAN_IN": tile.fans[0],
            "FAN_OUT": tile.fans[1],
            "FILTER_PITCH": tile.filter_pitch,
        }
        self._launch(
            "apply",
            constants,
            self.source.view,
            w,
            self.tiled.view,
            *epilogue_arguments(form, views),
        )

    def filter_gradient(self, views: Views) -> None:
        program, schedule = self.program, self.schedule
        form, tile, splits = schedule.form, schedule.tile, schedule.splits
        roles: list[Role] = ["w", "grad_bias"] if form.bias == "channel" else ["w"]
        targets = {role: views[role].broadcast(0) for role in form.outputs}
        if splits > 1:
            targets |= {
                role: program.scratch("float32", [splits, *views[role].shape]) for role in roles
            }
        w, grad_bias = targets["w"], targets.get("grad_bias")

        room = self.shared_bytes // (4 * (schedule.threads // tile.seat_threads + 1))
        at_once = min(tile.taps + bias.sums_y(form) * tile.vector, room)
        spare = schedule.threads // (at_once * schedule.groups * schedule.lanes)
        team = min(WARP, max(1, spare), schedule.parameters.slots)
        constants = self._constants(w.select(0, 0)) | {
            "Result": w.dtype,
            "Bias": grad_bias.dtype if grad_bias else "float32",
            "Y_PER_GROUP": form.y_per_group,
            "GROUPS": schedule.groups,
            "ROUND": at_once,
            "TEAM": 1 << (team.bit_length() - 1),
        }
        constants |= bias.constants(schedule, self.source, self.tiled, views.get("grad_bias"))
        split_strides = w.strides[0], grad_bias.strides[0] if grad_bias else 0
        self._launch(
            "gradient", constants, self.source.view, self.tiled.view, w, grad_bias, *split_strides
        )
        for role in roles if splits > 1 else ():
            sum_partials(program, targets[role], views[role])

    def _launch(self, job: str, constants: dict[str, Constant], *arguments: Argument) -> None:
        schedule = self.schedule
        source = Path(__file__).with_name(f"{schedule.tile.kernels}_{job}.cu")
        self.program.launch(
            Kernel(source, f"depthwise_{job}", constants),
            [schedule.channel_blocks * schedule.splits, schedule.chunk_blocks],
            [schedule.threads],
            *arguments,
            shared_bytes=self.shared_bytes,
        )

    def _constants(self, w: View) -> dict[str, Constant]:
        schedule = self.schedule
        form, tile, p = schedule.form, schedule.tile, schedule.parameters
        resident = schedule.resident_blocks(self.shared_bytes, self.program.target.shared_bytes)
        constants: dict[str, Constant] = {
            "T": form.dtype,
            "CHANNELS_LAST": form.layout == "channels_last",
            "WIDE_OFFSETS": max(self._farthest_offset(), w.span) >= 2**31,
            "THREADS": schedule.threads,
            "RESIDENT_BLOCKS": max(1, resident),
            "STAGES": p.stages,
            "VECTOR": p.vector,
            "SLOTS": p.slots,
            "CHANNELS": tile.channels,
            "BLOCK_CHANNELS": p.channels,
            "X_PER_GROUP": form.x_per_group,
            "W_STRIDE": w.strides,
            "REVERSED": form.flip != (form.result == "x"),
            "BOXES": schedule.boxes,
            "BOX_SIZE": schedule.box_size,
            "SPOTS": schedule.spots,
            "CHUNK_VISITS": tuple(sweep.visits for sweep in tile.sweeps),
            "LEAD": SPOT_AXES.index(self.lead),
        }
        for field in _SWEEP_FIELDS:
            constants[f"{field.upper()}S"] = tuple(getattr(sweep, field) for sweep in tile.sweeps)
        for name, side, box in zip(
            ("SOURCE", "TILED"), schedule.sides, (self.source, self.tiled), strict=True
        ):
            constants |= box.constants(name, side.staged) | {f"{name}_GRAIN": side.grain}
        return constants

    def _farthest_offset(self) -> int:
        """Offsets are also formed, though not used, under the padding and past a tile's end."""
        views = self.source.view, self.tiled.view
        overhang = 0
        for axis, sweep in zip(SPOT_AXES[1:], self.schedule.tile.sweeps, strict=True):
            positions = (
                abs(sweep.offset)
                + (sweep.chunks * sweep.unroll + sweep.tile - 2) * sweep.dilation * sweep.up
            )
            overhang += positions * max(view.strides[axis] for view in views)
        return max(view.span for view in views) + overhang
