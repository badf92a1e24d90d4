from math import log

import pytest

from convkernels.variant import Variant
from convtune.store import Entry
from tests.store.samples import DEVICE, Hand, alias, entries, form_key, ok, problem, target


@pytest.fixture
def tuned(store, platform):
    """Batches 1 and 2 gain 2x and 8x, 3 has no baseline, and another device has 1 too."""
    for batch, baseline_us in ((1, 20), (2, 80), (3, None)):
        baseline = [ok("cudnn", baseline_us, baseline=True)] if baseline_us else []
        store.results.save(platform.id, problem(batch), [ok("ours", 10), *baseline], "full")
    other = store.fleet.add_platform(target(name="Other"))
    store.results.save(other.id, problem(1), [ok("cudnn", 7)], "full")


def test_wins_count_gains_only_where_there_is_a_baseline(store, tuned):
    [wins] = store.reports.wins(DEVICE)
    assert wins == ("dense 2D", "ours", 3, 2, pytest.approx(log(16)))
    assert store.reports.wins("other-8sm") == [("dense 2D", "cudnn", 1, 0, 0)]


def test_lines_join_each_entry_to_its_own_devices_winner(store, platform, tuned):
    job = store.jobs.submit(platform, [Entry(alias(1), "stem", 3), *entries(4, 5)])
    hand = Hand(store, platform)
    hand.finish(hand.claim(), failure="too large")
    assert [line[1:-1] for line in store.reports.lines(job.id)] == [
        ("stem", 3, "done", None, "ours", "ours", 10, 20),
        (None, 1, "failed", "too large", None, None, None, None),
        (None, 1, "pending", None, None, None, None, None),
    ]


def test_unfinished_jobs_come_most_urgent_first(store, platform, tuned):
    store.jobs.submit(platform, entries(1))
    ids = [store.jobs.submit(platform, entries(9), priority=p).id for p in (50, 5, 500)]
    assert store.reports.unfinished_jobs(2) == [ids[1], ids[0]]


def test_winners_and_pins_are_found_by_form(store, tuned):
    assert store.reports.winners([form_key(1), form_key(9)]) == {
        (DEVICE, form_key(1)): ("ours", "ours", 10, 20),
        ("other-8sm", form_key(1)): ("cudnn", "cudnn", 7, None),
    }
    pin = store.rules.pin(DEVICE, alias(1), Variant.of("cudnn"), "why")
    assert store.reports.pin(DEVICE, form_key(1)) == (pin.id, "cudnn", "why")
    assert store.reports.pin("other-8sm", form_key(1)) is None
