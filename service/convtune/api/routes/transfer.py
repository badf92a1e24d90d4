"""`/export` and `/import`."""

from tempfile import TemporaryFile

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from convtune.api.openapi import BINARY, FILE_BODY, takes
from convtune.api.reading import chunks_of, no_query
from convtune.api.service import Service
from convtune.schemas import JSON_LINES, responses

router = APIRouter(tags=["moving data"])

_LINES = {JSON_LINES: BINARY}


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": _LINES}})
def export(request: Request) -> StreamingResponse:
    """Devices, results, pins and bans, as JSON Lines."""
    no_query(request)
    store = Service.of(request).store
    store.changes(None)  # An outage can be a 503 only before the first byte.
    return StreamingResponse(
        store.transfer.export(),
        media_type=JSON_LINES,
        headers={"Content-Disposition": 'attachment; filename="convtune.jsonl"'},
    )


@router.post("/import", openapi_extra=takes(body=FILE_BODY))
async def merge(request: Request) -> responses.Imported:
    """Merge an export. A file with a bad line changes nothing."""
    no_query(request)
    service = Service.of(request)
    with TemporaryFile() as file:
        async for chunk in chunks_of(request, service.settings.max_import_bytes):
            await to_thread.run_sync(file.write, chunk)
        file.seek(0)
        merged = await to_thread.run_sync(service.store.transfer.merge, file)
    await service.refresh()
    return responses.Imported(**merged._asdict())
