"""An HTTP client on plain sockets. A library's own time a call would hide the server's."""

import re
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

TOKEN = "benchmark-6f1c0b7e4a9d4c2e8b35d7a1"


class Wire:
    """One kept-alive connection, for answers that have a Content-Length."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self._socket = socket.create_connection((address.hostname, address.port or 80))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = memoryview(bytearray(2**20))
        self.head = b""
        """The status line and headers of the last answer."""

    def call(self, path: str, body: bytes | None = None) -> bytes:
        """The answer's body, or its first part if it is long. Any error ends the benchmark."""
        self.send(path, body)
        return self.receive()

    def send(self, path: str, body: bytes | None = None) -> None:
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        self._socket.sendall(
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"User-Agent: benchmark\r\nAccept: */*\r\nAuthorization: Bearer {TOKEN}\r\n"
            f"{length}\r\n".encode()
        )
        if body:
            self._socket.sendall(body)

    def receive(self) -> bytes:
        self.head, _, body = self._socket.recv(2**16).partition(b"\r\n\r\n")
        found = re.search(rb"content-length: (\d+)", self.head)
        assert found, self.head
        left = int(found[1]) - len(body)
        while left:
            count = self._socket.recv_into(self._buffer)
            assert count, "the server hung up"
            left -= count
            body += self._buffer[:count] if len(body) < 2**21 else b""
        assert self.head.startswith(b"HTTP/1.1 20"), body[:500]
        return body


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleaved(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Each timer's median. They take turns, so that other load on the machine slows all alike."""
    columns: Sequence[Sequence[float]] = [[timer() for timer in timers] for _ in range(rounds)]
    return [median(column) for column in zip(*columns, strict=True)]


def resident_bytes(pid: int) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024
