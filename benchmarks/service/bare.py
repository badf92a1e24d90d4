"""The least that an ASGI app can do under uvicorn: the ceiling for the front end."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from starlette.types import Receive, Scope, Send

from tests.servers import free_port, wait_for

ANSWER_BYTES = 700

_ANSWER = bytes(ANSWER_BYTES)
_HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % ANSWER_BYTES)]


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    """A GET gets a constant of an answer's size, and a POST its own bytes back."""
    if scope["method"] == "GET":
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send({"type": "http.response.body", "body": _ANSWER})
        return
    chunks, more = [], True
    while more:
        message = await receive()
        chunks.append(message["body"])
        more = message["more_body"]
    headers = [(b"content-length", b"%d" % sum(map(len, chunks)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})


@contextmanager
def serve_bare() -> Iterator[str]:
    """Its URL. The options are those of `convtune serve`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = ["--no-access-log", "--no-proxy-headers", "--lifespan=off", "--log-level=warning"]
    command = [sys.executable, "-m", "uvicorn", f"{__name__}:app", f"--port={port}", *options]

    def answers() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).is_success
        return False

    with subprocess.Popen(command) as process:
        try:
            wait_for(answers)
            yield url
        finally:
            process.terminate()
