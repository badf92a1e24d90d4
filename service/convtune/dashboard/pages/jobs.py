"""The jobs, and one job as a workload: its time by layer and op."""

from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from convkernels import key as keys
from convkernels.vocabulary import OPS, AnyLayout
from convtune.api.errors import not_found
from convtune.api.service import Service
from convtune.dashboard.breakdown import Layer, Total, by_family, by_layout, layers, op_of
from convtune.dashboard.downloads import download
from convtune.dashboard.formats import TIMES, ratio
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.schemas import requests
from convtune.store import Job, Store

router = APIRouter(route_class=PageRoute)

_JOBS_A_PAGE, _LAYERS_A_PAGE, _CHARTED_LAYERS = 50, 100, 12
_COLUMNS = ("repeats", "status", "algorithm", "time_us", "baseline_us", "over_floor", "reason")


class View(requests.Request):
    layout: AnyLayout = "channels_first"
    sort: Literal["layer", "time"] = "layer"
    page: Annotated[int, Field(ge=1)] = 1


@router.get("/ui/jobs")
def jobs(request: Request) -> Response:
    after = asked(request, requests.Paging).after
    found = Service.of(request).store.jobs.recent(_JOBS_A_PAGE + 1, after)
    page = found[:_JOBS_A_PAGE]
    older = page[-1].id if len(found) > len(page) else None
    return render(request, "jobs", jobs=page, after=after, older=older)


@router.get("/ui/jobs/{id}/layers.csv")
def job_file(request: Request, id: str) -> Response:
    store = Service.of(request).store
    name = _job(store, id).name
    rows = (
        [name, line.layer, line.key, op_of(line), *(getattr(line, one) for one in _COLUMNS)]
        for line in store.reports.lines(id)
    )
    return download("layers", ["workload", "layer", "key", "op", "count", *_COLUMNS[1:]], rows)


@router.get("/ui/jobs/{id}")
def job(request: Request, id: str) -> Response:
    store, view = Service.of(request).store, asked(request, View)
    found, everything = _job(store, id), store.reports.lines(id)
    halves = by_layout(everything)
    lines = halves.get(view.layout, everything)
    in_order = layers(lines)
    by_time = sorted(in_order, key=lambda layer: -layer.time_us)
    by_op = {op: [layer.ops[op] for layer in in_order if op in layer.ops] for op in OPS}
    ops = {op: Total.of(own) for op, own in by_op.items() if own}
    listed, end = by_time if view.sort == "time" else in_order, view.page * _LAYERS_A_PAGE
    return render(
        request,
        "job",
        job=found,
        view=view,
        layouts={layout: Total.of(half) for layout, half in halves.items()},
        total=Total.of(lines),
        ops=ops,
        families=by_family(lines),
        layer_count=len(listed),
        layers=listed[end - _LAYERS_A_PAGE : end],
        more=end < len(listed),
        chart=_chart([layer for layer in by_time[:_CHARTED_LAYERS] if layer.time_us], list(ops)),
    )


def _job(store: Store, id: str) -> Job:
    if (found := store.jobs.get(id)) is None:
        raise not_found("job", id)
    return found


def _chart(charted: Sequence[Layer], ops: Sequence[str]) -> dict[str, object]:
    def label(layer: Layer) -> str:
        weights = str(keys.read(layer.first.key)["filter"]).replace("x", TIMES)
        return f"#{layer.number} {layer.first.layer or weights}"

    # A bar for only some of a layer's ops would stand beside ours for all of them.
    totals = [t if t.compared == t.tuned else Total.of([]) for t in (c.total for c in charted)]
    return {
        "kind": "layers",
        "labels": [label(layer) for layer in charted],
        "notes": [ratio(total.gain) if total.gain else "" for total in totals],
        "baseline": [total.baseline_us for total in totals],
        "series": [
            {"label": op, "hue": f"hue-{op}"}
            | {
                "data": [
                    Total.of([one.ops[op]] if op in one.ops else []).time_us for one in charted
                ]
            }
            for op in ops
        ],
    }
