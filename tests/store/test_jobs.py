from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from convtune.store import Entry, Failure, QueueFull, tables
from convtune.store.tickets import WINDOW
from tests.store.samples import DEVICE, Hand, alias, entries, form_key, ok, problem, target


@pytest.fixture
def hand(store, platform):
    return Hand(store, platform)


def progress(store, job):
    job = store.jobs.get(job.id)
    return job.status, job.done, job.failed, job.total


def test_progress_and_failures(store, platform, hand):
    job = store.jobs.submit(platform, [*entries(1, 2), Entry(alias(1))], name="net")
    assert progress(store, job) == ("queued", 0, 0, 3)
    task = hand.claim()
    assert progress(store, job) == ("running", 0, 0, 3)
    assert store.fleet.workers()[0].problem == problem(1).key
    hand.finish(task)
    hand.finish(task)
    assert progress(store, job) == ("running", 2, 0, 3)
    hand.finish(hand.claim(), failure="too large")
    assert progress(store, job) == ("failed", 2, 1, 3)
    assert store.jobs.get(job.id).failures == [Failure(problem(2).key, "too large")]
    assert len(store.results.of(DEVICE, form_key(1))) == 1
    assert store.jobs.submit(platform, entries(2)).status == "queued"


def test_only_what_is_missing_is_tuned(store, platform, hand):
    store.jobs.submit(platform, entries(1), effort="fast")
    assert hand.drain() == [1]
    assert store.jobs.submit(platform, [Entry(alias(1))], effort="fast").status == "done"
    store.jobs.submit(platform, entries(1), effort="full")
    assert hand.drain() == [1]
    store.jobs.submit(platform, entries(1), effort="fast", force=True)
    task = hand.claim()
    assert task.force and task.known == [ok("ours", 5)]
    hand.finish(task)
    assert store.jobs.submit(platform, entries(1), effort="full").status == "done"
    upgraded = store.fleet.add_platform(target(cudnn="2"))
    assert store.jobs.submit(upgraded, entries(1)).status == "queued"


def test_identical_requests_share_one_task(store, platform, hand):
    with ThreadPoolExecutor(64) as threads:
        jobs = list(threads.map(lambda _: store.jobs.submit(platform, entries(1)), range(64)))
    assert hand.drain() == [1]
    assert {progress(store, job) for job in jobs} == {("done", 1, 0, 1)}


def test_a_queued_task_takes_the_greatest_demand(store, platform, hand):
    store.jobs.submit(platform, entries(1), effort="fast", force=True)
    store.jobs.submit(platform, entries(1), effort="full")
    task = hand.claim()
    assert (task.effort, task.force, hand.claim()) == ("full", True, None)


def test_a_running_task_serves_only_jobs_that_ask_no_more(store, platform, hand):
    store.jobs.submit(platform, entries(1), effort="fast")
    running = hand.claim()
    same = store.jobs.submit(platform, entries(1), effort="fast", priority=1)
    more = store.jobs.submit(platform, entries(1), effort="full")
    hand.finish(running)
    assert (progress(store, same)[0], progress(store, more)[0]) == ("done", "queued")
    assert hand.claim().effort == "full"


def test_a_task_runs_at_its_most_urgent_jobs_priority(store, platform, hand):
    store.jobs.submit(platform, entries(1, 2, 3, 4))
    old_tickets = hand.tickets()
    store.jobs.submit(platform, entries(4), priority=2)
    withdrawn = store.jobs.submit(platform, entries(3), priority=1, force=True)
    store.jobs.cancel(withdrawn.id)
    assert store.queue.claim(old_tickets[3], hand.me) is None
    tasks = [hand.claim() for _ in range(4)]
    assert [(t.problem.input[0], t.force) for t in tasks] == [(n, False) for n in (4, 1, 2, 3)]


def test_a_task_fetched_ahead_gives_way_to_a_more_urgent_one(store, platform, hand):
    store.jobs.submit(platform, entries(1, 2, 3))
    running, ahead = hand.claim(), hand.claim()
    assert store.queue.is_next(ahead, hand.me)
    store.jobs.submit(platform, entries(4), priority=1)
    assert not store.queue.is_next(ahead, hand.me)
    store.queue.hand_back(hand.me, ahead)
    assert store.queue.holds(running, hand.me)
    assert hand.drain() == [4, 2, 3]


def test_a_short_job_overtakes_10000_problems(store, platform, hand):
    large = store.jobs.submit(platform, entries(*range(1, 10_001)))
    for _ in range(WINDOW + 5):
        hand.finish(hand.claim())
    store.jobs.submit(platform, entries(20_000))
    assert hand.claim().problem == problem(20_000)
    assert store.jobs.cancel(large.id).done == WINDOW + 5
    assert store.jobs.queue_lengths() == {DEVICE: 1}


def test_a_task_is_cancelled_with_its_last_job(store, platform, hand):
    first, second = (store.jobs.submit(platform, entries(1, n)) for n in (2, 3))
    running = hand.claim()
    assert store.jobs.cancel(first.id).status == "cancelled"
    assert store.queue.holds(running, hand.me)
    assert store.jobs.queue_lengths() == {DEVICE: 2}
    store.jobs.cancel(second.id)
    assert not store.queue.holds(running, hand.me)
    hand.finish(running)
    assert progress(store, second) == ("cancelled", 0, 0, 2)
    done = store.jobs.submit(platform, entries(1))
    assert store.jobs.cancel(done.id).status == "done"
    assert store.jobs.cancel("no such job\0") is None


def test_a_full_queue_refuses_the_whole_job(store, platform):
    with pytest.raises(QueueFull, match="20,000"):
        store.jobs.submit(platform, entries(*range(1, 20_002)))
    assert (store.jobs.recent(), store.jobs.queue_lengths()) == ([], {DEVICE: 0})


def test_a_job_without_a_worker_says_so(store, platform):
    job = store.jobs.submit(platform, entries(1))
    assert job.notice == f"no live worker has the device {DEVICE}"
    Hand(store, platform)
    assert store.jobs.get(job.id).notice is None


def test_a_task_that_keeps_losing_workers_fails(store, platform):
    job = store.jobs.submit(platform, entries(1))
    for name in "abc":
        hand = Hand(store, platform, name)
        assert hand.claim()
        assert store.queue.recover(max_losses=3) == []
        hand.die()
        assert store.queue.recover(max_losses=3) == [problem(1).key]
    [failure] = store.jobs.get(job.id).failures
    assert failure.reason == "3 workers died while tuning it, the last c"


def test_a_worker_taken_for_dead_cannot_settle_anothers_task(store, platform, hand):
    job = store.jobs.submit(platform, entries(1))
    late = hand.claim()
    hand.die()
    store.queue.recover(max_losses=3)
    heir = Hand(store, platform, "heir")
    task = heir.claim()
    hand.finish(late, failure="too late")
    assert progress(store, job) == ("running", 0, 0, 1)
    heir.finish(task)
    assert progress(store, job) == ("done", 1, 0, 1)


def test_tasks_follow_an_upgrade_unless_they_named_versions(store, platform):
    store.jobs.submit(platform, entries(1))
    bound = store.jobs.submit(platform, entries(2), versions={"cudnn": "1"})
    store.jobs.submit(platform, entries(3), versions={"ours": "a"})
    elsewhere = Hand(store, store.fleet.add_platform(target(name="Other")), "elsewhere")
    assert store.queue.reroute() == 0
    upgraded = Hand(store, store.fleet.add_platform(target(cudnn="2")))
    assert store.queue.reroute() == 2
    assert (upgraded.drain(), elsewhere.drain()) == ([1, 3], [])
    assert "with the versions asked for" in store.jobs.get(bound.id).notice


def test_pruning_takes_finished_jobs_and_leaves_results(store, platform, hand):
    finished = store.jobs.submit(platform, entries(1))
    hand.drain()
    waiting = store.jobs.submit(platform, entries(2))
    assert [job.id for job in store.jobs.recent(before=waiting.id)] == [finished.id]
    assert store.jobs.prune(older_than_s=1000) == 0
    assert store.jobs.prune(older_than_s=-1) == 1
    assert [job.id for job in store.jobs.recent()] == [waiting.id]
    assert store.results.of(DEVICE, form_key(1))
    with store.database.read() as connection:
        assert connection.scalars(sa.select(tables.entries.c.job_id)).all() == [waiting.id]


def test_any_text_can_be_stored(store, platform):
    job = store.jobs.submit(platform, [Entry(problem(1), "\0")], name="'); --\0\ud800 卷")
    assert store.jobs.get(job.id).name == "'); --\ufffd\ufffd 卷"
