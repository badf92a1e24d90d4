from typing import get_args

import pytest

from convkernels.choose import Ban
from convkernels.errors import InvalidProblem
from convkernels.result import Result
from convkernels.variant import Variant
from convtune.store import Entry, Sort, UnknownDevice, UnknownVersions, pick_platform
from tests.store.samples import DEVICE, Hand, alias, form_key, ok, problem, target

OLD, NEW = {"cudnn": "1"}, {"cudnn": "2"}


def test_each_set_of_versions_keeps_its_results_and_its_winner(store, platform):
    upgraded = store.fleet.add_platform(target(cudnn="2"))
    store.results.save(platform.id, problem(1), [ok("cudnn", 4, OLD), ok("ours", 5)], "full")
    assert store.results.winners(upgraded, [form_key(1)]) == {}
    store.results.save(upgraded.id, problem(1), [ok("cudnn", 2, NEW), ok("ours", 3)], "full")
    assert sorted(r.time_us for r in store.results.of(DEVICE, form_key(1))) == [2, 3, 4]
    assert store.results.winners(upgraded, [form_key(1)]) == {form_key(1): ok("cudnn", 2, NEW)}
    assert store.results.winners(platform, [form_key(1)]) == {form_key(1): ok("ours", 3)}


def test_a_result_replaces_one_that_required_less(store, platform):
    crash = Result(algorithm=Variant.of("ours"), status="failed", reason="crashed\0")
    store.results.save(platform.id, problem(1), [crash])
    assert store.results.of(DEVICE, form_key(1)) == [crash]
    store.results.save(platform.id, problem(1), [ok("ours", 5, OLD)], "full")
    assert store.results.of_many(DEVICE, map(form_key, range(1, 2500))) == {
        form_key(1): [ok("ours", 5, OLD)]
    }


def test_changes_name_the_forms_or_everything(store, platform):
    revision, forms = store.changes(None)
    assert forms is None
    assert store.changes(revision) == (revision, frozenset())
    store.results.save(platform.id, problem(1), [ok("ours", 5)], "full")
    pin = store.rules.pin(DEVICE, problem(2), Variant.of("ours"))
    revision, forms = store.changes(revision)
    assert forms == {form_key(1), form_key(2)}
    store.rules.unpin(pin.id)
    revision, forms = store.changes(revision)
    assert forms == {form_key(2)}
    assert store.changes(revision + 1).forms is None, "a database restored from a backup"
    for change in (
        lambda: store.rules.ban(None, Ban("ours")),
        lambda: store.rules.unban(store.rules.bans()[0].id),
        lambda: Hand(store, platform).die(),
        store.fleet.retire_dead,
    ):
        change()
        revision, forms = store.changes(revision)
        assert forms is None


def test_pins_and_bans(store):
    store.rules.pin(DEVICE, problem(1), Variant.of("first"))
    pin = store.rules.pin(DEVICE, alias(1), Variant.parse("outer[a=-1](inner)"), "why")
    assert store.rules.pins() == store.rules.pins(DEVICE) == [pin]
    assert store.rules.pinned(DEVICE, [form_key(1), form_key(2)]) == {form_key(1): pin.algorithm}
    assert store.rules.pinned("other", [form_key(1)]) == {}
    assert [store.rules.unpin(n) for n in (pin.id, pin.id, 10**30)] == [True, False, False]
    everywhere = store.rules.ban(None, Ban("cudnn", Variant.of("cudnn", engine=1), OLD))
    assert store.rules.ban(None, everywhere.ban, "again") == everywhere
    here = store.rules.ban(DEVICE, Ban("ours"))
    assert store.rules.bans(DEVICE) == [everywhere, here]
    assert store.rules.bans("other") == [everywhere]


def test_picking_a_platform(store):
    with pytest.raises(UnknownDevice, match="convtune worker"):
        pick_platform(store.fleet.platforms(), None)
    old, new = (store.fleet.add_platform(target(cudnn=version)) for version in "12")
    assert pick_platform(store.fleet.platforms(), None).id == new.id
    assert pick_platform(store.fleet.platforms(), None, OLD).id == old.id
    with pytest.raises(UnknownVersions, match=r"cudnn 3 \(the newest has 2\)"):
        pick_platform(store.fleet.platforms(), None, {"cudnn": "3"})
    Hand(store, old)
    assert pick_platform(store.fleet.platforms(), DEVICE).id == old.id
    assert [len(store.fleet.runners(DEVICE, versions)) for versions in (OLD, NEW)] == [1, 0]
    store.fleet.add_platform(target(name="Other"))
    for device in (None, "typo"):
        with pytest.raises(UnknownDevice, match="card-8sm, other-8sm"):
            pick_platform(store.fleet.platforms(), device)


def test_the_listing_follows_the_winner_under_every_name(store, platform):
    found = [ok("cudnn", 20, baseline=True), ok("ours[tile=4]", 10)]
    store.results.save(platform.id, problem(1), found, "full")
    store.jobs.submit(platform, [Entry(alias(1))])
    listed = store.listing.page().problems
    assert {p.key for p in listed} == {problem(1).key, alias(1).key}
    assert {(p.family, p.time_us, p.gain) for p in listed} == {("ours", 10, 2)}
    store.results.save(platform.id, problem(1), [ok("ours[tile=4]", 30)], "full")
    assert {(p.family, p.gain) for p in store.listing.page().problems} == {("cudnn", 1)}


def test_pages_cover_each_problem_once_in_every_order(store, platform):
    for batch in range(1, 12):
        found = [ok("even" if batch % 2 == 0 else "odd", batch % 3 + 0.1)] if batch > 1 else []
        store.results.save(platform.id, problem(batch), found, "full")
    for sort in get_args(Sort):
        for descending in (False, True):
            order = {"sort": sort, "descending": descending}
            seen, after = store.listing.page(limit=2, **order)
            while after:
                more, after = store.listing.page(limit=2, after=after, **order)
                seen += more
            assert len(seen) == 11
            assert seen == store.listing.page(**order).problems
    times = [p.time_us for p in store.listing.page(sort="time_us", family="even").problems]
    assert times == [0.1, 1.1, 1.1, 2.1, 2.1]
    assert [p.key for p in store.listing.page(search="EVEN i10x").problems] == [problem(10).key]
    assert store.listing.page(search="%").problems == store.listing.page(op="\0").problems == []
    for after in ("?", "é", "W10", store.listing.page(limit=1).next):
        with pytest.raises(InvalidProblem, match="after"):
            store.listing.page(sort="gain", after=after)
