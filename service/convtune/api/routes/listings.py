"""`/problems`, `/algorithms`, `/devices` and `/workers`."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request

from convkernels.algorithms.contract import Rewrite
from convkernels.algorithms.registry import FAMILIES
from convkernels.problem import Problem
from convkernels.variant import Name
from convkernels.vocabulary import AnyDtype, AnyLayout, AnyOp
from convtune.api.openapi import takes
from convtune.api.reading import no_query, read_query
from convtune.api.service import Service
from convtune.schemas import requests, responses
from convtune.store import Sort, devices_of, pick_platform

router = APIRouter(tags=["listings"])


class ProblemFilter(requests.Paging):
    device: requests.DeviceId | None = None
    search: requests.Note = ""
    op: AnyOp | None = None
    dtype: AnyDtype | None = None
    layout: AnyLayout | None = None
    family: Name | None = None
    sort: Sort = "key"
    descending: bool = False


@router.get("/problems", openapi_extra=takes(ProblemFilter))
def problems(request: Request) -> responses.Problems:
    """The tuned problems. `search` is a part of the key, and `family` that of the winner."""
    store = Service.of(request).store
    wanted = dict(read_query(request, ProblemFilter))
    if wanted["device"]:
        wanted["device"] = pick_platform(store.fleet.platforms(), wanted["device"]).device
    page = store.listing.page(**wanted)
    listed = [
        responses.TunedProblem.model_validate({**vars(row), "problem": Problem.from_key(row.key)})
        for row in page.problems
    ]
    return responses.Problems(problems=listed, next=page.next)


@router.get("/algorithms")
async def algorithms(request: Request) -> responses.Families:
    """The algorithm families. `/results` lists a problem's variants."""
    no_query(request)
    families = [
        responses.Family(
            name=family.name,
            summary=family.summary,
            rewrite=isinstance(family, Rewrite),
            devices=list(family.devices),
            dtypes=list(family.dtypes),
            layouts=list(family.layouts),
            parameters=list(family.parameters),
        )
        for family in FAMILIES.values()
    ]
    return responses.Families(algorithms=families)


@router.get("/devices")
def devices(request: Request) -> responses.Devices:
    """Each device model that a worker or an import has reported."""
    no_query(request)
    listed = [
        responses.Device(id=one.device, workers=one.live_workers, **dict(one.target))
        for one in sorted(
            devices_of(Service.of(request).store.fleet.platforms()), key=lambda p: p.device
        )
    ]
    return responses.Devices(devices=listed)


@router.get("/workers")
def workers(request: Request) -> responses.Workers:
    """The workers, and those that have recently gone silent."""
    no_query(request)
    fleet = Service.of(request).store.fleet
    found = fleet.workers()
    versions = {platform.id: platform.target.versions for platform in fleet.platforms()}
    listed = [
        responses.Worker(
            id=worker.id,
            host=worker.host,
            device=worker.device,
            versions=versions[worker.platform],
            alive=worker.alive,
            last_seen=datetime.fromtimestamp(worker.heartbeat_at, UTC),
            task=worker.problem,
        )
        for worker in found
    ]
    return responses.Workers(workers=listed)
