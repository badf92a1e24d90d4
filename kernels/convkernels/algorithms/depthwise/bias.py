"""How a filter gradient's boxes share out the operand of its bias gradient. See bias.cuh."""

from typing import NamedTuple, Self

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.boxes import CHANNEL, WIDTH, Box
from convkernels.algorithms.depthwise.schedule import Schedule
from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.program import Constant
from convkernels.steps.division import ceil_div
from convkernels.view import View


class Share(NamedTuple):
    """What a box owns along one axis."""

    step: int
    """From where it starts to where the next box's does."""
    longest: int
    held: bool
    """Whether every box's copy holds all of it."""

    @classmethod
    def of_source(cls, sweep: Sweep, periods: int) -> Self:
        step, extent = periods * sweep.period * sweep.up, sweep.source_extent(periods)
        last = sweep.source - (ceil_div(sweep.periods, periods) - 1) * step
        longest = min(sweep.source, max(step, last))
        held = extent == sweep.source or longest - extent <= sweep.offset <= 0
        return cls(step, longest, held)


def constants(
    schedule: Schedule, source: Box, tiled: Box, result: View | None
) -> dict[str, Constant]:
    """Raises Unavailable."""
    form, vector = schedule.form, schedule.tile.vector
    of_x, full = form.bias_operand == "x", form.bias == "full"
    if of_x:
        box, shares = source, [*map(Share.of_source, schedule.tile.sweeps, schedule.periods[1:])]
    else:
        box, shares = tiled, [*map(Share, schedule.box_size[1:], tiled.extent[2:], [True] * 3)]
    views = [box.view]
    if result and full:
        views.append(boxes.regular(result, form.layout))
        boxes.require_vectors(views[1], vector)
    elif result and result.size > 1 and result.strides[0] != 1:
        raise Unavailable("needs grad_bias packed")
    channels_last = form.layout == "channels_last"
    # Unless pairs share a channel of the operand, a thread can take more than a lane's at once.
    alone = box.view.shape[CHANNEL] == schedule.tile.channels
    moves = box.view.shape[WIDTH], shares[-1].step
    if channels_last:
        moves = schedule.tile.channels, schedule.parameters.channels
    grain = min(boxes.widest_access(view, *moves) for view in views)
    staged = schedule.parameters.stages > 0 and all(share.held for share in shares)
    return box.constants("OPERAND", staged) | {
        "SUMS_Y": sums_y(form),
        "SHARES_BIAS": of_x or full,
        "BIAS_OF_X": of_x,
        "FULL_BIAS": full,
        "BIAS_STRIDE": views[-1].strides,
        "OWNED": (box.extent[0], 1, *(share.longest for share in shares)),
        "OPERAND_GRAIN": 1 if channels_last else grain,
        "BIAS_VECTOR": max(vector, grain) if channels_last and alone else vector,
    }


def sums_y(form: Form) -> bool:
    """Tiles take each element of y once, so its sum costs them only one more addition."""
    return form.bias == "channel" and form.bias_operand == "y"
