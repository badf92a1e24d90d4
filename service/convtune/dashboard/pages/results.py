"""The tuned problems: searched, filtered, sorted and paged by the URL's query."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Request, Response
from pydantic import Field

from convkernels.algorithms.registry import FAMILIES
from convkernels.vocabulary import OPS, SPELLINGS, Dtype, Layout, Op, spelled
from convtune.api.routes.listings import ProblemFilter
from convtune.api.service import Service
from convtune.dashboard.downloads import download
from convtune.dashboard.formats import TIMES, utc
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.schemas import requests
from convtune.store import Sort, Store

router = APIRouter(route_class=PageRoute)

DTYPES = [dtype for dtype in get_args(Dtype) if dtype != "int32"]
LAYER_FAMILIES = (
    *(f"{kind} {rank}D" for kind in ("dense", "depthwise") for rank in (1, 2, 3)),
    *("few input channels", "few output channels", "grouped", "inner product", "pointwise"),
    "transposed",
)
_COLUMNS = (
    *("key", "device", "op", "dtype", "layout", "layer_family", "algorithm", "time_us"),
    *("workspace_bytes", "baseline_us", "gain", "over_floor"),
)
_DOWNLOAD_PAGE = 2000
_KEY_PARTS = ((spelled(Op), "{}."), (spelled(Dtype), ".{}."), (spelled(Layout), ".{}."))


class Filter(ProblemFilter):
    layer_family: requests.Note | None = None
    sort: Sort = "tuned_at"
    descending: bool = True
    limit: Annotated[int, Field(ge=1, le=1000)] = 50

    def arguments(self) -> dict[str, Any]:
        """For Listing.page."""
        words = self.search.replace(TIMES, "x").replace("\N{ASTERISK OPERATOR}", " ").split()
        return dict(self) | {"search": " ".join(map(_as_in_keys, words))}


@router.get("/ui/results")
def results(request: Request) -> Response:
    store, wanted = Service.of(request).store, asked(request, Filter)
    page = partial(store.listing.page, **wanted.arguments())
    devices = sorted({platform.device for platform in store.fleet.platforms()})
    choices = {
        **({"device": devices} if len(devices) > 1 or wanted.device else {}),
        "op": OPS,
        "dtype": DTYPES,
        "layout": get_args(Layout),
        "layer_family": LAYER_FAMILIES,
        "family": sorted(FAMILIES),
    }
    return render(
        request,
        "results",
        wanted=wanted,
        choices=choices,
        page=page(),
        # A page's length backwards from this page's start lies the start of the one before.
        previous=page(descending=not wanted.descending).next if wanted.after else None,
    )


@router.get("/ui/results.csv")
def results_file(request: Request) -> Response:
    arguments = asked(request, Filter).arguments() | {"limit": _DOWNLOAD_PAGE, "after": None}
    rows = _rows(Service.of(request).store, arguments)
    return download("results", [*_COLUMNS, "tuned_at"], rows)


def _rows(store: Store, arguments: dict[str, Any]) -> Iterator[list[object]]:
    while True:
        listed, arguments["after"] = store.listing.page(**arguments)
        for row in listed:
            yield [*(getattr(row, name) for name in _COLUMNS), utc(row.tuned_at)]
        if not arguments["after"]:
            return


def _as_in_keys(word: str) -> str:
    """`half` becomes `.f16.`, which finds no `bf16`."""
    for read, part in _KEY_PARTS:
        with suppress(ValueError):
            return part.format(SPELLINGS[read(word)][0])
    return word
