"""The fleet, its queue, and which algorithm families win."""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from convkernels.target import Target
from convtune.api.service import Service
from convtune.dashboard.formats import hue, ratio
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.schemas import requests
from convtune.store import Job, Platform, Store, Worker, devices_of, pick_platform
from convtune.store.reports import Wins

router = APIRouter(route_class=PageRoute)

_JOBS = 6


class Choice(requests.Request):
    device: requests.DeviceId | None = None


class Device(NamedTuple):
    target: Target
    workers: int
    tasks: int


class Share(NamedTuple):
    problems: int
    compared: int
    gain: float | None
    """The geometric mean over cuDNN's first choice."""

    @classmethod
    def of(cls, wins: Sequence[Wins]) -> "Share":
        compared = sum(one.compared for one in wins)
        gain = exp(sum(one.log_gain for one in wins) / compared) if compared else None
        return cls(sum(one.problems for one in wins), compared, gain)


@router.get("/")
def overview(request: Request) -> Response:
    store, device = Service.of(request).store, asked(request, Choice).device
    platforms = store.fleet.platforms()
    if platforms:
        device = pick_platform(platforms, device or platforms[0].device).device
    wins = store.reports.wins(device) if device else []
    families, layer_families = _shares(wins, "family"), _shares(wins, "layer_family")
    jobs = _jobs(store)
    return render(
        request,
        "overview",
        device=device,
        devices=_devices(store, platforms),
        workers=_workers(store),
        jobs=jobs,
        untouched=not (wins or jobs or store.listing.page(limit=1).problems),
        overall=Share.of(wins),
        families=families,
        chart=_chart(wins, list(families), layer_families),
    )


@router.get("/ui/workers")
def workers(request: Request) -> Response:
    return render(request, "workers", workers=_workers(Service.of(request).store))


def _devices(store: Store, platforms: Sequence[Platform]) -> list[Device]:
    tasks = store.jobs.queue_lengths()
    return [Device(p.target, p.live_workers, tasks.get(p.device, 0)) for p in devices_of(platforms)]


def _workers(store: Store) -> list[Worker]:
    """Those that need attention first."""
    return sorted(store.fleet.workers(), key=lambda worker: worker.alive)


def _jobs(store: Store) -> list[Job]:
    """The unfinished ones, however old, and then the latest."""
    found = map(store.jobs.get, store.reports.unfinished_jobs(_JOBS))
    jobs = {job.id: job for job in (*found, *store.jobs.recent(_JOBS)) if job}
    return list(jobs.values())[:_JOBS]


def _shares(wins: Sequence[Wins], by: str) -> dict[str, Share]:
    names = sorted({getattr(one, by) for one in wins})
    shares = {name: Share.of([one for one in wins if getattr(one, by) == name]) for name in names}
    return dict(sorted(shares.items(), key=lambda item: -item[1].problems))


def _chart(
    wins: Sequence[Wins], families: Sequence[str], layer_families: dict[str, Share]
) -> dict[str, object]:
    counts = {(one.layer_family, one.family): one.problems for one in wins}
    return {
        "kind": "wins",
        "labels": list(layer_families),
        "notes": [ratio(share.gain) if share.gain else "" for share in layer_families.values()],
        "series": [
            {"label": family, "hue": hue(family)}
            | {"data": [counts.get((layers, family)) for layers in layer_families]}
            for family in families
        ],
    }
