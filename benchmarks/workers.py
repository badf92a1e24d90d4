"""What the queue costs a task, and how soon a dead worker's task is taken over.

    python benchmarks/workers.py [DATABASE_URL]

Starts two `convtune worker` on the CPU with default settings, one after the other. Without a URL
it uses a temporary SQLite file; a database that is named must be empty.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from convkernels.problem import Problem
from convtune.settings import Settings
from convtune.store import Entry, Store
from convtune.store.tickets import WINDOW

TASKS = 100


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.1)


@contextmanager
def node(store: Store, database: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    before = len(store.fleet.live_worker_ids())
    settings = {"CONVTUNE_WORKER_DEVICE": "cpu", "CONVTUNE_DATABASE": database}
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "convtune", "worker"],
            env=os.environ | settings | {"OPENBLAS_NUM_THREADS": "1"},
            stderr=output,
            start_new_session=True,
        )
    try:
        until(lambda: process.poll() is not None or len(store.fleet.live_worker_ids()) > before)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report_gaps(store: Store, log: Path) -> None:
    """The time from the end of one tuning to the start of the next."""
    problems = (Problem(input=(2, 8, 16, 16 + n), filter=(8, 8, 3, 3)) for n in range(TASKS))
    store.jobs.submit(store.fleet.platforms()[0], [*map(Entry, problems)], effort="fast")
    until(lambda: log.read_text().count('"task done"') == TASKS)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    done = [line for line in lines if line["event"] == "task done"]
    done.sort(key=lambda line: line["began"])
    gaps_ms = [1e3 * (b["began"] - a["began"] - a["seconds"]) for a, b in pairwise(done)]
    print(f"a task: {1e3 * median(line['seconds'] for line in done):.0f} ms")
    print(f"between two tasks, under a backlog: {median(gaps_ms[: -WINDOW - 1]):.1f} ms")
    print(f"between the last {WINDOW} tasks: {median(gaps_ms[-WINDOW + 1 :]):.1f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        database = sys.argv[1] if sys.argv[1:] else f"{folder}/benchmark.db"
        store, log = Store(Settings(database=database)), Path(folder, "log")
        with node(store, database, log) as first:
            report_gaps(store, log)
            slow = Problem(input=(16, 64, 56, 56), filter=(64, 64, 3, 3))
            store.jobs.submit(store.fleet.platforms()[0], [Entry(slow)])
            until(lambda: store.fleet.workers()[0].problem)
            victim = store.fleet.workers()[0].id
            os.killpg(first.pid, signal.SIGKILL)
            killed = time.monotonic()
            with node(store, database, log):
                until(lambda: any(w.problem and w.id != victim for w in store.fleet.workers()))
                print(f"from SIGKILL to takeover: {time.monotonic() - killed:.1f} s")


if __name__ == "__main__":
    main()
