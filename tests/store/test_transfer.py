import gzip
import io
from pathlib import Path

import pytest

from convkernels.choose import Ban
from convkernels.result import Result
from convkernels.variant import Variant
from convtune.store import Entry, InvalidImport
from tests.store.samples import DEVICE, alias, entries, form_key, ok, problem, target

VERSION_1 = Path(__file__).with_name("export_version_1.jsonl").read_bytes()


def export(store):
    return b"".join(store.transfer.export())


def merge(store, data):
    return store.transfer.merge(io.BytesIO(data))


def test_everything_moves_between_databases(store, platform, other_store):
    for batch in range(1, 61):
        found = [ok("ours", batch), ok("cudnn[engine=1]", 30, {"cudnn": "1"}, baseline=True)]
        store.results.save(platform.id, problem(batch), found, "full")
    store.jobs.submit(platform, [Entry(alias(1))])
    store.rules.pin(DEVICE, problem(100), Variant.of("ours"), "line\nbreak\u2028")
    store.rules.ban(None, Ban("cudnn", Variant.of("cudnn", engine=1), {"cudnn": "1"}), "why")
    data = export(store)
    assert merge(other_store, data) == (120, 1, 1)
    assert merge(other_store, data) == merge(store, export(other_store)) == (0, 0, 0)
    assert export(other_store) == data
    assert other_store.listing.page() == store.listing.page()
    assert other_store.jobs.submit(platform, entries(*range(1, 61))).status == "done"


def test_the_later_result_and_pin_stay(store, platform, other_store):
    other_store.fleet.add_platform(target())
    for step, (where, batch) in enumerate(
        [(store, 1), (other_store, 1), (other_store, 2), (store, 2)]
    ):
        where.results.save(platform.id, problem(batch), [ok("ours", step + 1)], "full")
        where.rules.pin(DEVICE, problem(batch), Variant.of("ours", step=step + 1))
    assert merge(store, export(other_store)) == (1, 1, 0)
    keys = [form_key(1), form_key(2)]
    assert [store.results.winners(platform, keys)[key].time_us for key in keys] == [2, 4]
    assert [store.rules.pinned(DEVICE, keys)[key]["step"] for key in keys] == [2, 4]


def test_a_wrong_verdict_outlasts_a_later_pass_elsewhere(store, platform, other_store):
    wrong = Result(algorithm=Variant.of("ours"), status="wrong", reason="a race")
    store.results.save(platform.id, problem(1), [wrong], "full")
    other_store.fleet.add_platform(target())
    other_store.results.save(platform.id, problem(1), [ok("ours", 5)], "full")
    for into, source in [(store, other_store), (other_store, store)]:
        merge(into, export(source))
        assert into.results.of(DEVICE, form_key(1)) == [wrong]
        assert into.results.winners(platform, [form_key(1)]) == {}


@pytest.mark.parametrize(
    "saved",
    [
        VERSION_1,
        b"\xef\xbb\xbf" + VERSION_1.replace(b"\n", b"\r\n"),
        b"\n" + VERSION_1.replace(b"\n", b"\n\n").rstrip(),
        VERSION_1 * 2,
        VERSION_1.replace(
            b'{"format": "convtune", "version": 1}', b'{"version":1,"format":"convtune"}'
        )
        * 2,
    ],
    ids=["clean", "windows", "blank lines", "concatenated", "keys reordered"],
)
def test_a_file_of_version_1_is_read_however_it_was_saved(other_store, saved):
    assert merge(other_store, saved) == (2, 1, 1)
    assert export(other_store) == VERSION_1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (VERSION_1[:-20], "line 5: is cut off"),
        (VERSION_1.partition(b"\n")[2], "line 1: is not the header"),
        (VERSION_1.replace(b'"version": 1', b'"version": 2'), "line 1: .* version 2 .* upgrade"),
        (VERSION_1.decode().encode("utf-16"), "line 1: is in UTF-16"),
        (gzip.compress(VERSION_1, mtime=0), "line 1: is compressed"),
        (VERSION_1.replace(b'"cudnn":"1","ours"', b'"cudnn":"2","ours"'), "line 3: no earlier"),
        (VERSION_1.replace(b'"engine":1', b'"engine":"1;"'), "line 3: .*engine"),
        (VERSION_1.replace(b'"time_us":10.0', b'"time_us":-1'), "line 3: .*time_us"),
        (VERSION_1.replace(b',"time_us":10.0', b""), "line 3: .*lacks its time"),
        (VERSION_1.replace(b"i2x8x8x8", b"i2x8x1x1"), "line 4: .*filter"),
        (VERSION_1.replace(b'"fma_tflops":1.0', b'"fma_tflops":0'), "line 2: .*out of range"),
        (VERSION_1 + b'{"type":"job"}', "line 6: .*job"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_line_and_changes_nothing(other_store, data, message):
    with pytest.raises(InvalidImport, match=message):
        merge(other_store, data)
    assert other_store.changes(0).revision == 0
