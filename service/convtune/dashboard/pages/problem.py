"""One problem on one device, with every candidate."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

from fastapi import APIRouter, Request, Response

from convkernels.errors import InvalidProblem, Refusal
from convkernels.floor import floor_us, layer_family
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.target import Target
from convkernels.vocabulary import OPS, Layout
from convtune.api.chooser import Chooser
from convtune.api.service import Service
from convtune.dashboard.downloads import download
from convtune.dashboard.formats import duration, hue, size
from convtune.dashboard.rendering import PageRoute, asked, render
from convtune.dashboard.standings import Standing, standings
from convtune.schemas import requests, responses
from convtune.store import Platform, Store
from convtune.store.reports import Winner

router = APIRouter(route_class=PageRoute)

_MEASURES = ("status", "time_us", "spread_us", "host_us", "workspace_bytes", "error", "baseline")
_WORST_FIRST = ("wrong", "failed", "timeout", "unavailable", "skipped")


class Question(requests.Request):
    key: str
    device: requests.DeviceId | None = None
    job: requests.Note | None = None
    """A tuning of this problem, to follow."""


class Dossier(NamedTuple):
    problem: Problem
    form: Form
    target: Target
    answer: responses.Answer | None
    refusal: str | None
    standings: list[Standing]


class Sibling(NamedTuple):
    device: str
    problem: Problem
    winner: Winner | None


@router.get("/ui/problem")
def problem(request: Request) -> Response:
    store, question = Service.of(request).store, asked(request, Question)
    platforms = store.fleet.platforms()
    known = _dossier(store, platforms, question)
    floor, versions = floor_us(known.form, known.target), known.target.versions
    timed = [one for one in known.standings if one.result.time_us]
    baselines = (s.result for s in timed if s.result.baseline and s.result.runs_with(versions))
    return render(
        request,
        "problem",
        **known._asdict(),
        layer_family=layer_family(known.problem),
        floor_us=floor,
        baseline=next(baselines, None),
        timed=timed,
        untimed={
            status: [one for one in known.standings if one.result.status == status]
            for status in _WORST_FIRST
        },
        chart=_chart(timed, floor),
        pin=store.reports.pin(known.target.id, known.form.key),
        ops=_variations(known.problem, "op", OPS),
        siblings=_siblings(store, platforms, known.problem),
        job=store.jobs.get(question.job) if question.job else None,
    )


@router.get("/ui/problem.csv")
def problem_file(request: Request) -> Response:
    store = Service.of(request).store
    known = _dossier(store, store.fleet.platforms(), asked(request, Question))
    columns = ["algorithm", *_MEASURES, "attributes", "frontier", "verdict"]
    return download("candidates", columns, map(_row, known.standings))


def _row(one: Standing) -> list[object]:
    measures = (getattr(one.result, name) for name in _MEASURES)
    attributes = " ".join(sorted(one.result.attributes))
    return [str(one.result.algorithm), *measures, attributes, one.frontier, one.verdict]


def _dossier(store: Store, platforms: Sequence[Platform], question: Question) -> Dossier:
    problem = Problem.from_key(question.key)
    device = question.device or next((platform.device for platform in platforms), None)
    bans, form = store.rules.bans(device), Form.of(problem)
    chooser = Chooser(store, platforms, bans, requests.Wishes(device=device))
    answer = refusal = None
    try:
        answer = chooser.answer(problem)
    except (Refusal, InvalidProblem) as error:
        refusal = str(error)
    ranked = standings(store.results.of(chooser.device, form.key), answer, bans, chooser.versions)
    return Dossier(problem, form, chooser.target, answer, refusal, ranked)


def _variations(problem: Problem, field: str, values: Sequence[str]) -> list[Problem]:
    """Those that are valid."""
    found = []
    for value in values:
        with suppress(InvalidProblem):
            found.append(problem.replace(**{field: value}))
    return found


def _siblings(store: Store, platforms: Sequence[Platform], problem: Problem) -> list[Sibling]:
    forms = {one: Form.of(one).key for one in _variations(problem, "layout", get_args(Layout))}
    winners = store.reports.winners(list(forms.values()))
    return [
        Sibling(device, one, winners.get((device, form)))
        for device in sorted({platform.device for platform in platforms})
        for one, form in forms.items()
    ]


def _chart(timed: Sequence[Standing], floor: float) -> dict[str, object]:
    points = [
        {"family": result.algorithm.name, "hue": hue(result.algorithm.name)}
        | {"workspace_bytes": result.workspace_bytes or 0, "time_us": result.time_us}
        | {"frontier": one.frontier, "baseline": result.baseline, "name": str(result.algorithm)}
        | {"note": f"{duration(result.time_us)}, {size(result.workspace_bytes)}: {one.verdict}"}
        for one in timed
        for result in [one.result]
    ]
    return {"kind": "tradeoff", "floor_us": floor, "points": points}
