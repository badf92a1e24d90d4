"""The form for new work. A shape goes straight to `/tune`; files and networks are read here."""

from collections.abc import Callable
from typing import Annotated, get_args

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from pydantic import Field

from convkernels.problem import MAX_EXTENT
from convkernels.vocabulary import OPS, Activation, Kind, Layout, Mode, WholeNumber
from convtune import schemas
from convtune.api.reading import read_body, take_any_layout
from convtune.api.service import Service
from convtune.api.submission import submit
from convtune.dashboard.pages.results import DTYPES
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.workloads import Defaults, Workload, expand, files, network, network_names

router = APIRouter()
_page = APIRouter(route_class=PageRoute)

_CHOICES = {
    "op": ["all", *OPS],
    "dtype": DTYPES,
    "layout": [*get_args(Layout), "any"],
    "compute": ["float32", "tf32", "float16"],
    "effort": ["full", "fast"],
    "activation": get_args(Activation),
    "kind": get_args(Kind),
    "mode": get_args(Mode),
    "bias": ["false", "true", "full"],
    **dict.fromkeys(("residual", "transposed"), ("false", "true")),
}


class Upload(schemas.TuneOptions):
    file: schemas.Note
    batch: Annotated[WholeNumber, Field(ge=1, le=MAX_EXTENT)] | None = None


@_page.get("/ui/submit")
def form(request: Request) -> Response:
    platforms = Service.of(request).store.fleet.platforms()
    choices = _CHOICES | {
        "device": list(dict.fromkeys(platform.device for platform in platforms)),
        "network": network_names(),
    }
    return render(request, "submit", choices=choices)


@router.post("/ui/upload", status_code=202)
async def upload(request: Request) -> dict[str, str]:
    """The body is the file itself."""
    service, options = Service.of(request), asked(request, Upload)
    is_model = options.file.lower().endswith(".onnx")
    data = await read_body(
        request, service.settings.max_upload_bytes if is_model else files.MAX_TEXT_BYTES
    )
    return await _start(
        service, options, lambda defaults: files.read(options.file, data, defaults, options.batch)
    )


@router.post("/ui/networks/{name}", status_code=202)
async def shipped(request: Request, name: str) -> dict[str, str]:
    options = asked(request, schemas.TuneOptions)
    return await _start(
        Service.of(request), options, lambda defaults: expand(network(name), defaults)
    )


async def _start(
    service: Service, options: schemas.TuneOptions, read: Callable[[Defaults], Workload]
) -> dict[str, str]:
    platform = await service.platform(options.device, options.versions)
    given = options.model_dump(include=set(Defaults.model_fields))
    take_any_layout(given)
    workload = await to_thread.run_sync(read, Defaults.parse(given))
    job = await to_thread.run_sync(submit, service, platform, workload, options)
    return {"id": job.id}


router.include_router(_page)
