"""`convtune best` and `convtune results`."""

from typing import TYPE_CHECKING

import typer

from convtune.cli.options import Service, Where, Wishes
from convtune.cli.shapes import Key, Shape, Source, is_key
from convtune.terminal import (
    counted,
    duration,
    error_ratio,
    note,
    print_json,
    print_table,
    say,
    size,
)

if TYPE_CHECKING:
    from convkernels.errors import ConvtuneError
    from convtune.schemas.responses import Answer
    from convtune.workloads import Entry

    Outcomes = list[tuple[Entry, Answer | ConvtuneError]]


def best(*, source: Source = None, shape: Shape, wishes: Wishes, service: Service) -> None:
    """Name the fastest algorithm for a problem, or for each problem of a workload.

    --layout any picks the faster of the layouts that were tuned.

    Examples:
      convtune best --input 8x64x56x56 --filter 64x64x3x3 --padding 1
      convtune best fwd.f32.nchw.i8x64x56x56.f64x64x3x3.p1 --workspace-limit 0
      convtune best resnet50 --dtype bf16 --layout nhwc --require reproducible
    """
    shape, any_layout = shape.without_any_layout()
    workload = shape.workload(source)
    problems = workload.problems
    with service.client() as client:
        if len(problems) == 1 and (source is None or is_key(source)):
            answer = client.best(problems[0], any_layout=any_layout, **wishes.keywords())
            (print_json if service.json else _show_answer)(answer)
            return
        answers = client.best_many(problems, any_layout=any_layout, **wishes.keywords())
    outcomes = list(zip(workload.entries, answers, strict=True))
    (_dump_outcomes if service.json else _show_outcomes)(outcomes)
    if refused := sum(isinstance(answer, Exception) for answer in answers):
        note(f"error: no answer for {counted(refused, 'problem')}")
        raise typer.Exit(1)


def _show_answer(answer: "Answer") -> None:
    facts = {
        "problem": answer.key,
        "device": answer.device,
        "algorithm": answer.algorithm,
        "source": answer.source,
        "time": duration(answer.time_us),
        "workspace": size(answer.workspace_bytes),
        "error": error_ratio(answer.error),
        "attributes": ", ".join(sorted(answer.attributes)),
    }
    print_table(("", ""), [fact for fact in facts.items() if fact[1]])
    if answer.source == "heuristic":
        note(f"This is a guess. To measure: convtune tune {answer.key}")


def _dump_outcomes(outcomes: "Outcomes") -> None:
    answers = [
        {
            "key": entry.problem.key,
            "code": getattr(answer, "code", "invalid_problem"),
            "detail": str(answer),
            "minimum_workspace_bytes": getattr(answer, "minimum_workspace_bytes", None),
        }
        if isinstance(answer, Exception)
        else answer
        for entry, answer in outcomes
    ]
    print_json({"answers": answers})


def _show_outcomes(outcomes: "Outcomes") -> None:
    rows: list[tuple[object, ...]] = []
    times_us = []
    for entry, answer in outcomes:
        if isinstance(answer, Exception):
            rows.append((entry.name, entry.problem.key, entry.count, None, None, answer))
            continue
        named = f"{answer.algorithm}{'' if answer.source == 'measured' else f' ({answer.source})'}"
        figures = duration(answer.time_us), size(answer.workspace_bytes)
        rows.append((entry.name, answer.key, entry.count, *figures, named))
        if answer.time_us is not None:
            times_us.append(answer.time_us * entry.count)
    columns = ("layer", "problem", ">count", ">time", ">workspace", "algorithm")
    print_table(columns, rows)
    total = f", {duration(sum(times_us))} in all, weighted by count" if times_us else ""
    say(f"{len(times_us)} of {counted(len(rows), 'problem')} measured{total}")


def results(*, key: Key = None, shape: Shape, where: Where, service: Service) -> None:
    """List every algorithm that was tried on a problem, fastest first.

    Examples:
      convtune results --input 8x64x56x56 --filter 64x64x3x3 --padding 1
      convtune results fwd.f32.nchw.i8x64x56x56.f64x64x3x3.p1 --json
    """
    problem = shape.problem(key)
    with service.client() as client:
        listing = client.results(problem, **where.keywords())
    if service.json:
        print_json(listing)
    elif not listing.results:
        note(
            f"Nothing is measured on {listing.device} yet. To measure: convtune tune {listing.key}"
        )
    else:
        say(f"{listing.key} on {listing.device}")
        rows = [
            (
                result.algorithm,
                result.status,
                duration(result.time_us),
                size(result.workspace_bytes),
                error_ratio(result.error),
                result.reason or ", ".join(sorted(result.attributes)),
            )
            for result in listing.results
        ]
        columns = ("algorithm", "status", ">time", ">workspace", ">error", "attributes or reason")
        print_table(columns, rows)
