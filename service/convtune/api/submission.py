"""From a workload to a job. A workload that fails a check changes nothing."""

from collections.abc import Callable

from anyio import to_thread

from convkernels.errors import InvalidProblem
from convkernels.form import Form
from convkernels.vocabulary import PLAIN_LAYOUTS
from convtune.api.checks import check_fits
from convtune.api.service import Service
from convtune.schemas.requests import TuneOptions
from convtune.store import Entry, Job, pick_platform
from convtune.workloads import Defaults, Workload

Reader = Callable[[Defaults], Workload]


async def submit(service: Service, options: TuneOptions, read: Reader) -> Job:
    """With `layout=any`, each problem is tuned in both plain layouts."""
    return await to_thread.run_sync(_submit, service, options, read)


def _submit(service: Service, options: TuneOptions, read: Reader) -> Job:
    # Not from the snapshot: a worker's silence changes no row, yet decides where work should go.
    platform = pick_platform(service.store.fleet.platforms(), options.device, options.versions)
    workload = read(options.for_workload())
    entries = [Entry(entry.problem, entry.name, entry.count) for entry in workload.entries]
    layouts = PLAIN_LAYOUTS if options.layout == "any" else ()
    if (total := len(entries) * (len(layouts) or 1)) > (most := service.settings.max_problems):
        raise InvalidProblem("problems", f"are {total:,}; a request may hold {most:,}")
    if layouts:
        entries = [
            entry._replace(problem=entry.problem.replace(layout=layout))
            for entry in entries
            for layout in layouts
        ]
    for entry in entries:
        check_fits(entry.problem, Form.of(entry.problem), platform.target)
    return service.store.jobs.submit(
        platform,
        entries,
        name=workload.name,
        versions=options.versions,
        effort=options.effort,
        force=options.force,
        priority=options.priority,
    )
