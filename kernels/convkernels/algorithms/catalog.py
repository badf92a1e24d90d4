"""Questions about whole variants, inner ones included: which exist, and what each one does."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from convkernels.algorithms.contract import Algorithm, Offer, Rewrite
from convkernels.algorithms.registry import FAMILIES
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Kernel, Program
from convkernels.result import Description
from convkernels.target import Target
from convkernels.variant import Attribute, Variant

MAX_REWRITES = 3
# How many of each inner family's promising offers a rewrite is paired with, and how many of
# those pairs count as promising in turn where each has a kernel to compile.
_INNER_OFFERS, _PROMISING_INNER_OFFERS = 10, 3

Listings = dict[tuple[str, Form], list[Offer]]
"""The offers of families that need no device, by name and form, for one target."""


class Menu(NamedTuple):
    offers: list[Offer]
    declined: dict[str, str]
    """The reason of each family on this kind of device that offers nothing."""


def menu(
    form: Form,
    target: Target,
    *,
    on_device: bool = True,
    fast: bool = False,
    only: str | None = None,
    listings: Listings | None = None,
) -> Menu:
    """Every variant on offer, or those of one family. Without the device, none that needs it.

    Asking a library for its offers takes time, so `fast` stops after its promising ones, and
    leaves out the rewrites that are not promising themselves. `listings` are used and added to.
    """
    found = Menu([], {})
    for family in [FAMILIES[only]] if only else FAMILIES.values():
        if target.kind not in family.devices:
            continue
        try:
            listed = _offers(family, form, target, on_device, MAX_REWRITES, fast, listings)
            offers = list(_promising(family, listed) if fast and family.needs_device else listed)
            if not offers and not (fast and isinstance(family, Rewrite)):
                raise Unavailable("has no variant for this shape")
        except Unavailable as reason:
            found.declined[family.name] = str(reason)
        else:
            found.offers.extend(offers)
    return found


def lower(form: Form, variant: Variant, target: Target, views: Views | None = None) -> Program:
    """The variant's program. Raises Unavailable."""
    program = Program(target)
    append(program, form, views or form.views(), variant)
    return program


def own_kernels(form: Form, variant: Variant, target: Target) -> set[Kernel]:
    """The kernels that a variant launches, without building any library's plan."""
    program = Program(target)
    append(program, form, form.views(), variant, on_device=False)
    return program.kernels


def describe(form: Form, variant: Variant, program: Program) -> Description:
    """What a variant declares, before any measurement."""
    return Description(
        algorithm=variant,
        workspace_bytes=program.workspace_bytes,
        attributes=attributes(form, variant),
        requires=_requires(variant, program.target, program.components),
    )


def attributes(form: Form, variant: Variant) -> frozenset[Attribute]:
    declared = _attributes(form, variant)
    return frozenset(declared - {"accuracy_depend_on_batch"} if form.result == "w" else declared)


def outline(variant: Variant, target: Target) -> Description:
    """What can be said of a variant that has no program."""
    return Description(algorithm=variant, requires=_requires(variant, target, set()))


def _requires(variant: Variant, target: Target, components: set[str]) -> dict[str, str]:
    names = sorted(components | {link.name for link in variant.chain})
    return {name: target.versions[name] for name in names if name in target.versions}


def needs_device(variant: Variant) -> bool:
    return any(
        link.name not in FAMILIES or FAMILIES[link.name].needs_device for link in variant.chain
    )


def is_slow_to_build(form: Form, variant: Variant) -> bool:
    family = FAMILIES[variant.name]
    if isinstance(family, Rewrite) and variant.inner:
        return is_slow_to_build(family.inner_form(form, variant), variant.inner)
    return family.is_slow_to_build(form, variant)


def neighbours(form: Form, variant: Variant, target: Target) -> Iterator[Variant]:
    """The variant with its innermost link changed a little. Raises Unavailable."""
    family = FAMILIES[variant.name]
    if isinstance(family, Rewrite) and variant.inner:
        inner_form = family.inner_form(form, variant)
        yield from map(variant.around, neighbours(inner_form, variant.inner, target))
    else:
        yield from family.refine(form, target, variant)


def guesses(form: Form, target: Target) -> Iterator[Description]:
    """The variants that can be described without the device, best guess first."""
    naive = []
    for offer in _promising_first(form, target):
        with suppress(Unavailable):
            guess = describe(form, offer.variant, lower(form, offer.variant, target))
            if "naive" in guess.attributes:
                naive.append(guess)
            else:
                yield guess
    yield from naive


def _promising_first(form: Form, target: Target) -> Iterator[Offer]:
    """Lazy: the whole menu can take 100 ms, and the first guess usually stands."""
    others = []
    for family in FAMILIES.values():
        with suppress(Unavailable):
            for offer in _offers(family, form, target, False, MAX_REWRITES):
                if offer.promising:
                    yield offer
                else:
                    others.append(offer)
    yield from others


def _is_launch_bound(form: Form, target: Target) -> bool:
    """Work of a fraction of a microsecond, which is not worth compiling unlikely tilings for."""
    return target.kind == "cuda" and form.nbytes < 2**18 and form.flops < 2**24


def _promising(family: Algorithm | Rewrite, offers: Iterator[Offer]) -> Iterator[Offer]:
    """A library lists its promising offers first."""
    select = takewhile if family.needs_device else filter
    return select(lambda offer: offer.promising, offers)


def _check(family: Algorithm | Rewrite, form: Form, target: Target) -> None:
    if target.kind not in family.devices or family.name not in target.versions:
        raise Unavailable(f"{family.name} is not installed for {target.name}")
    if form.dtype not in family.dtypes:
        raise Unavailable(f"does not take {form.dtype}")
    if form.layout not in family.layouts:
        raise Unavailable(f"does not take {form.layout}")
    family.check(form, target)


def _offers(
    family: Algorithm | Rewrite,
    form: Form,
    target: Target,
    on_device: bool,
    rewrites_left: int,
    fast: bool = False,
    listings: Listings | None = None,
) -> Iterator[Offer]:
    if family.needs_device and not on_device:
        raise Unavailable("needs the device")
    _check(family, form, target)
    if isinstance(family, Algorithm):
        offers = enumerate(_listed(family, form, target, listings))
        brief = _is_launch_bound(form, target) and not family.needs_device
        yield from (offer for rank, offer in offers if offer.promising or not (brief and rank))
        return
    for outer in family.offers(form, target) if rewrites_left else ():
        if fast and not outer.promising:
            continue
        inner_form = family.inner_form(form, outer.variant)
        for inner_family in (f for f in FAMILIES.values() if family.wraps(form, f)):
            inner = _offers(
                inner_family, inner_form, target, on_device, rewrites_left - 1, True, listings
            )
            try:
                best = list(islice(_promising(inner_family, inner), _INNER_OFFERS))
            except Unavailable:
                continue
            for rank, offer in enumerate(best):
                cheap = rank < _PROMISING_INNER_OFFERS or inner_family.needs_device
                yield Offer(outer.variant.around(offer.variant), outer.promising and cheap)


def _listed(
    family: Algorithm, form: Form, target: Target, listings: Listings | None
) -> Iterable[Offer]:
    if listings is None or family.needs_device:
        return family.offers(form, target)
    if (family.name, form) not in listings:
        listings[family.name, form] = list(family.offers(form, target))
    return listings[family.name, form]


def append(
    program: Program, form: Form, views: Views, variant: Variant, on_device: bool = True
) -> None:
    """Add the variant's steps to a program. Raises Unavailable."""
    family, inner = FAMILIES.get(variant.name), variant.inner
    if family is None:
        raise Unavailable(f"there is no algorithm named {variant.name}")
    if not family.takes(variant.parameters) or isinstance(family, Rewrite) != (inner is not None):
        raise Unavailable(f"{variant} is not a variant of {variant.name}")
    _check(family, form, program.target)
    if family.needs_device and not on_device:
        return
    with program.scope():
        if isinstance(family, Algorithm):
            family.lower(program, form, views, variant)
        elif inner is not None:
            family.lower(
                program, form, views, variant, lambda f, v: append(program, f, v, inner, on_device)
            )


def _attributes(form: Form, variant: Variant) -> set[Attribute]:
    family = FAMILIES[variant.name]
    if isinstance(family, Algorithm):
        return set(family.attributes(form, variant))
    assert variant.inner is not None
    inner = _attributes(family.inner_form(form, variant), variant.inner)
    return set(family.attributes(form, variant, inner))
