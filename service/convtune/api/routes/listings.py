"""`/problems`, `/algorithms`, `/devices` and `/workers`."""

from collections import Counter
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from convkernels.algorithms.contract import Rewrite
from convkernels.algorithms.registry import FAMILIES
from convkernels.problem import Problem
from convkernels.variant import Name
from convkernels.vocabulary import AnyDtype, AnyLayout, AnyOp
from convtune import schemas
from convtune.api.openapi import takes
from convtune.api.reading import query_of, validated
from convtune.api.service import Service
from convtune.store import Sort, pick_platform

router = APIRouter(tags=["listings"])


class ProblemFilter(schemas.Paging):
    device: schemas.DeviceId | None = None
    search: schemas.Note = ""
    op: AnyOp | None = None
    dtype: AnyDtype | None = None
    layout: AnyLayout | None = None
    family: Name | None = None
    sort: Sort = "key"
    descending: bool = False


@router.get("/problems", openapi_extra=takes(ProblemFilter))
def problems(request: Request) -> schemas.Problems:
    """The tuned problems. `search` is a part of the key, and `family` that of the winner."""
    store = Service.of(request).store
    wanted = dict(validated(ProblemFilter, query_of(request)))
    if wanted["device"]:
        wanted["device"] = pick_platform(store.fleet.platforms(), wanted["device"]).device
    page = store.listing.page(**wanted)
    listed = [
        schemas.TunedProblem.model_validate({**vars(row), "problem": Problem.from_key(row.key)})
        for row in page.problems
    ]
    return schemas.Problems(problems=listed, next=page.next)


@router.get("/algorithms")
async def algorithms(request: Request) -> schemas.Families:
    """The algorithm families. `/results` lists a problem's variants."""
    validated(schemas.Request, query_of(request))
    families = [
        schemas.Family(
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
    return schemas.Families(algorithms=families)


@router.get("/devices")
def devices(request: Request) -> schemas.Devices:
    """Each device model that a worker or an import has reported."""
    validated(schemas.Request, query_of(request))
    platforms = Service.of(request).store.fleet.platforms()
    alive: Counter[str] = Counter()
    for platform in platforms:
        alive[platform.device] += platform.live_workers
    listed = [
        schemas.Device(id=id, workers=count, **dict(pick_platform(platforms, id).target))
        for id, count in sorted(alive.items())
    ]
    return schemas.Devices(devices=listed)


@router.get("/workers")
def workers(request: Request) -> schemas.Workers:
    """The workers, and those that have recently gone silent."""
    validated(schemas.Request, query_of(request))
    fleet = Service.of(request).store.fleet
    found = fleet.workers()
    versions = {platform.id: platform.target.versions for platform in fleet.platforms()}
    listed = [
        schemas.Worker(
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
    return schemas.Workers(workers=listed)
