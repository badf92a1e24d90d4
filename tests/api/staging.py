"""Front ends over made-up timings, for the tests that need to know the right answer."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass

from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import Target
from convkernels.variant import Variant
from convtune.settings import Settings
from convtune.store import Platform, Store
from tests.servers import Server, serve

PLUGIN = "tests.api.families"
FAMILIES = ("naive", "quick", "roomy", "sloppy")

_widths = itertools.count(20)


@dataclass
class Staged:
    """A front end without workers, and its database, into which tests put made-up timings."""

    server: Server
    store: Store
    platform: Platform

    def problem(self, **fields):
        """One that no other test uses."""
        shapes = {"input": [4, 8, 10, next(_widths)], "filter": [8, 8, 3, 3]}
        return Problem.parse(shapes | fields)

    def result(self, variant, time_us=None, platform=None, **fields):
        variant, versions = Variant.parse(variant), (platform or self.platform).target.versions
        requires = {name: versions[name] for name in (variant.name, "numpy")}
        usual = {"status": "ok", "workspace_bytes": 0, "error": 1e-6, "requires": requires}
        return Result(algorithm=variant, time_us=time_us, **usual | fields)

    def save(self, problem, *results, platform=None):
        self.store.results.save((platform or self.platform).id, problem, results, effort="full")
        self.server.get("/readyz")

    def ask(self, problem, **query):
        """The body of /best, be it an answer or an error."""
        return self.server.http.get("/best", params={"key": problem.key, **query}).json()

    def winner(self, problem, **query):
        answer = self.ask(problem, **query)
        return answer["algorithm"]["name"] if "algorithm" in answer else answer["code"]


def made_up_target(name="Staged", **versions):
    return Target(
        kind="cpu",
        name=name,
        memory_bytes=2**33,
        bandwidth_gbps=10,
        fma_tflops=0.1,
        tensor_tflops=0.1,
        versions=dict.fromkeys(FAMILIES, "1") | {"numpy": "2.0"} | versions,
    )


@contextmanager
def stage(folder, **settings):
    with serve(folder, "--no-worker", plugins=PLUGIN, **settings) as running:
        store = Store(Settings(database=running.database))
        yield Staged(running, store, store.fleet.add_platform(made_up_target()))
        store.close()
