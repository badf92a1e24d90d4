"""A schedule as the steps of a program."""

from math import prod
from pathlib import Path

from convkernels.algorithms.depthwise.schedule import SPOT_AXES, WARP, Schedule
from convkernels.errors import Unavailable
from convkernels.form import Role, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.view import View

_HERE = Path(__file__).parent


def apply_filter(program: Program, schedule: Schedule, views: Views) -> None:
    form, (fan_in, fan_out) = schedule.form, schedule.tile.fans
    constants = _constants(program, schedule, views["w"]) | epilogue_constants(form)
    constants |= {"FAN_IN": fan_in, "FAN_OUT": fan_out, "FILTER_PITCH": schedule.tile.filter_pitch}
    program.launch(
        Kernel(_HERE / f"{schedule.tile.kernels}_apply.cu", "depthwise_apply", constants),
        [schedule.channel_blocks * schedule.splits],
        [schedule.threads],
        schedule.source_view,
        views["w"],
        schedule.tiled_view,
        *epilogue_arguments(form, views),
        shared_bytes=schedule.shared_bytes(schedule.arranged),
    )


def filter_gradient(program: Program, schedule: Schedule, views: Views) -> None:
    form, splits = schedule.form, schedule.splits
    # y is what the kernel reads exactly once, so only its sum can come with the same pass.
    with_bias = form.bias == "channel" and form.bias_operand == "y"
    roles: list[Role] = ["w", "grad_bias"] if with_bias else ["w"]
    targets = {role: views[role].broadcast(0) for role in roles}
    if splits > 1:
        targets = {role: program.scratch("float32", [splits, *views[role].shape]) for role in roles}
    w, bias = targets["w"], targets.get("grad_bias")
    if bias and bias.shape[1] > 1 and bias.strides[1] != 1:
        raise Unavailable("needs grad_bias packed")

    shared_bytes = schedule.shared_bytes(schedule.arranged)
    sums = schedule.tile.taps + with_bias * schedule.tile.vector
    at_once = min(sums, shared_bytes // (4 * (schedule.threads // schedule.tile.seat_threads + 1)))
    spare = schedule.threads // (at_once * schedule.groups * schedule.lanes)
    team = min(WARP, max(1, spare), schedule.parameters.slots)
    constants = _constants(program, schedule, w.select(0, 0)) | {
        "Result": w.dtype,
        "Bias": bias.dtype if bias else "float32",
        "GRAD_BIAS": with_bias,
        "Y_PER_GROUP": form.y_per_group,
        "GROUPS": schedule.groups,
        "ROUND": at_once,
        "TEAM": 1 << (team.bit_length() - 1),
    }
    program.launch(
        Kernel(_HERE / f"{schedule.tile.kernels}_gradient.cu", "depthwise_gradient", constants),
        [schedule.channel_blocks * splits, schedule.chunk_blocks],
        [schedule.threads],
        schedule.source_view,
        schedule.tiled_view,
        w,
        bias,
        w.strides[0],
        bias.strides[0] if bias else 0,
        shared_bytes=shared_bytes,
    )
    if splits > 1:
        for role, partials in targets.items():
            sum_partials(program, partials, views[role])
    if not with_bias:
        bias_gradient(program, form, views)


def _constants(program: Program, schedule: Schedule, w: View) -> dict[str, Constant]:
    form, tile, p = schedule.form, schedule.tile, schedule.parameters
    lead, source, tiled = schedule.arranged
    shared_bytes = schedule.shared_bytes(schedule.arranged)
    # Offsets are also formed, though not used, for positions under the padding.
    overhang = sum(
        (abs(sweep.offset) + (sweep.chunks * sweep.unroll + sweep.tile) * sweep.dilation * sweep.up)
        * max(source.view.strides[axis], tiled.view.strides[axis])
        for axis, sweep in zip(SPOT_AXES[1:], tile.sweeps, strict=True)
    )
    if any(
        s.size * s.up + s.period * s.up + s.window * s.dilation >= 2**31 - 2**28
        for s in tile.sweeps
    ):
        raise Unavailable("keeps positions in 32 bits")
    if prod(schedule.spots) >= 2**24:
        raise Unavailable("has too many tiles in a box")
    constants: dict[str, Constant] = {
        "T": form.dtype,
        "CHANNELS_LAST": form.layout == "channels_last",
        "WIDE_OFFSETS": max(source.view.span, tiled.view.span, w.span) + overhang >= 2**31,
        "THREADS": schedule.threads,
        "RESIDENT_BLOCKS": max(
            1, schedule.resident_blocks(shared_bytes, program.target.shared_bytes)
        ),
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
        "LEAD": SPOT_AXES.index(lead),
        "SOURCE_GRAIN": schedule.grains[0],
        "TILED_GRAIN": schedule.grains[1],
    }
    for field in (
        "tile",
        "unroll",
        "window",
        "up",
        "down",
        "dilation",
        "offset",
        "spacing",
        "last_origin",
    ):
        constants[f"{field.upper()}S"] = tuple(getattr(sweep, field) for sweep in tile.sweeps)
    return (
        constants
        | source.constants("SOURCE", p.stages > 0)
        | tiled.constants("TILED", schedule.tiled_staged)
    )
