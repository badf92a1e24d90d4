"""`/tune` and `/jobs`."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Path, Request, Response

from convtune.api.errors import not_found
from convtune.api.openapi import PROBLEMS_BODY, takes
from convtune.api.reading import no_query, parse_json, read_body, read_query
from convtune.api.service import Service
from convtune.api.submission import submit
from convtune.schemas import requests, responses
from convtune.store import DatabaseDown, Job
from convtune.workloads import expand

router = APIRouter(tags=["tuning"])

FIRST_POLL_S, LAST_POLL_S = 0.01, 0.25

JobId = Annotated[str, Path(pattern=r"^[^\x00]*$")]


@router.post(
    "/tune",
    responses={202: {"model": responses.Job, "description": "Accepted, and not yet finished"}},
    openapi_extra=takes(requests.TuneOptions, body=PROBLEMS_BODY),
)
async def tune(request: Request, response: Response) -> responses.Job:
    """Tune a problem, a list of problems or a workload. What is known is not measured again."""
    service, options = Service.of(request), read_query(request, requests.TuneOptions)
    body = await read_body(request, service.settings.max_body_bytes)
    job = await submit(service, options, lambda defaults: expand(parse_json(body), defaults))
    job = await _awaited(request, job, options.wait)
    response.status_code = 200 if job.finished else 202
    response.headers["Location"] = f"/jobs/{job.id}"
    return _told(job)


@router.get("/jobs", openapi_extra=takes(requests.Paging))
async def jobs(request: Request) -> responses.Jobs:
    """Newest first."""
    paging = read_query(request, requests.Paging)
    recent = partial(Service.of(request).store.jobs.recent, paging.limit + 1, paging.after)
    found = await to_thread.run_sync(recent)
    page = [_told(job) for job in found[: paging.limit]]
    return responses.Jobs(jobs=page, next=page[-1].id if len(found) > len(page) else None)


@router.get("/jobs/{id}", openapi_extra=takes(requests.Wait))
async def job(request: Request, id: JobId) -> responses.Job:
    """Progress, with the reason of each failure."""
    wait_s = read_query(request, requests.Wait).wait
    found = await to_thread.run_sync(Service.of(request).store.jobs.get, id)
    if found is None:
        raise not_found("job", id)
    return _told(await _awaited(request, found, wait_s))


@router.delete("/jobs/{id}")
async def cancel(request: Request, id: JobId) -> responses.Job:
    """Work that another job also waits for goes on."""
    no_query(request)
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


def _told(job: Job) -> responses.Job:
    return responses.Job(
        id=job.id,
        name=job.name,
        status=job.status,
        total=job.total,
        done=job.done,
        failed=job.failed,
        device=job.device,
        failures=[responses.Failure(key=key, reason=reason) for key, reason in job.failures],
        detail=job.notice,
    )
