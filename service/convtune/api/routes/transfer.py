"""`/export` and `/import`."""

from tempfile import TemporaryFile

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from convtune import schemas
from convtune.api.openapi import BINARY, FILE_BODY, takes
from convtune.api.reading import chunks_of, query_of, validated
from convtune.api.service import Service

router = APIRouter(tags=["moving data"])

_LINES = {schemas.JSON_LINES: BINARY}


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": _LINES}})
def export(request: Request) -> StreamingResponse:
    """Devices, results, pins and bans, as JSON Lines."""
    validated(schemas.Request, query_of(request))
    store = Service.of(request).store
    store.changes(None)  # An outage can be a 503 only before the first byte.
    return StreamingResponse(
        store.transfer.export(),
        media_type=schemas.JSON_LINES,
        headers={"Content-Disposition": 'attachment; filename="convtune.jsonl"'},
    )


@router.post("/import", openapi_extra=takes(body=FILE_BODY))
async def merge(request: Request) -> schemas.Imported:
    """Merge an export. A file with a bad line changes nothing."""
    validated(schemas.Request, query_of(request))
    service = Service.of(request)
    with TemporaryFile() as file:
        async for chunk in chunks_of(request, service.settings.max_import_bytes):
            await to_thread.run_sync(file.write, chunk)
        file.seek(0)
        merged = await to_thread.run_sync(service.store.transfer.merge, file)
    await service.refresh()
    return schemas.Imported(**merged._asdict())
