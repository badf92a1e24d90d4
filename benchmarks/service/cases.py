"""The comparisons."""

import json
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.service.filling import RESULTS_A_PROBLEM, fields_of, query_of
from benchmarks.service.wire import Wire, interleaved, resident_bytes, seconds
from convkernels.problem import Problem
from convtune.schemas import TIME_HEADER
from convtune.tensor_files import pack
from tests.servers import Server

CONNECTIONS = 32

_fresh = count(2**30)


class Row(NamedTuple):
    what: str
    figures: str
    ratio: float
    at_least: float = 0
    at_most: float = float("inf")


def _uncached(number: int) -> str:
    """The cache goes by the query, and so a new limit that binds nothing is a miss."""
    return f"/best?{query_of(number)}&workspace_limit={next(_fresh)}"


def _body(numbers: range) -> bytes:
    return json.dumps({"problems": [fields_of(number) for number in numbers]}).encode()


def cached(server: Server, bare_url: str) -> Iterator[Row]:
    path = f"/best?{query_of(0)}"

    def timer(url: str) -> Callable[[], float]:
        wires = [Wire(url) for _ in range(CONNECTIONS)]

        def burst() -> None:
            for wire in wires:
                wire.send(path)
            for wire in wires:
                wire.receive()

        return partial(seconds, burst)

    ours, bare = (CONNECTIONS / s for s in interleaved(3000, timer(server.url), timer(bare_url)))
    figures = f"{ours:,.0f} and {bare:,.0f} requests/s"
    yield Row("cached GET /best with a token, over a bare app", figures, ours / bare, at_least=0.8)


def freshness(writer: Server, reader: Server) -> Iterator[Row]:
    """Two front ends on one database. The reader has each answer cached before it is pinned."""

    def delay(number: int) -> float:
        key = Problem.parse(fields_of(number)).key
        slowest = reader.get("/results", key=key)["results"][-1]["algorithm"]
        assert reader.get("/best", key=key)["source"] == "measured"
        start = time.perf_counter()
        pin = writer.http.post("/pins", json={"problem": key, "algorithm": slowest}).json()
        while reader.get("/best", key=key)["source"] != "pinned":
            time.sleep(0.002)
        elapsed_s = time.perf_counter() - start
        writer.http.delete(f"/pins/{pin['id']}").raise_for_status()
        return elapsed_s

    worst = max(map(delay, range(20)))
    yield Row("seconds until a pin shows on another front end", "worst of 20", worst, at_most=1)


def growth(large: Server, small: Server, sizes: tuple[int, int]) -> Iterator[Row]:
    """`sizes` are the two databases' numbers of results."""

    def second_page(server: Server, **query: str) -> Callable[[int], str]:
        after = server.get("/problems", limit=40, **query)["next"]
        path = server.http.build_request("GET", "/problems", params=query | {"after": after})
        return lambda _: f"{path.url.raw_path.decode()}&limit=50"

    calls: dict[str, Callable[[Server], Callable[[int], str]]] = {
        "uncached /best": lambda _: _uncached,
        "uncached /best that rules out the winner": lambda _: (
            lambda number: f"/best?{query_of(number)}&workspace_limit=0&max_error={next(_fresh)}"
        ),
        "/results": lambda _: lambda number: f"/results?{query_of(number)}",
        "a page of /problems": second_page,
        "a filtered page, by time": partial(second_page, sort="time_us", dtype="bfloat16"),
    }

    def timer(server: Server, path: Callable[[int], str], results: int) -> Callable[[], float]:
        wire, numbers = Wire(server.url), count(step=37)
        problems = results // RESULTS_A_PROBLEM
        return lambda: seconds(partial(wire.call, path(next(numbers) % problems)))

    for what, paths in calls.items():
        timers = (timer(s, paths(s), size) for s, size in zip((large, small), sizes, strict=True))
        more, fewer = interleaved(200, *timers)
        figures = f"{more * 1e3:.2f} and {fewer * 1e3:.2f} ms"
        yield Row(f"{what}, large over small database", figures, more / fewer, at_most=1.5)


def export(large: Server, small: Server) -> Iterator[Row]:
    def peak(server: Server) -> tuple[int, int]:
        most = received = 0
        with server.http.stream("GET", "/export") as response:
            for chunk in response.raise_for_status().iter_raw(2**19):
                most, received = (
                    max(most, resident_bytes(server.process.pid)),
                    received + len(chunk),
                )
        return most, received

    (more, long), (fewer, short) = peak(large), peak(small)
    figures = f"{more >> 20} and {fewer >> 20} MiB for files of {long >> 20} and {short >> 20} MiB"
    yield Row("peak memory in /export, large over small", figures, more / fewer, at_most=1.5)


def batch(server: Server, results: int) -> Iterator[Row]:
    """No problem is asked for twice on either side, while the database has enough of them."""
    wire, starts = Wire(server.url), count(step=1000)

    def numbers() -> range:
        start = next(starts) % (results // RESULTS_A_PROBLEM)
        return range(start, start + 1000)

    def together() -> float:
        call = partial(wire.call, f"/best?workspace_limit={next(_fresh)}", _body(numbers()))
        return seconds(call)

    def singly() -> float:
        return sum(seconds(partial(wire.call, _uncached(number))) for number in numbers())

    assert wire.call("/best", _body(range(1000))).count(b'"measured"') == 1000
    one, many = interleaved(5, together, singly)
    figures = f"{one * 1e3:.0f} and {many * 1e3:.0f} ms"
    yield Row("POST /best of 1,000, over 1,000 uncached calls", figures, one / many, at_most=0.1)


def tune(server: Server) -> Iterator[Row]:
    """The server has no worker, so this is the time to accept a job."""
    start, latencies = 10**5, []
    cached_path = f"/best?{query_of(0)}"

    def accept(problems: int, watch: bool = False) -> float:
        nonlocal start
        start += problems
        body, reader = _body(range(start - problems, start)), Wire(server.url)
        with ThreadPoolExecutor() as pool:
            job = pool.submit(seconds, partial(Wire(server.url).call, "/tune", body))
            while watch and not job.done():
                paths = (cached_path, _uncached(1))
                latencies.extend(seconds(partial(reader.call, path)) for path in paths)
                time.sleep(0.01)
            return job.result()

    many, few = interleaved(3, partial(accept, 10_000), partial(accept, 1000))
    figures = f"{many:.2f} and {few:.2f} s"
    yield Row("POST /tune a problem, 10,000 over 1,000", figures, many / few / 10, at_most=1.5)
    whole, worst = accept(10_000, watch=True), max(latencies)
    figures = f"median {median(latencies) * 1e3:.0f} ms, worst {worst * 1e3:.0f} ms, {whole:.2f} s"
    yield Row("slowest /best meanwhile, over the /tune", figures, worst / whole, at_most=0.1)


def run(server: Server, bare_url: str) -> Iterator[Row]:
    """256 MB each way, through a pointwise convolution."""
    problem = Problem.parse({"input": [64, 16, 250, 250], "filter": [16, 16, 1, 1]})
    server.tune(problem.model_dump(), effort="fast")
    body = pack({name: np.ones(t.shape, np.float32) for name, t in problem.inputs.items()})
    kernel_s = []

    def ours() -> float:
        wire = Wire(server.url)
        whole_s = seconds(partial(wire.call, f"/run?key={problem.key}", body))
        found = re.search(TIME_HEADER.lower().encode() + rb": (\S+)", wire.head)
        assert found
        kernel_s.append(float(found[1]) / 1e6)
        return whole_s - kernel_s[-1]

    net, bare = interleaved(7, ours, lambda: seconds(partial(Wire(bare_url).call, "/", body)))
    figures = f"{net:.2f} and {bare:.2f} s; the kernel took {median(kernel_s):.3f} s"
    yield Row("/run on 256 MB less its kernel, over a bare echo", figures, net / bare, at_most=3)
