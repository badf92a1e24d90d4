"""`convtune tune`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from convtune.cli.options import Service, Where, given
from convtune.cli.shapes import SOURCE_HELP, Shape
from convtune.progress import follow
from convtune.terminal import counted, note, print_json, print_table, say

if TYPE_CHECKING:
    from convtune.schemas.responses import Job
    from convtune.workloads import Workload

INTERRUPTED = 130


@dataclass(frozen=True)
class Search:
    effort: Annotated[
        Literal["full", "fast"], typer.Option(help="fast skips the unlikely candidates.")
    ] = "full"
    force: Annotated[bool, typer.Option("--force", help="Measure again what is known.")] = False
    priority: Annotated[int | None, typer.Option(metavar="N", help="Lower runs first.")] = None


def tune(
    *,
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the problems that were read.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Follow the job. Ctrl-C then cancels it.")] = True,
    search: Search,
    shape: Shape,
    where: Where,
    service: Service,
) -> None:
    """Measure every algorithm on some problems, and remember the results.

    --dtype, --layout, --compute and --op fill in what a file leaves out.
    --layout any tunes both plain layouts.

    Examples:
      convtune tune --input 8x64x56x56 --filter 64x64x3x3 --padding 1 --op all
      convtune tune resnet50 --dtype bf16 --layout nhwc
      convtune tune model.onnx --batch 32 --dry-run
    """
    shape, any_layout = shape.without_any_layout()
    options = given(search) | given(where)
    if any_layout:
        options["layout"] = "any"
    workloads = [shape.workload(source) for source in sources or ()] or [shape.workload(None)]
    if dry_run:
        _list_problems(workloads, service.json)
        return
    with service.client() as client:
        jobs = []
        try:
            for workload in workloads:
                jobs.append(client.tune(workload, **options))
            if wait:
                jobs = [
                    follow(client, job, workload.name or counted(job.total, "problem"))
                    for workload, job in zip(workloads, jobs, strict=True)
                ]
        except KeyboardInterrupt:
            for job in jobs:
                client.cancel(job)
            note("cancelled; what was measured so far is kept")
            raise typer.Exit(INTERRUPTED) from None
    for workload, job in zip(workloads, jobs, strict=True):
        _report(workload, job, service.json)
    if any(job.failed or job.status in ("failed", "cancelled") for job in jobs):
        raise typer.Exit(1)


def _list_problems(workloads: "list[Workload]", as_json: bool) -> None:
    entries = [entry for workload in workloads for entry in workload.entries]
    if as_json:
        print_json({"problems": [entry.problem for entry in entries]})
        return
    rows = [(entry.layer, entry.name, entry.count, entry.problem.key) for entry in entries]
    print_table((">layer", "name", ">count", "problem"), rows)
    note(f"{counted(len(rows), 'problem')} read, nothing submitted")


def _report(workload: "Workload", job: "Job", as_json: bool) -> None:
    for failure in job.failures:
        note(f"failed: {failure.key}: {failure.reason}")
    if as_json:
        print_json(job)
        return
    failed = f", {job.failed} failed" if job.failed else ""
    say(
        f"{workload.name or 'job'} {job.status}: {job.done} of {counted(job.total, 'problem')} "
        f"tuned on {job.device}{failed} (job {job.id})"
    )
