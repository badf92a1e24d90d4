"""The form for new work. A shape goes straight to `/tune`; files and networks are read here."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from convkernels.problem import Size
from convkernels.vocabulary import OPS, Activation, Kind, Layout, Mode
from convtune.api.reading import read_body
from convtune.api.service import Service
from convtune.api.submission import submit
from convtune.dashboard.pages.results import DTYPES
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.schemas import requests
from convtune.workloads import expand, files, network, network_names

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


class Upload(requests.TuneOptions):
    file: requests.Note
    batch: Size | None = None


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
    job = await submit(
        service, options, lambda defaults: files.read(options.file, data, defaults, options.batch)
    )
    return {"id": job.id}


@router.post("/ui/networks/{name}", status_code=202)
async def shipped(request: Request, name: str) -> dict[str, str]:
    service, options = Service.of(request), asked(request, requests.TuneOptions)
    job = await submit(service, options, lambda defaults: expand(network(name), defaults))
    return {"id": job.id}


router.include_router(_page)
