"""`/pins` and `/bans`. A change shows in this front end's answers before the call returns."""

from collections.abc import Callable, Sequence
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Path, Request

from convkernels.algorithms import catalog
from convkernels.algorithms.registry import FAMILIES
from convkernels.choose import Ban
from convkernels.errors import InvalidProblem
from convkernels.problem import Parsed
from convkernels.result import Result
from convtune.api.checks import check_variant
from convtune.api.chooser import Chooser
from convtune.api.errors import not_found
from convtune.api.openapi import EXAMPLE, json_body, reference, takes
from convtune.api.reading import no_query, parse_body, read_body, read_query
from convtune.api.service import Service
from convtune.schemas import requests, responses
from convtune.store import Pin, Store, StoredBan, pick_platform

router = APIRouter(tags=["pins and bans"])

MAX_RULE_BYTES = 2**16
MAX_ID = 2**31 - 1

RuleId = Annotated[int, Path(ge=0, le=MAX_ID)]

_PIN = json_body(
    reference(requests.NewPin), {"problem": EXAMPLE, "algorithm": "im2col[kernel=0,pack=0,split=1]"}
)
_BAN = json_body(reference(requests.NewBan), {"family": "fft", "reason": "too inexact"})


class RuleFilter(requests.Paging):
    device: requests.DeviceId | None = None

    def first_id(self) -> int:
        after = self.after or "0"
        if not (after.isascii() and after.isdigit() and int(after) <= MAX_ID):
            raise InvalidProblem("after", "must be the `next` of an earlier page")
        return int(after)


@router.post("/pins", status_code=201, openapi_extra=takes(body=_PIN))
async def pin(request: Request) -> responses.Pin:
    """Make `/best` answer with this variant. It replaces the problem's earlier pin."""
    service = Service.of(request)
    made = await to_thread.run_sync(_pin, service.store, await _body(request, requests.NewPin))
    await service.refresh()
    return responses.Pin.model_validate(vars(made))


@router.get("/pins", openapi_extra=takes(RuleFilter))
def pins(request: Request) -> responses.Pins:
    store, wanted = Service.of(request).store, read_query(request, RuleFilter)
    found = store.rules.pins(_device(store, wanted.device), wanted.first_id(), wanted.limit + 1)
    page = [responses.Pin.model_validate(vars(one)) for one in found[: wanted.limit]]
    return responses.Pins(pins=page, next=_next(found, wanted.limit))


@router.delete("/pins/{id}", status_code=204)
async def unpin(request: Request, id: RuleId) -> None:
    await _delete(request, "pin", Service.of(request).store.rules.unpin, id)


@router.post("/bans", status_code=201, openapi_extra=takes(body=_BAN))
async def ban(request: Request) -> responses.Ban:
    """Keep a family or a variant out of every answer."""
    service = Service.of(request)
    made = await to_thread.run_sync(_ban, service.store, await _body(request, requests.NewBan))
    await service.refresh()
    return _told(made)


@router.get("/bans", openapi_extra=takes(RuleFilter))
def bans(request: Request) -> responses.Bans:
    store, wanted = Service.of(request).store, read_query(request, RuleFilter)
    after = wanted.first_id()
    found = [one for one in store.rules.bans(_device(store, wanted.device)) if one.id > after]
    page = [_told(one) for one in found[: wanted.limit]]
    return responses.Bans(bans=page, next=_next(found, wanted.limit))


@router.delete("/bans/{id}", status_code=204)
async def unban(request: Request, id: RuleId) -> None:
    await _delete(request, "ban", Service.of(request).store.rules.unban, id)


async def _body[Model: Parsed](request: Request, model: type[Model]) -> Model:
    no_query(request)
    return parse_body(await read_body(request, MAX_RULE_BYTES), model)


async def _delete(request: Request, kind: str, delete: Callable[[int], bool], id: int) -> None:
    no_query(request)
    if not await to_thread.run_sync(delete, id):
        raise not_found(kind, id)
    await Service.of(request).refresh()


def _pin(store: Store, new: requests.NewPin) -> Pin:
    """A ban may be lifted later, so it does not stand in a pin's way here."""
    chooser = Chooser(store, store.fleet.platforms(), (), requests.Wishes(device=new.device))
    candidate = chooser.named(new.problem, new.algorithm)
    if catalog.needs_device(new.algorithm) and not isinstance(candidate, Result):
        raise InvalidProblem("algorithm", f"{new.algorithm} can be pinned only once it is measured")
    return store.rules.pin(chooser.device, new.problem, new.algorithm, new.reason)


def _ban(store: Store, new: requests.NewBan) -> StoredBan:
    components = {name for one in store.fleet.platforms() for name in one.target.versions}
    family = new.algorithm.name if new.algorithm else new.family
    variant = None if str(new.algorithm) == family else new.algorithm  # A bare name is a family.
    if variant:
        check_variant(variant)
    if family not in FAMILIES:
        raise InvalidProblem("family", f"{family} is not one of {', '.join(FAMILIES)}")
    if unknown := sorted(new.versions.keys() - components - FAMILIES.keys()):
        raise InvalidProblem("versions", f"no device has a component named {unknown[0]}")
    barred = Ban(family, variant, new.versions)
    return store.rules.ban(_device(store, new.device), barred, new.reason)


def _device(store: Store, name: str | None) -> str | None:
    return name and pick_platform(store.fleet.platforms(), name).device


def _next[Rule: (Pin, StoredBan)](found: Sequence[Rule], limit: int) -> str | None:
    return str(found[limit - 1].id) if len(found) > limit else None


def _told(stored: StoredBan) -> responses.Ban:
    return responses.Ban(
        id=stored.id,
        family=stored.ban.family,
        algorithm=stored.ban.variant,
        device=stored.device,
        versions=dict(stored.ban.versions),
        reason=stored.reason,
    )
