"""Client: a convtune service, from Python."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote

from convkernels.errors import ConvtuneError
from convkernels.problem import Problem
from convkernels.variant import Attribute, Variant
from convtune.connection import Connection, exception_for
from convtune.schemas import (
    ALGORITHM_HEADER,
    JSON_LINES,
    SAFETENSORS,
    TIME_HEADER,
    requests,
    responses,
)
from convtune.workloads import Workload

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_SERVER = "http://127.0.0.1:8000"
POLL_S = 1.0
# What the service may take for a call that computes or merges, on top of the client's time-out.
SLOW_CALL_S = 300.0

ProblemLike = Problem | str | Mapping[str, Any]
"""A problem, its key, or its fields."""
Problems = ProblemLike | Workload | Iterable[ProblemLike]
"""A mapping may also be `{"problems": [...]}` or a workload file's content."""


class Where(TypedDict, total=False):
    device: str | None
    versions: Mapping[str, str] | str | None


class Wishes(Where, total=False):
    require: Iterable[Attribute] | str | None
    exclude: Iterable[Attribute] | str | None
    workspace_limit: int | str | None
    max_error: float | None
    shared_batch: int | None


class TuneOptions(Where, total=False):
    dtype: str | None
    layout: str | None
    compute: str | None
    op: str | None
    effort: Literal["fast", "full"]
    force: bool
    priority: int | None
    wait: float


class Client:
    """Raises InvalidProblem for bad input, Refusal when no algorithm meets the constraints,
    Unreachable when no answer comes, and ServiceError for the rest.

    `server` and `token` default to CONVTUNE_SERVER and CONVTUNE_TOKEN (or CONVTUNE_READ_TOKEN).
    A lost connection, 429, 502, 503 and 504 are retried with back-off, or as Retry-After says.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        timeout_s: float = 30.0,
        retries: int = 3,
    ) -> None:
        server = server or os.getenv("CONVTUNE_SERVER") or DEFAULT_SERVER
        token = token or os.getenv("CONVTUNE_TOKEN") or os.getenv("CONVTUNE_READ_TOKEN")
        self._http = Connection(server, token and token.strip(), timeout_s, retries)
        self.server = self._http.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def tune(self, problems: Problems, **options: Unpack[TuneOptions]) -> responses.Job:
        """Submit a job, and return once it has finished or `wait` seconds (0) have passed."""
        given = _checked(requests.TuneOptions, options)
        body = _body(problems)
        return self._http.call(responses.Job, "POST", "/tune", given.query(), body, given.wait)

    def job(self, id: str, wait: float = 0) -> responses.Job:
        query = {"wait": wait or None}
        return self._http.call(responses.Job, "GET", _job_path(id), query, wait_s=wait)

    def wait(
        self,
        job: responses.Job | str,
        timeout_s: float | None = None,
        on_progress: Callable[[responses.Job], object] | None = None,
    ) -> responses.Job:
        """Follow a job until it has finished or the time is up: see `finished` and `status`."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        job = self.job(job) if isinstance(job, str) else job
        while True:
            if on_progress:
                on_progress(job)
            left_s = deadline - time.monotonic()
            if job.finished or left_s <= 0:
                return job
            job = self.job(job.id, wait=min(POLL_S, left_s))

    def cancel(self, job: responses.Job | str) -> responses.Job:
        path = _job_path(job if isinstance(job, str) else job.id)
        return self._http.call(responses.Job, "DELETE", path)

    def best(
        self, problem: ProblemLike, *, any_layout: bool = False, **wishes: Unpack[Wishes]
    ) -> responses.Answer:
        """With `any_layout`, the answer is for the faster plain layout that has been tuned."""
        query = _best_query(wishes, any_layout) | {"key": _problem(problem).key}
        return self._http.call(responses.Answer, "GET", "/best", query)

    def best_many(
        self, problems: Problems, *, any_layout: bool = False, **wishes: Unpack[Wishes]
    ) -> list[responses.Answer | ConvtuneError]:
        """In one call, for each problem in order, its answer or the error that `best` raises."""
        query, body = _best_query(wishes, any_layout), _body(problems)
        if body.get("problems") == []:
            return []
        outcomes = self._http.call(responses.Answers, "POST", "/best", query, body).answers
        return [exception_for(o) if isinstance(o, responses.Error) else o for o in outcomes]

    def results(self, problem: ProblemLike, **where: Unpack[Where]) -> responses.Results:
        """Every candidate that was tried, fastest first."""
        query = _checked(requests.Where, where).query() | {"key": _problem(problem).key}
        return self._http.call(responses.Results, "GET", "/results", query)

    def run(
        self,
        problem: ProblemLike,
        tensors: "Mapping[str, ArrayLike]",
        *,
        algorithm: Variant | str | None = None,
        scales: Mapping[str, float] | str | None = None,
        **wishes: Unpack[Wishes],
    ) -> responses.RunResult:
        """Compute on a worker. Tensors have their layout's own axis order, and come back as NumPy
        arrays. Floats are rounded to the problem's dtype."""
        # NumPy is slow to import, and only this call needs it.
        from convtune.tensor_files import unpack
        from convtune.tensors import as_inputs, safetensors_header

        problem = _problem(problem)
        options = {"algorithm": algorithm, "scales": scales, **wishes}
        query = _checked(requests.RunOptions, options).query() | {"key": problem.key}
        inputs = as_inputs(problem, tensors)
        content = [memoryview(safetensors_header(problem, inputs)), *inputs.values()]
        with self._http.send("POST", "/run", query, content, SAFETENSORS, SLOW_CALL_S) as response:
            return responses.RunResult(
                tensors=unpack(response.data),
                algorithm=Variant.parse(response.headers[ALGORITHM_HEADER]),
                time_us=float(response.headers[TIME_HEADER]),
            )

    def problems(self, device: str | None = None) -> Iterator[responses.TunedProblem]:
        for page in self._pages(responses.Problems, "/problems", device):
            yield from page.problems

    def algorithms(self) -> list[responses.Family]:
        return self._http.call(responses.Families, "GET", "/algorithms").algorithms

    def devices(self) -> list[responses.Device]:
        return self._http.call(responses.Devices, "GET", "/devices").devices

    def workers(self) -> list[responses.Worker]:
        return self._http.call(responses.Workers, "GET", "/workers").workers

    def pin(
        self,
        problem: ProblemLike,
        algorithm: Variant | str,
        *,
        device: str | None = None,
        reason: str | None = None,
    ) -> responses.Pin:
        fields = {"algorithm": algorithm, "device": device, "reason": reason}
        pin = _checked(requests.NewPin, {"problem": _problem(problem).key, **fields})
        return self._http.call(responses.Pin, "POST", "/pins", body=pin)

    def pins(self, device: str | None = None) -> list[responses.Pin]:
        return [pin for page in self._pages(responses.Pins, "/pins", device) for pin in page.pins]

    def unpin(self, id: int) -> None:
        with self._http.send("DELETE", f"/pins/{id:d}"):
            pass

    def ban(
        self,
        algorithm: Variant | str,
        *,
        device: str | None = None,
        versions: Mapping[str, str] | str | None = None,
        reason: str | None = None,
    ) -> responses.Ban:
        """A bare name bars its whole family. Without `device`, the ban holds on every device."""
        bare = isinstance(algorithm, str) and algorithm.isidentifier()
        fields = {"device": device, "versions": versions, "reason": reason}
        ban = _checked(requests.NewBan, {"family" if bare else "algorithm": algorithm, **fields})
        return self._http.call(responses.Ban, "POST", "/bans", body=ban)

    def bans(self, device: str | None = None) -> list[responses.Ban]:
        return [ban for page in self._pages(responses.Bans, "/bans", device) for ban in page.bans]

    def unban(self, id: int) -> None:
        with self._http.send("DELETE", f"/bans/{id:d}"):
            pass

    def export(self) -> Iterator[bytes]:
        """Results, pins and bans as JSON Lines, in chunks as they arrive."""
        with self._http.send("GET", "/export", stream=True) as response:
            yield from response.stream(2**16)

    def import_(self, lines: "bytes | os.PathLike[str] | str | IO[bytes]") -> responses.Imported:
        """Merge an export, given as its bytes, its path, or a binary file that can seek."""
        if isinstance(lines, os.PathLike | str):
            with Path(lines).open("rb") as file:
                return self.import_(file)
        with self._http.send("POST", "/import", None, lines, JSON_LINES, SLOW_CALL_S) as response:
            return self._http.parse(responses.Imported, response)

    def _pages[Page: (responses.Problems, responses.Pins, responses.Bans)](
        self, model: type[Page], path: str, device: str | None
    ) -> Iterator[Page]:
        page = self._http.call(model, "GET", path, {"device": device})
        yield page
        while page.next:
            page = self._http.call(model, "GET", path, {"device": device, "after": page.next})
            yield page


def _checked[Request: requests.Request](
    model: type[Request], fields: Mapping[str, object]
) -> Request:
    return model.parse({name: value for name, value in fields.items() if value is not None})


def _best_query(wishes: Wishes, any_layout: bool) -> dict[str, str]:
    return _checked(requests.Wishes, wishes).query() | ({"layout": "any"} if any_layout else {})


def _job_path(id: str) -> str:
    return f"/jobs/{quote(id, safe='')}"


def _problem(problem: ProblemLike) -> Problem:
    if isinstance(problem, Problem):
        return problem
    return Problem.from_key(problem) if isinstance(problem, str) else Problem.parse(problem)


def _body(problems: Problems) -> Mapping[str, Any]:
    if isinstance(problems, Workload):
        return problems.body()
    if isinstance(problems, Mapping):
        return problems
    listed = [problems] if isinstance(problems, Problem | str) else problems
    return {"problems": [item.key if isinstance(item, Problem) else item for item in listed]}
