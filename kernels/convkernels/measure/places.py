"""Places in a tensor, as rows of logical coordinates: which to look at, and where they lie."""

from collections.abc import Sequence
from math import prod

import numpy as np

from convkernels.arrays import Array
from convkernels.form import Form, Role
from convkernels.view import View

# A filter gradient's element can sum millions of terms, so its sample shrinks to fit a budget.
MOST_PLACES, FEWEST_PLACES, _STEP_BUDGET = 4096, 96, 2**28


def logical_shape(form: Form, role: Role) -> tuple[int, ...]:
    shape = form.views()[role].shape
    return (shape[0], shape[1] * 4, *shape[2:5]) if len(shape) == 6 else shape


def steps_to_sum(form: Form) -> int:
    """The terms that an evaluation of one element visits, whether they exist or not."""
    if form.result == "w":
        return form.batch * prod(form.along("y"))
    return form.taps * (form.x_per_group if form.result == "y" else form.y_per_group)


def grid(coordinates: Sequence[Sequence[int] | Array]) -> Array:
    """Every combination of the axes' coordinates."""
    mesh = np.meshgrid(*(np.unique(axis) for axis in coordinates), indexing="ij")
    return np.stack(mesh, axis=-1).reshape(-1, len(coordinates)).astype(np.int64)


def sample(form: Form, role: Role) -> Array:
    """All of a small output. Of a large one, the corners and random places that favour edges."""
    shape = logical_shape(form, role)
    count = max(FEWEST_PLACES, min(MOST_PLACES, _STEP_BUDGET // steps_to_sum(form)))
    if prod(shape) <= count:
        return grid([np.arange(size) for size in shape])
    random = np.random.default_rng(0)
    places = random.integers(shape, size=(count, len(shape)))
    side = random.random(places.shape)
    places = np.where(side < 0.1, 0, np.where(side > 0.85, np.subtract(shape, 1), places))
    return np.concatenate([grid([[0, size - 1] for size in shape]), places])


def indices(view: View, places: Array) -> Array:
    """Where places lie in a packed view's memory."""
    if len(view.shape) == 6:
        outer, channel, spatial = places[:, 0], places[:, 1], places[:, 2:]
        places = np.column_stack([outer, channel // 4, spatial, channel % 4])
    flat: Array = places @ np.array(view.strides, np.int64)
    return flat


def places_of(view: View, flat: Array) -> Array:
    """The inverse of `indices`."""
    places: Array = flat[:, None] // np.array(view.strides) % np.array(view.shape)
    if len(view.shape) == 6:
        places[:, 1] = places[:, 1] * 4 + places[:, 5]
    return places[:, :5]
