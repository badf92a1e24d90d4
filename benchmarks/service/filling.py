"""Databases of made-up results, shaped like those of a GPU: a hundred for each problem."""

import random

from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import Target
from convkernels.variant import Variant
from convtune.settings import Settings
from convtune.store import Store

RESULTS_A_PROBLEM = 100
_VERSIONS = {"cudnn": "91900", "cudnn_frontend": "1.36.0"}
_TARGET = Target(
    kind="cuda",
    name="Made up",
    sm_count=132,
    architecture=90,
    memory_bytes=80 * 2**30,
    bandwidth_gbps=3000,
    fma_tflops=60,
    tensor_tflops=800,
    versions=_VERSIONS,
)


def fields_of(number: int) -> dict[str, object]:
    """A different problem for every number."""
    height, width = divmod(number, 256)
    shapes = {"input": [32, 64, 8 + height, 8 + width], "filter": [64, 64, 3, 3]}
    return shapes | {"padding": 1, "dtype": "bfloat16", "layout": "channels_last"}


def query_of(number: int) -> str:
    return "&".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in fields_of(number).items()
    )


def fill(database: str, results: int) -> None:
    store = Store(Settings(database=database), durable=False)
    platform, rng = store.fleet.add_platform(_TARGET), random.Random(0)
    tunings = [[_result(rank, rng) for rank in range(RESULTS_A_PROBLEM)] for _ in range(97)]
    for number in range(results // RESULTS_A_PROBLEM):
        found = tunings[number % len(tunings)]
        store.results.save(platform.id, Problem.parse(fields_of(number)), found, effort="full")
    store.close()


def _result(rank: int, rng: random.Random) -> Result:
    """The faster half needs workspace."""
    return Result(
        algorithm=Variant.of("cudnn", engine=rank, tile_size=4, stages=3),
        status="ok",
        time_us=100 + 10 * rank + 9 * rng.random(),
        spread_us=rng.random(),
        host_us=30 + rng.random(),
        error=rng.random() / 100,
        workspace_bytes=2**20 * (rank < RESULTS_A_PROBLEM // 2),
        attributes=frozenset({"reproducible"}),
        requires=_VERSIONS,
    )
