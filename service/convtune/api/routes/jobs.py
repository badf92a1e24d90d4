"""`/tune` and `/jobs`."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Path, Request, Response
from pydantic import Field

from convkernels.result import Measure
from convtune import schemas
from convtune.api.errors import not_found
from convtune.api.openapi import PROBLEMS_BODY, takes
from convtune.api.reading import parse_json, query_of, read_body, take_any_layout, validated
from convtune.api.service import Service
from convtune.api.submission import submit
from convtune.store import DatabaseDown, Job
from convtune.workloads import Defaults, expand

router = APIRouter(tags=["tuning"])

FIRST_POLL_S, LAST_POLL_S = 0.01, 0.25

JobId = Annotated[str, Path(pattern=r"^[^\x00]*$")]


class Wait(schemas.Request):
    wait: Measure = Field(0, description="seconds to wait for the job to finish")


@router.post(
    "/tune",
    responses={202: {"model": schemas.Job, "description": "Accepted, and not yet finished"}},
    openapi_extra=takes(schemas.TuneOptions, body=PROBLEMS_BODY),
)
async def tune(request: Request, response: Response) -> schemas.Job:
    """Tune a problem, a list of problems or a workload. What is known is not measured again."""
    service, options = Service.of(request), validated(schemas.TuneOptions, query_of(request))
    body = await read_body(request, service.settings.max_body_bytes)
    platform = await service.platform(options.device, options.versions)
    given = options.model_dump(include=set(Defaults.model_fields))
    take_any_layout(given)
    defaults = Defaults.parse(given)
    workload = await to_thread.run_sync(lambda: expand(parse_json(body), defaults))
    job = await to_thread.run_sync(submit, service, platform, workload, options)
    job = await _awaited(request, job, options.wait)
    response.status_code = 200 if job.finished else 202
    response.headers["Location"] = f"/jobs/{job.id}"
    return _told(job)


@router.get("/jobs", openapi_extra=takes(schemas.Paging))
async def jobs(request: Request) -> schemas.Jobs:
    """Newest first."""
    paging = validated(schemas.Paging, query_of(request))
    recent = partial(Service.of(request).store.jobs.recent, paging.limit + 1, paging.after)
    found = await to_thread.run_sync(recent)
    page = [_told(job) for job in found[: paging.limit]]
    return schemas.Jobs(jobs=page, next=page[-1].id if len(found) > len(page) else None)


@router.get("/jobs/{id}", openapi_extra=takes(Wait))
async def job(request: Request, id: JobId) -> schemas.Job:
    """Progress, with the reason of each failure."""
    wait_s = validated(Wait, query_of(request)).wait
    found = await to_thread.run_sync(Service.of(request).store.jobs.get, id)
    if found is None:
        raise not_found("job", id)
    return _told(await _awaited(request, found, wait_s))


@router.delete("/jobs/{id}")
async def cancel(request: Request, id: JobId) -> schemas.Job:
    """Work that another job also waits for goes on."""
    validated(schemas.Request, query_of(request))
    found = await to_thread.run_sync(Service.of(request).store.jobs.cancel, id)
    if found is None:
        raise not_found("job", id)
    return _told(found)


async def _awaited(request: Request, job: Job, wait_s: float) -> Job:
    """The job is safely stored, so an outage of the database only delays its news."""
    service, pause_s = Service.of(request), FIRST_POLL_S
    deadline = time.monotonic() + min(wait_s, service.settings.max_wait_s)
    with suppress(asyncio.CancelledError):  # The server is stopping: say how the job stands.
        while not job.finished and (left_s := deadline - time.monotonic()) > 0:
            if await request.is_disconnected():
                break
            await asyncio.sleep(min(pause_s, left_s))
            pause_s = min(pause_s * 1.2, LAST_POLL_S)
            with suppress(DatabaseDown):
                found = await to_thread.run_sync(service.store.jobs.get, job.id)
                job = found or job
        if job.done or job.failed:
            with suppress(DatabaseDown):  # Whoever hears of progress asks /best next.
                await service.refresh()
    return job


def _told(job: Job) -> schemas.Job:
    return schemas.Job(
        id=job.id,
        name=job.name,
        status=job.status,
        total=job.total,
        done=job.done,
        failed=job.failed,
        device=job.device,
        failures=[schemas.Failure(key=key, reason=reason) for key, reason in job.failures],
        detail=job.notice,
    )
