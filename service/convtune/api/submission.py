"""From a workload to a job. A workload that fails a check changes nothing."""

from convkernels.errors import InvalidProblem
from convkernels.form import Form
from convkernels.vocabulary import PLAIN_LAYOUTS
from convtune.api.chooser import check_fits
from convtune.api.service import Service
from convtune.schemas import TuneOptions
from convtune.store import DEFAULT_PRIORITY, Entry, Job, Platform
from convtune.workloads import Workload


def submit(service: Service, platform: Platform, workload: Workload, options: TuneOptions) -> Job:
    """With `layout=any`, each problem is tuned in both plain layouts."""
    entries = [Entry(entry.problem, entry.name, entry.count) for entry in workload.entries]
    if options.layout == "any":
        entries = [
            entry._replace(problem=entry.problem.replace(layout=layout))
            for entry in entries
            for layout in PLAIN_LAYOUTS
        ]
    if len(entries) > (most := service.settings.max_problems):
        raise InvalidProblem("problems", f"are {len(entries):,}; a request may hold {most:,}")
    for entry in entries:
        check_fits(entry.problem, Form.of(entry.problem), platform.target)
    return service.store.jobs.submit(
        platform,
        entries,
        name=workload.name,
        versions=options.versions,
        effort=options.effort,
        force=options.force,
        priority=DEFAULT_PRIORITY if options.priority is None else options.priority,
    )
