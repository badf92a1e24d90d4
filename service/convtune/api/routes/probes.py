"""`/healthz`, `/readyz` and `/metrics`."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from convtune.api.service import Service
from convtune.store import DatabaseDown

router = APIRouter(tags=["probes"])

READY_WITHIN_S = 5


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    """The database answers too."""
    try:
        await asyncio.wait_for(Service.of(request).refresh(), READY_WITHIN_S)
    except TimeoutError:
        raise DatabaseDown from None
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """For Prometheus."""
    registry = Service.of(request).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
