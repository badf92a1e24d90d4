"""The time to serve each dashboard page with 1,000,000 results stored, and with 10,000.

python -m benchmarks.dashboard
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.service.filling import fields_of, fill
from benchmarks.service.wire import TOKEN, Wire, interleaved, seconds
from convkernels.problem import Problem
from tests.servers import Server, serve

SIZES = (1_000_000, 10_000)
PAGES = {
    "results": "/ui/results",
    "results, filtered and sorted": "/ui/results?dtype=bf16&family=cudnn&sort=over_floor",
    "results, a search that matches nothing": "/ui/results?search=absent",
    "a problem": f"/ui/problem?key={Problem.parse(fields_of(7)).key}",
    "overview": "/",
}
LAYERS = 10_000


def timer(server: Server, path: str) -> Callable[[], float]:
    return partial(seconds, partial(Wire(server.url).call, path))


def main() -> None:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        servers = []
        for size in SIZES:
            fill(database := f"{folder}/{size}.db", size)
            running = serve(Path(folder), "--no-worker", database=database, token=TOKEN)
            servers.append(stack.enter_context(running))
        for name, path in PAGES.items():
            large, small = interleaved(100, *(timer(server, path) for server in servers))
            print(f"{name}: {large * 1e3:.1f} and {small * 1e3:.1f} ms, {large / small:.2f}x")
        layers = [fields_of(number) for number in range(LAYERS)]
        job = servers[0].http.post("/tune", json={"layers": layers}).raise_for_status().json()
        [spent] = interleaved(9, timer(servers[0], f"/ui/jobs/{job['id']}"))
        print(f"a job of {job['total']:,} problems, {job['done']:,} tuned: {spent * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
