"""Records to put into a store, and a worker that the test itself drives."""

from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import Target
from convkernels.variant import Variant
from convtune.store import Entry, Worker
from convtune.store.tickets import HEAD

DEVICE = "card-8sm"


def target(cudnn="1", name="Card"):
    rates = {"bandwidth_gbps": 100, "fma_tflops": 1, "tensor_tflops": 10}
    versions = {"cudnn": cudnn, "ours": "a"}
    return Target(
        kind="cuda", name=name, sm_count=8, memory_bytes=2**30, versions=versions, **rates
    )


def problem(batch, **fields):
    return Problem.parse({"input": [batch, 8, 8, 8], "filter": [16, 8, 3, 3], **fields})


def alias(batch):
    """Another key for the form of `problem(batch)`."""
    return problem(batch, compute="float16")


def form_key(batch):
    return Form.of(problem(batch)).key


def entries(*batches):
    return [Entry(problem(batch)) for batch in batches]


def ok(algorithm, time_us, requires=None, **fields):
    fields |= {"status": "ok", "time_us": time_us, "workspace_bytes": 0}
    return Result(algorithm=Variant.parse(algorithm), requires=requires or {}, **fields)


class Hand:
    def __init__(self, store, platform, name="w"):
        self.store = store
        self.me = Worker(name, platform.id, platform.device, "node", 0, 1, "http://node", "secret")
        store.fleet.heartbeat(self.me, timeout_s=1000)

    def tickets(self):
        with self.store.database.read() as connection:
            return [t.ticket for t in connection.execute(HEAD, {"platform": self.me.platform})]

    def claim(self):
        """The most urgent task, if there is any."""
        tickets = self.tickets()
        return self.store.queue.claim(tickets[0], self.me) if tickets else None

    def finish(self, task, failure=None):
        self.store.queue.finish(task, self.me, [] if failure else [ok("ours", 5)], failure)

    def drain(self):
        """Finish every task, and return their batch sizes in order."""
        order = []
        while task := self.claim():
            self.finish(task)
            order.append(task.problem.input[0])
        return order

    def die(self):
        self.store.fleet.heartbeat(self.me, timeout_s=-1)
