import os
import random
import re
import signal
import time
from contextlib import suppress

import pytest

from tests.fleet.cluster import Cluster, children, finished, is_stopped, key, problem, submit
from tests.servers import wait_for


@pytest.fixture
def cluster(tmp_path, database):
    # On a busy machine this time-out also takes live workers for dead, which must be harmless.
    with Cluster(tmp_path, database, worker_timeout_s=2, max_worker_losses=1000) as cluster:
        yield cluster


def assert_tuned_whole(front, job, batches):
    final = finished(front, job)
    assert (final["status"], final["done"]) == ("done", len(batches)), final
    for batch in batches:
        results = front.get("/results", key=key(batch))["results"]
        found = sorted((result["algorithm"]["name"], result["status"]) for result in results)
        assert found == [("naive", "ok"), ("scripted", "ok")]


def test_sigkill_at_random_moments_loses_and_doubles_nothing(cluster):
    rng, accepted = random.Random(cluster.database[:6]), []
    nodes = [cluster.node(), cluster.node()]
    front = cluster.front("--no-worker")
    for step, victim in enumerate(["child", "worker", "front end", "child", "worker", "node"]):
        node = nodes[step % 2]
        worker = cluster.worker_of(node)
        batches = range(1 + 15 * step, 21 + 15 * step)
        accepted.append((submit(front, *batches), batches))
        wait_for(lambda: cluster.tunings(*batches[5:]))  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        if victim == "node":
            cluster.kill(node)
        elif victim == "front end":
            front.process.kill()
            front = cluster.front("--no-worker")
        for pid in {"child": children(worker.pid), "worker": [worker.pid]}.get(victim, []):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    for job, batches in accepted:
        assert_tuned_whole(front, job, batches)
    assert wait_for(lambda: cluster.store.jobs.queue_lengths() == {"cpu": 0})


def test_a_frozen_workers_task_is_taken_over_and_its_return_is_harmless(cluster):
    nodes = [cluster.node(), cluster.node()]
    front = cluster.front("--no-worker")
    workers = {worker.pid: worker for worker in map(cluster.worker_of, nodes)}
    hold = cluster.script("hold", 1)
    job = submit(front, 1)
    [(_, frozen), *_] = wait_for(lambda: cluster.tunings(1))
    with cluster.store.database.write():  # So that it does not freeze holding SQLite's lock.
        os.kill(frozen, signal.SIGSTOP)
        wait_for(lambda: is_stopped(frozen))
    hold.unlink()
    assert_tuned_whole(front, job, [1])
    assert cluster.tunings(1)[-1][1] in workers.keys() - {frozen}
    listed = {worker["id"]: worker["alive"] for worker in front.get("/workers")["workers"]}
    assert not listed[workers[frozen].id]
    os.kill(frozen, signal.SIGCONT)
    [other] = [node for node in nodes if frozen not in children(node.pid)]
    cluster.kill(other)
    assert_tuned_whole(front, submit(front, 1, 2, 3), [1, 2, 3])


def test_a_problem_that_keeps_killing_workers_fails(cluster):
    cluster.settings |= {"worker_timeout_s": 200, "max_worker_losses": 2}
    front = cluster.front()
    cluster.script("poison", 2)
    job = finished(front, submit(front, *range(1, 41)))  # Enough for tasks to be fetched ahead.
    assert (job["status"], job["done"], len(cluster.tunings(2))) == ("failed", 39, 2)
    [failure] = job["failures"]
    assert failure["key"] == key(2)
    assert "2 workers died while tuning it" in failure["reason"]


def cache_hits(front):
    return float(
        re.search(r"^convtune_cache_hits_total (.+)", front.http.get("/metrics").text, re.M)[1]
    )


def test_a_database_restart(tmp_path, postgres):
    with Cluster(
        tmp_path, postgres.create(), worker_timeout_s=2, max_worker_losses=1000
    ) as cluster:
        front = cluster.front()
        front.tune(problem(100))
        hold = cluster.script("hold", 10)
        job = submit(front, *range(1, 31))
        wait_for(lambda: cluster.tunings(10))
        answer = front.get("/best", key=key(100))
        # An answer that was worked out while other results arrived is not kept.
        wait_for(lambda: front.get("/best", key=key(100)) and cache_hits(front))
        postgres.crash()
        try:
            hold.unlink()
            wait_for(lambda: "database unavailable" in cluster.logs())
            assert front.get("/best", key=key(100)) == answer
            for response in (
                front.http.get("/best", params={"key": key(101)}),
                front.http.post("/tune", json=problem(101)),
                front.http.get(f"/jobs/{job['id']}"),
                front.http.get("/export"),
                front.http.get("/readyz"),
            ):
                assert response.status_code == 503, response.request
                assert int(response.headers["Retry-After"]) > 0
            assert front.http.get("/healthz").status_code == 200
        finally:
            postgres.start()
        wait_for(lambda: front.answers("/readyz"))
        assert_tuned_whole(front, job, range(1, 31))
        assert "worker died" not in cluster.logs()
