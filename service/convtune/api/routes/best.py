"""`/best` and `/results`."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, get_args

from anyio import to_thread
from fastapi import APIRouter, Request, Response

from convkernels.errors import InvalidProblem
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Result, Status
from convtune.api import errors
from convtune.api.cache import Worked
from convtune.api.chooser import Chooser
from convtune.api.openapi import PROBLEMS_BODY, takes
from convtune.api.reading import (
    parse_json,
    problem_query,
    query_of,
    read_body,
    read_query,
    take_any_layout,
)
from convtune.api.service import Service
from convtune.schemas import requests, responses
from convtune.workloads import Defaults, Layer, expand
from convtune.workloads.model import MAX_LAYERS

router = APIRouter(tags=["choosing"])

Question = tuple[Problem, bool]


@router.get("/best", response_model=responses.Answer, openapi_extra=takes(Problem, requests.Wishes))
async def best(request: Request) -> Response:
    """The fastest algorithm that meets the constraints. `layout=any` also picks the layout."""
    service, query = Service.of(request), query_of(request)
    any_layout = take_any_layout(query)
    problem, wishes = problem_query(requests.Wishes, query)

    async def work() -> Worked:
        chooser = await service.chooser(wishes)
        answer = await to_thread.run_sync(lambda: chooser.answer(problem, any_layout=any_layout))
        return Worked(answer.model_dump_json().encode(), chooser.forms)

    content = await service.cache.answer(request.scope["query_string"], work)
    return Response(content, media_type="application/json")


@router.post(
    "/best",
    response_model=responses.Answers,
    openapi_extra=takes(requests.BestOptions, body=PROBLEMS_BODY),
)
async def best_of_many(request: Request) -> Response:
    """For each problem, in order, what `GET /best` gives: an answer or an error."""
    service, options = Service.of(request), read_query(request, requests.BestOptions)
    body = await read_body(request, service.settings.max_body_bytes)

    async def work() -> Worked:
        chooser = await service.chooser(options)
        content = await to_thread.run_sync(_answers, chooser, body, options)
        return Worked(content, None if chooser.ran_out_of_time else chooser.forms)

    question = request.scope["query_string"], sha256(body).digest()
    return Response(await service.cache.answer(question, work), media_type="application/json")


def _answers(chooser: Chooser, body: bytes, options: requests.Defaults) -> bytes:
    questions = list(_questions(parse_json(body), options.for_workload(), options.layout == "any"))
    found = iter(chooser.outcomes([q for q in questions if not isinstance(q, InvalidProblem)]))
    outcomes = (q if isinstance(q, InvalidProblem) else next(found) for q in questions)
    told = (errors.document(o) if isinstance(o, Exception) else o for o in outcomes)
    return f'{{"answers":[{",".join(one.model_dump_json() for one in told)}]}}'.encode()


def _questions(
    body: Any, defaults: Defaults, any_layout: bool
) -> Iterator[Question | InvalidProblem]:
    """In a plain list a bad problem spoils only its own outcome."""
    listed = body["problems"] if isinstance(body, Mapping) and list(body) == ["problems"] else None
    if not isinstance(listed, list) or len(listed) > MAX_LAYERS:
        yield from ((problem, any_layout) for problem in expand(body, defaults).problems)
        return
    given = defaults.model_dump(exclude_none=True)
    for fields in listed:
        either = (isinstance(fields, dict) and take_any_layout(fields)) or any_layout
        try:
            yield from ((problem, either) for problem in Layer.parse(fields, given).problems)
        except InvalidProblem as error:
            yield error


@router.get("/results", openapi_extra=takes(Problem, requests.Where))
async def results(request: Request) -> responses.Results:
    """Every candidate that was tried, fastest first, with the reason of each that has no time."""
    service = Service.of(request)
    problem, where = problem_query(requests.Where, query_of(request))
    chooser = await service.chooser(requests.Wishes(**dict(where)))
    stored = await to_thread.run_sync(
        service.store.results.of, chooser.device, Form.of(problem).key
    )
    current = sorted((r for r in stored if r.runs_with(chooser.versions)), key=_place)
    return responses.Results(
        key=problem.key, problem=problem, device=chooser.device, results=current
    )


def _place(result: Result) -> tuple[bool, float, int, str]:
    status = get_args(Status).index(result.status)
    return result.status != "ok", result.time_us or 0, status, str(result.algorithm)
