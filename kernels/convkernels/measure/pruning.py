"""What effort=fast leaves out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from convkernels.algorithms.catalog import is_slow_to_build, own_kernels
from convkernels.algorithms.contract import Offer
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


def cheap_neighbours(
    form: Form, target: Target, leader: Candidate, neighbours: Iterable[Variant]
) -> list[Variant]:
    """Those that need nothing compiled, such as a library's other tilings."""
    variant = leader.description.algorithm
    if leader.time_us < _NEAR_FLOOR * floor_us(form, target) or is_slow_to_build(form, variant):
        return []
    compiled = own_kernels(form, variant, target)
    return list(takewhile(lambda other: own_kernels(form, other, target) <= compiled, neighbours))
