"""What effort=fast leaves out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from convkernels.algorithms.catalog import is_slow_to_build, needs_device, own_kernels
from convkernels.algorithms.contract import Offer
from convkernels.choose import INCUMBENT_MARGIN
from convkernels.errors import Unavailable
from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.measure.race import Candidate, fastest_first
from convkernels.result import Result
from convkernels.target import Target
from convkernels.variant import Variant

PRUNED = "effort=fast"
"""Opens the reason of every row that a later `full` has to make good."""

# A family is given up once its best of this many tries is this far behind the leader.
_HOPELESS = {1: 4.0, 2: 2.5, 4: 1.6}
# A leader this close to the floor is not worth a climb, or a plan that a library has to compile.
_NEAR_FLOOR = 1.25
# A runner-up this close to the leader may have the better neighbours.
_WITHIN_A_CLIMB = 1.15
# From here on, the last few percent are worth a climb that is not through cuDNN's many knobs.
_LONG_US = 100


def lineage(variant: Variant) -> str:
    return " ".join(link.name for link in variant.chain)


def worth_trying(offers: Iterable[Offer], settled: Mapping[Variant, Result]) -> Iterator[Offer]:
    """Offers come best first, so after one that timed out the rest of its family would too."""
    stalled = set()
    for offer in offers:
        before = settled.get(offer.variant)
        if before and before.status == "timeout":
            stalled.add(lineage(offer.variant))
        elif offer.promising and not before and lineage(offer.variant) not in stalled:
            yield offer


def is_futile(form: Form, target: Target, variant: Variant, racing: Sequence[Candidate]) -> bool:
    """Whether its family has fallen far behind, or it is slow to build with little to gain."""
    if not racing:
        return False
    ranked = fastest_first(racing)
    leader = ranked[0]
    kin = [c for c in ranked if lineage(c.description.algorithm) == lineage(variant)]
    if any(
        len(kin) >= tries and kin[0].time_us > lag * leader.time_us
        for tries, lag in _HOPELESS.items()
    ):
        return True
    near_floor = leader.time_us < _NEAR_FLOOR * floor_us(form, target)
    with suppress(Unavailable):
        # A family that is behind gets one such build.
        had_one = leader not in kin and any(
            is_slow_to_build(form, c.description.algorithm) for c in kin
        )
        return (near_floor or had_one) and is_slow_to_build(form, variant)
    return False


def worth_climbing(form: Form, target: Target, leaders: Sequence[Candidate]) -> list[Candidate]:
    best_us = min((leader.time_us for leader in leaders), default=0)
    close = [leader for leader in leaders if leader.time_us < _WITHIN_A_CLIMB * best_us]
    if best_us >= _NEAR_FLOOR * floor_us(form, target):
        return close
    return [c for c in close if best_us > _LONG_US and not needs_device(c.description.algorithm)]


def cheap_neighbours(
    form: Form, target: Target, start: Variant, neighbours: Iterable[Variant]
) -> list[Variant]:
    """Those that need nothing compiled, such as a library's other tilings."""
    if is_slow_to_build(form, start):
        return []
    compiled = own_kernels(form, start, target)
    return list(takewhile(lambda other: own_kernels(form, other, target) <= compiled, neighbours))


def ties_with_baseline(candidate: Candidate, racing: Sequence[Candidate]) -> bool:
    """Whether its one advantage over cuDNN's first choice is a lead that chance would explain.

    Among dozens of cuDNN's tilings one always has such a lead, and some of them lose 15% on tensors
    at other addresses.
    """
    return any(
        other.baseline
        and candidate.time_us < other.time_us
        and other.beats(candidate, 1 / INCUMBENT_MARGIN)
        for other in racing
    )
