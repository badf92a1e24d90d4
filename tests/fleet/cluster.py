"""Front ends and nodes as real processes on one database, tuning with the scripted plugin."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from convtune.settings import Settings
from convtune.store import Store
from tests.servers import DEADLINE_S, environment, serve, wait_for


def problem(batch):
    return {"input": [batch, 1, 3], "filter": [1, 1, 2]}


def key(batch):
    return f"fwd.f32.nchw.i{batch}x1x3.f1x1x2"


def submit(front, *batches, **query):
    response = front.http.post("/tune", json={"problems": [*map(problem, batches)]}, params=query)
    assert response.status_code in (200, 202), response.text
    return response.json()


def finished(front, job):
    return front.get(f"/jobs/{job['id']}", wait=DEADLINE_S)


def run(front, batch, **fields):
    """Each sample's output should be [210, 320]."""
    tensors = {"input": [[[1, 2, 3]]] * batch, "filter": [[[10, 100]]]}
    return front.http.post("/run", json={"problem": problem(batch), "tensors": tensors, **fields})


def children(pid):
    """The processes that multiprocessing started for `pid`, without its resource tracker."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int(_status(folder.name)[1])
            if parent == pid and b"spawn_main" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def has_ended(pid):
    try:
        return _status(pid)[0] == "Z"
    except OSError:
        return True


def is_stopped(pid):
    return _status(pid)[0] == "T"


def _status(pid):
    """A process's state, its parent's id, and more."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


class Cluster(ExitStack):
    def __init__(self, folder, database, **settings):
        super().__init__()
        self.folder, self.database = folder, database
        self.settings = {"plugins": "tests.fleet.scripted", "script": folder, "heartbeat_s": 0.2}
        self.settings |= {"worker_device": "cpu", **settings}
        self.store = self.enter_context(closing(Store(Settings(database=database))))
        (folder / "tuned").touch()

    def front(self, *arguments):
        front = serve(self.folder, *arguments, database=self.database, **self.settings)
        return self.enter_context(front)

    def node(self, **settings):
        """Starts `convtune worker`, and does not wait for it."""
        with (self.folder / "nodes.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "convtune", "worker", "--database", self.database],
                env=environment(**self.settings | settings),
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.kill, process)
        return process

    def worker_of(self, node):
        """Waits until the node has a live worker."""

        def find():
            assert node.poll() is None, self.logs()
            live = [worker for worker in self.store.fleet.workers() if worker.alive]
            return next((worker for worker in live if worker.pid in children(node.pid)), None)

        return wait_for(find)

    def kill(self, node):
        """As if the machine had lost power."""
        if node.poll() is None:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()

    def script(self, word, batch):
        file = self.folder / f"{word}-{batch}"
        file.touch()
        return file

    def tunings(self, *batches):
        """(batch, the worker's pid) for each tuning of these batches that has started, in order."""
        lines = (self.folder / "tuned").read_text().splitlines()
        pairs = [tuple(map(int, line.split())) for line in lines]
        return [pair for pair in pairs if pair[0] in batches]

    def logs(self):
        return "".join(file.read_text() for file in self.folder.glob("*.log"))
