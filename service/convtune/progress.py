"""A job's progress, on standard error."""

import sys
from typing import TYPE_CHECKING

from convtune.terminal import note, printable, progress

if TYPE_CHECKING:
    from convtune.client import Client
    from convtune.schemas.responses import Job


def follow(client: "Client", job: "Job", subject: str, timeout_s: float | None = None) -> "Job":
    """Wait as `Client.wait` does. A terminal gets a bar, and a log a line for each tenth."""
    if job.finished:
        return job
    title = f"Tuning {subject} on {job.device}"
    told: set[str] = set()

    def show(job: "Job") -> None:
        finished = job.done + job.failed
        bar.update(task, completed=finished)
        tenth = "" if sys.stderr.isatty() else str(10 * finished // job.total)
        for event, line in ((job.detail, job.detail), (tenth, f"{title}: {finished}/{job.total}")):
            if event and line and event not in told:
                told.add(event)
                note(line)

    with progress() as bar:
        task = bar.add_task(printable(title), total=job.total)
        return client.wait(job, timeout_s, show)
