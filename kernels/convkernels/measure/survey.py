"""The part of a tuning that needs no device, and so can be done ahead in another process."""

from contextlib import suppress
from typing import NamedTuple

from convkernels.algorithms.catalog import Listings, lower, menu
from convkernels.algorithms.contract import Effort
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.program import Kernel
from convkernels.target import Target


class Survey(NamedTuple):
    listings: Listings
    """The cost models behind them can take longer than the rest of a fast tuning."""
    kernels: list[Kernel]
    """Those of the variants that will be tried."""


def survey(form: Form, target: Target, effort: Effort) -> Survey:
    found, fast = Survey({}, []), effort == "fast"
    offers, _ = menu(form, target, on_device=False, fast=fast, listings=found.listings)
    for variant, promising in offers:
        with suppress(Unavailable):
            if promising or not fast:
                found.kernels.extend(lower(form, variant, target).kernels)
    return found
