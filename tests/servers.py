"""Real `convtune serve` processes, each on a free port with a database of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parent.parent
DEADLINE_S = 240


def wait_for(condition, deadline_s=DEADLINE_S):
    """The first true value of `condition()`."""
    end = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < end, f"{condition} was not met within {deadline_s} s"
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(**settings):
    """Ours, with `settings` as its only CONVTUNE_* variables, and the tests importable."""
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("CONVTUNE_")}
    return {
        **inherited,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        **{f"CONVTUNE_{name.upper()}": str(value) for name, value in settings.items()},
    }


@dataclass
class Server:
    url: str
    database: str
    process: subprocess.Popen
    log: Path
    http: httpx.Client
    """Sends the server's token, if it has one."""

    def get(self, path, **query):
        """The JSON of a call that must succeed."""
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def tune(self, body, **query):
        """Tune a problem, a list of them or a workload, and return the job, which must be done."""
        body = {"problems": body} if isinstance(body, list) else body
        response = self.http.post("/tune", json=body, params={"wait": DEADLINE_S, **query})
        assert response.status_code == 200, response.text
        assert response.json()["status"] == "done", response.text
        return response.json()

    def answers(self, path, holds=bool):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            response = self.http.get(path)
            return response.status_code == 200 and holds(response.json())
        return False


@contextmanager
def serve(folder, *arguments, port=None, database=None, **settings):
    """A server that is ready, with a live worker unless `--no-worker` is among the arguments."""
    folder.mkdir(parents=True, exist_ok=True)
    port = port or free_port()
    database = database or f"sqlite:///{folder / 'convtune.db'}"
    url, log = f"http://127.0.0.1:{port}", folder / f"serve-{port}.log"
    command = [sys.executable, "-m", "convtune", "serve", "--port", str(port)]
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*command, "--database", database, *arguments],
            env=environment(**settings),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    headers = {"Authorization": f"Bearer {settings['token']}"} if "token" in settings else {}
    http = httpx.Client(base_url=url, headers=headers, timeout=DEADLINE_S + 30, trust_env=False)
    server = Server(url, database, process, log, http)
    try:
        wait_for(lambda: server.answers("/readyz"))
        if "--no-worker" not in arguments:
            wait_for(lambda: server.answers("/workers", _any_alive))
        yield server
    finally:
        http.close()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _any_alive(listing):
    return any(worker["alive"] for worker in listing["workers"])


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by many tests: each uses shapes of its own, and removes the bans that it sets."""
    with serve(tmp_path_factory.mktemp("server")) as running:
        yield running
