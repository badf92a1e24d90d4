"""Client against a small server that misbehaves as scripted."""

import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from convtune import Client, ServiceError, Unreachable


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding"):
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:size]
            self.rfile.readline()
        self.server.seen.append((time.monotonic(), self.headers.get("Authorization"), body))
        step = self.server.steps.pop(0)
        if step == "stall":
            self.server.finished.wait()
        elif step != "hang up":
            status, headers, content = step
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content.encode())

    do_POST = do_GET


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def error(status, code, **headers):
    document = {"title": "", "status": status, "code": code, "detail": f"it is {code}"}
    return status, headers, json.dumps(document)


def test_retries_wait_as_told_and_send_the_whole_body_again(scripted):
    busy = error(429, "queue_full", **{"Retry-After": 1})
    scripted.steps = [busy, "hang up", (200, {}, '{"results": 2}')]
    assert Client(scripted.url, token="secret").import_(io.BytesIO(b"lines\n")).results == 2
    assert [request[1:] for request in scripted.seen] == [("Bearer secret", b"lines\n")] * 3
    assert scripted.seen[1][0] - scripted.seen[0][0] >= 1


@pytest.mark.parametrize(("status", "attempts"), [(503, 2), (500, 1), (401, 1)])
def test_only_a_passing_failure_is_retried(scripted, status, attempts):
    scripted.steps = [error(status, "down")] * 3
    with pytest.raises(ServiceError, match="it is down") as raised:
        Client(scripted.url, retries=1).devices()
    assert (raised.value.status, raised.value.code) == (status, "down")
    assert len(scripted.seen) == attempts


def test_silence_ends_at_the_time_out(scripted):
    scripted.steps = ["stall"]
    with pytest.raises(Unreachable, match="timed out"):
        Client(scripted.url, timeout_s=0.2, retries=0).devices()


def test_an_export_that_is_cut_short_raises(scripted):
    scripted.steps = [(200, {"Content-Length": 100}, "half")]
    with pytest.raises(Unreachable):
        list(Client(scripted.url).export())


@pytest.mark.parametrize("step", [(200, {}, "<html>"), (302, {"Location": "/sign-in"}, "")])
def test_another_kind_of_server_is_named_as_such(scripted, step):
    scripted.steps = [step]
    with pytest.raises(ServiceError, match="not as a convtune service does"):
        Client(scripted.url).devices()
