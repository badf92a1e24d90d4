"""A `convtune serve` that lasts as long as one tuning."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_urlsafe
from tempfile import TemporaryDirectory

from convtune.client import Client
from convtune.connection import ServiceError

START_TIMEOUT_S = 300


@contextmanager
def own_server(database: str | None, meanwhile: Callable[[], object] = object) -> Iterator[Client]:
    """A client of a new service with one worker, on the first visible GPU or else the CPU.

    `meanwhile` is called while the service starts. It must leave the GPU alone, because the
    worker measures its bandwidth then.
    """
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    token = token_urlsafe()
    with TemporaryDirectory(prefix="convtune-bench-") as folder:
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "CONVTUNE_DATABASE": database or f"sqlite:///{folder}/convtune.db",
            "CONVTUNE_HOST": "127.0.0.1",
            "CONVTUNE_PORT": str(port),
            "CONVTUNE_TOKEN": token,
            "CONVTUNE_NO_WORKER": "false",
            "CONVTUNE_DRAIN_S": "0",
        }
        log, command = Path(folder, "serve.log"), [sys.executable, "-m", "convtune", "serve"]
        with (
            log.open("wb") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
            Client(f"http://127.0.0.1:{port}", token=token, retries=0) as probe,
            Client(probe.server, token=token) as client,
        ):
            try:
                meanwhile()
                deadline = time.monotonic() + START_TIMEOUT_S
                while not _has_worker(probe):
                    if process.poll() is not None or time.monotonic() > deadline:
                        tail = log.read_text(errors="replace").strip()[-2000:]
                        raise ServiceError(f"convtune serve did not start: {tail}")
                    time.sleep(0.05)
                yield client
            finally:
                process.terminate()


def _has_worker(client: Client) -> bool:
    with suppress(ServiceError):
        return any(worker.alive for worker in client.workers())
    return False
