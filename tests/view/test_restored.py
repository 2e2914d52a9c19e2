"""What comes back with no second copy, and what must not."""

import os
import random
from contextlib import closing, suppress
from unittest import mock

import pytest
from damage import like_a_flipped_footer, xor
from inprocess import dataset_of, indexed, published, read, read_all, view_of
from kit import (
    MIB,
    compress,
    examples,
    flip,
    frame,
    inflate,
    labels,
    overwrite,
    parse,
    replace,
    rot,
    shard,
    spoil,
    start_of,
    texts,
    wait_for,
    without,
    write,
)

from tfrecordfs.index.build import schedule, spans
from tfrecordfs.index.records import parity
from tfrecordfs.index.restore import rot as rot_module
from tfrecordfs.index.storage.map_blocks import with_short_tags

pytestmark = pytest.mark.usefixtures("pauses")

PAYLOADS = examples(3000, (200, 1400))
CLEAN = shard(PAYLOADS)
PAGE = bytes(4096)


def restored(source, folder=None, **options):
    totals = indexed(source, folder, **options).report.totals
    return totals.records, totals.restored_records, totals.lost_records


@pytest.mark.parametrize("bit", range(8))
@pytest.mark.parametrize(
    ("encoding", "at"), [("gzip", 0), ("gzip", 2), ("gzip", 3), ("zlib", 0), ("zlib", 1)]
)
def test_a_flip_in_the_header_of_a_stream(data, encoding, at, bit):
    write(data, {"a.gz": flip(compress(shard(texts(50)), encoding), at, bit)})
    with view_of(data) as view:
        assert parse(inflate(read(view, "a.gz"), encoding)) == texts(50)


@pytest.mark.parametrize("size", [0, 1000, 3 * MIB])
@pytest.mark.parametrize("damage", ["length", "header", "footer"])
@pytest.mark.parametrize("others", [0, 2])
def test_the_framing_of_a_record_of_any_size(data, size, damage, others):
    content = shard([*(examples(1, size) if size else [b""]), *examples(others)])
    footer = len(content) - len(shard(examples(others))) - 1
    at, new = {"length": (1, b"\x77"), "header": (0, bytes(12)), "footer": (footer, b"")}[damage]
    write(data, {"a.tfrecord": overwrite(content, at, new) if new else flip(content, at)})
    with view_of(data) as view:
        assert read(view, "a.tfrecord") == content and view.stats.restored_records == 1


def test_a_header_that_was_ruined_with_the_record_before_it(data):
    write(data, {"a": overwrite(CLEAN, start_of(PAYLOADS, 8) - 50, bytes(62))})
    with view_of(data) as view:
        assert parse(read(view, "a")) == without(PAYLOADS, 7)


@pytest.mark.parametrize("zeros", [1, 9, 12])
def test_a_header_in_which_a_page_of_zeros_ends(data, zeros):
    start, stop = start_of(PAYLOADS, 3) + 100, start_of(PAYLOADS, 9) + zeros
    with view_of(write(data, {"a": overwrite(CLEAN, start, bytes(stop - start))})) as view:
        assert parse(read(view, "a")) == without(PAYLOADS, *range(3, 9))


def test_the_last_headers_before_padding(data):
    damaged = CLEAN + bytes(100)
    for number in (2998, 2999):
        damaged = overwrite(damaged, start_of(PAYLOADS, number), b"twelve bytes")
    assert restored(write(data, {"a": damaged}))[:2] == (3000, 2)


def test_nested_records_stay_in_their_restored_record(data):
    content = shard([b"first", shard(examples(5)), b"last"])
    with view_of(write(data, {"a": overwrite(content, 21, bytes(12))})) as view:
        assert read(view, "a") == content


@pytest.mark.parametrize("damage", ["payload", "two bits of the footer", "header and footer"])
def test_what_a_record_cant_prove_is_lost(data, damage):
    header, footer = start_of(PAYLOADS, 5), start_of(PAYLOADS, 6) - 4
    write(
        data,
        {
            "a": {
                "payload": spoil(PAYLOADS, 5),
                "two bits of the footer": xor(CLEAN, footer, b"\3"),
                "header and footer": flip(flip(CLEAN, header), footer),
            }[damage]
        },
    )
    assert restored(data) == (2999, 0, 1)


def test_a_restored_shard_has_the_fingerprint_of_a_whole_one(data, tmp_path):
    whole = write(tmp_path / "whole", {"a": CLEAN, "b.gz": compress(shard(texts(99)), "gzip")})
    write(data, {"a": flip(CLEAN, 3), "b.gz": flip((whole / "b.gz").read_bytes(), 3, 2)})
    with view_of(whole) as one, view_of(data) as other:
        assert one.contents.fingerprint == other.contents.fingerprint


def test_twins_stay_whole_and_content_is_read_with_its_patches(data, tmp_path):
    images = examples(200, 300)
    write(data, {"x": flip(spoil(images, 90), 0), "y": flip(shard(labels(200)), 0)})
    with view_of(data, tmp_path / "index") as view:
        assert parse(read(view, "x")) == without(images, 90)
        assert parse(read(view, "y")) == without(labels(200), 90)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("at", [0, MIB - 1000, -4096])
def test_a_page_that_rots_under_an_open_file(data, tmp_path, encoding, at):
    write(data, {"a": (content := compress(CLEAN, encoding, 1))})
    with view_of(data, tmp_path / "index", exact=["a"]) as view, closing(view.open("a")) as file:
        rot(data / "a", at % len(content), PAGE)
        assert read_all(file) == content
        stats = view.stats
        assert stats.restored_records and not (stats.substituted_records or stats.healed_reads)
        told = stats.restored_records
        assert view.reload().totals.lost_records == 0 and read(view, "a") == content
        assert encoding != "none" or stats.restored_records == told


def test_the_count_is_that_of_the_records_which_were_hit(data, tmp_path):
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    rot(data / "a", start_of(PAYLOADS, 10) + 20)
    rot(data / "a", start_of(PAYLOADS, 12) + 20)
    assert restored(data, tmp_path / "index", rescan=True) == (3000, 2, 0)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("mtime", ["kept", "new"])
def test_each_rescan_keeps_what_was_restored_and_renews_the_parity(data, tmp_path, encoding, mtime):
    write(data, {"a": (content := compress(CLEAN, encoding, 1))})
    indexed(data, tmp_path / "index")
    for number in range(3):
        rot(data / "a", 40_960 * number, PAGE)
        if mtime == "new":
            os.utime(data / "a", (number, number))
        for _ in range(2):
            with view_of(data, tmp_path / "index", rescan=True) as view:
                assert read(view, "a") == content and not view.news.suspects
    write(data, {"a": content})
    assert not indexed(data, tmp_path / "index").catalog.patched()


def test_what_was_restored_outlasts_a_loss_beside_it(data, tmp_path):
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    rot(data / "a", start_of(PAYLOADS, 10) + 20)
    assert restored(data, tmp_path / "index", rescan=True) == (3000, 1, 0)
    rot(
        data / "a",
        start_of(PAYLOADS, 100),
        bytes(start_of(PAYLOADS, 130) - start_of(PAYLOADS, 100)),
    )
    assert restored(data, tmp_path / "index", rescan=True)[:2] == (2970, 1)


def test_framing_and_one_run_together(data):
    with view_of(write(data, {"a": CLEAN})) as view:
        for number in (3, 50, 700):
            rot(data / "a", start_of(PAYLOADS, number) - 4, bytes(16))
        rot(data / "a", start_of(PAYLOADS, 400) + 30)
        assert read(view, "a") == CLEAN and view.stats.restored_records == 7


@pytest.mark.parametrize(
    "change", [b"\1" + bytes(4094) + b"\1", b"\xff" * 4096], ids=["ends", "even"]
)
def test_a_run_that_hides_its_start_or_its_place(data, change):
    with view_of(write(data, {"a": CLEAN})) as view:
        rot(data / "a", 0, xor(CLEAN, 1_500_000, change))
        assert read(view, "a") == CLEAN


def test_a_written_run_that_ends_in_a_footer(data, tmp_path):
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    replace(data / "a", overwrite(CLEAN, start_of(PAYLOADS, 30) - 4098, b"x" * 4096))
    assert restored(data, tmp_path / "index")[0] == 3000


def test_a_page_of_another_file(data):
    with view_of(write(data, {"a": CLEAN})) as view:
        rot(data / "a", 8192, shard(examples(99, first=9000))[1000:5096])
        assert read(view, "a") == CLEAN


@pytest.mark.usefixtures("no_parity")
@pytest.mark.parametrize("mtime", ["kept", "new"])
def test_the_index_tells_a_bad_payload_from_a_flipped_footer(data, tmp_path, mtime):
    wrong = like_a_flipped_footer(PAYLOADS[5])
    assert frame(wrong)[-4:] == flip(frame(PAYLOADS[5])[-4:], 0)
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    rot(data / "a", start_of(PAYLOADS, 5) + 12, wrong)
    if mtime == "new":
        os.utime(data / "a", (1, 1))
    for _ in range(2):
        assert restored(data, tmp_path / "index", rescan=True) == (2999, 0, 1)


def has_restored_nothing(view):
    """A failed read may leave others that were loading ahead."""
    wait_for(lambda: not view._is_open("a"))
    return not view.stats.restored_by_shard


def edited(encoding, number):
    """Another version of the same size."""
    payloads = [*PAYLOADS]
    payloads[number] = flip(payloads[number], 100)
    return compress(shard(payloads), encoding, 0)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("number", [20, -1])
def test_a_rewritten_shard_is_never_its_old_self(data, tmp_path, encoding, number):
    write(data, {"a": compress(CLEAN, encoding, 0)})
    with view_of(data, tmp_path / "index") as view:
        rot(data / "a", 0, new := edited(encoding, number))
        try:
            assert PAYLOADS[number] not in parse(inflate(read(view, "a"), encoding))
        except OSError:
            assert encoding == "gzip"
        assert has_restored_nothing(view)
    with view_of(data, tmp_path / "index", rescan=True) as view:
        assert read(view, "a") == new


STREAMS = {
    "an old bad record": lambda content: compress(flip(content, 20), "gzip", 0),
    "padding": lambda content: compress(content, "gzip", 0) + bytes(512),
    "members": lambda content: compress(b"", "gzip") + compress(content, "gzip", 0),
    "zlib": lambda content: compress(content, "zlib", 0),
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("number", [20, -1])
@pytest.mark.parametrize("mtime", ["kept", "new"])
def test_nor_is_any_kind_of_stream(data, tmp_path, monkeypatch, kind, number, mtime):
    """Each MiB is a group, so that the change and the trailer can be undone apart."""
    for module in (parity, spans, rot_module):
        monkeypatch.setattr(module, "GROUP", MIB)
    write(data, {"a": STREAMS[kind](CLEAN)})
    with view_of(data, tmp_path / "index", encoding="none") as view:
        with closing(view.open("a")) as file:
            rot(data / "a", 0, STREAMS[kind](new := edited("none", number)))
            if mtime == "new":
                os.utime(data / "a", (1, 1))
            with suppress(OSError):
                read_all(file)
        assert has_restored_nothing(view)
    with view_of(data, tmp_path / "index", rescan=True, encoding="none") as view:
        assert parse(read(view, "a"))[-2999:] == parse(new)[1:] and not view.stats.restored_by_shard


def test_nor_a_stream_whose_new_record_is_damaged(data, tmp_path):
    indexed(write(data, {"a": compress(CLEAN, "gzip", 0)}), tmp_path / "index")
    replace(data / "a", flip(new := edited("gzip", -1), -200))
    with view_of(data, tmp_path / "index") as view:
        assert read(view, "a") == new


@pytest.mark.parametrize("then", ["reload", "mount", "open", "frozen open"])
def test_a_scan_starts_from_all_that_readers_have_restored(data, tmp_path, then):
    folder = published(write(data, {"a": CLEAN}), tmp_path / "published")
    is_frozen = then == "frozen open"
    with view_of(data, folder if is_frozen else tmp_path / "index", frozen=is_frozen) as view:
        for at in (100_000, 1_500_000):
            rot(data / "a", at, bytes(500))
            assert read(view, "a") == CLEAN
        if then == "reload":
            assert view.reload().totals.lost_records == 0
        elif then != "mount":
            with open(data / "a", "ab") as file:
                file.write(b"junk")
        assert read(view, "a") == CLEAN and not view.stats.substituted_records
    assert is_frozen or restored(data, tmp_path / "index")[0] == 3000


@pytest.mark.parametrize("change", ["touch", "growth"])
def test_patches_outlast_a_change_elsewhere(data, tmp_path, change):
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    rot(data / "a", 8192, shard(examples(99, first=9000))[1000:5096] if change == "touch" else PAGE)
    assert restored(data, tmp_path / "index", rescan=True)[1]
    with open(data / "a", "ab") as file:
        file.write(more := shard(examples(5 * (change == "growth"))))
    os.utime(data / "a", (1, 1))
    with view_of(data, tmp_path / "index") as view:
        assert read(view, "a") == CLEAN + more


@pytest.mark.parametrize("damaged", [20, 21, 2000])
def test_nor_is_one_that_was_rewritten_and_then_damaged(data, tmp_path, damaged):
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    replace(data / "a", flip(new := edited("none", 20), start_of(PAYLOADS, damaged) + 30))
    with view_of(data, tmp_path / "index") as view:
        assert parse(read(view, "a")) == without(parse(new), damaged)


def test_old_patches_are_not_laid_over_a_new_version(data, tmp_path):
    one, other = (examples(2000, 500, first) for first in (1000, 5000))
    indexed(write(data, {"a": shard(one)}), tmp_path / "index")
    rot(data / "a", 4096, PAGE)
    assert restored(data, tmp_path / "index", rescan=True)[1]
    rot(data / "a", 0, spoil(other, 1500))
    with view_of(data, tmp_path / "index", rescan=True) as view:
        assert parse(read(view, "a")) == without(other, 1500)


@pytest.mark.usefixtures("no_parity")
def test_a_record_of_another_file_with_the_same_first_byte_of_its_crc(data):
    ours = examples(200, 100, 1000)
    others = (each for each in examples(5000, 100, 5000) if frame(each)[-4] == frame(ours[50])[-4])
    with view_of(write(data, {"a": shard(ours)})) as view:
        rot(data / "a", start_of(ours, 50), frame(foreign := next(others)))
        rot(data / "a", start_of(ours, 100) + 30)
        found = parse(read(view, "a"))
        assert foreign not in found and without(found, 50, 100) == without(ours, 50, 100)


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_one_run_in_each_64_mib(data, tmp_path, jobs):
    rng, group = random.Random(0), parity.GROUP
    content = shard(rng.randbytes(rng.randint(50_000, 1_500_000)) for _ in range(180))
    assert len(content) > 2 * group + MIB
    write(data, {"a": content})
    with view_of(data, tmp_path / "index", jobs=jobs) as view:
        row = view.contents.catalog.rows["a"]
        stripes = [
            view.dataset.map_block(row, name) for name in set(row.blocks) if name in row.parity
        ]
        assert len(stripes) == 3 and sum(map(len, stripes)) < 0.0002 * len(content)
        for at in (group - 2000, 2 * group + 5000):
            rot(data / "a", at, rng.randbytes(4096))
        assert read(view, "a") == content
    with view_of(data, tmp_path / "index", jobs=jobs) as view:
        for at in (group - 9000, group + 9000):
            rot(data / "a", at, rng.randbytes(4096))
        assert read(view, "a") == content and not view.stats.substituted_records


def test_a_rescan_that_is_interrupted_does_not_lose_the_parity(data, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN", MIB // 2)
    indexed(write(data, {"a": CLEAN}), tmp_path / "index")
    rot(data / "a", 4096, PAGE)

    def progress(_, done, total):
        if done > MIB:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), dataset_of(data, tmp_path / "index", rescan=True) as one:
        one.update(progress)
    with view_of(data, tmp_path / "index", rescan=True) as view:
        assert read(view, "a") == CLEAN


def test_a_published_index_restores_in_every_copy_of_the_data(data, tmp_path):
    folder = published(write(data, {"a": flip(CLEAN, 2)}), tmp_path / "published")
    copy = write(tmp_path / "copy", {"a": overwrite(CLEAN, 8192, PAGE)})
    for source in (data, copy):
        with view_of(source, folder, frozen=True) as view:
            assert read(view, "a") == CLEAN


def test_an_old_gap_is_restored_only_by_a_rescan_so_that_no_offset_moves(data, tmp_path):
    write(data, {"a": flip(CLEAN, 0)})
    with mock.patch.object(schedule, "may_need_patches", lambda *_: False):  # as in format 2
        indexed(data, tmp_path / "index")
    with view_of(data, tmp_path / "index") as view:
        rot(data / "a", 40_960, PAGE)
        assert read(view, "a") == shard(PAYLOADS[1:])
    for rescan in (False, True):
        with view_of(data, tmp_path / "index", rescan=rescan) as view:
            assert read(view, "a") == shard(PAYLOADS[not rescan :])


def test_short_tags_give_a_map_block_the_same_name(data):
    with view_of(write(data, {"a": CLEAN})) as view:
        row = view.contents.catalog.rows["a"]
        whole = view.dataset.map_block(row, row.map_blocks)
        short = with_short_tags(whole)
        assert len(whole) - len(short) == 3 * 3000 and with_short_tags(short) == short
