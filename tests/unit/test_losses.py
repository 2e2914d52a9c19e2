"""How many records are lost, going by all the evidence, and when that refuses a source."""

import json
import os
import uuid

import pytest
from inprocess import indexed, published
from kit import compress, examples, flip, overwrite, shard, spoil, start_of, texts, write

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.build import schedule, spans

pytestmark = pytest.mark.slow

PAYLOADS = examples(100)
CLEAN = shard(PAYLOADS)
EVEN = examples(100, 100, first=200)
SERIES = [f"train-{n:05}-of-00004" for n in range(4)]
PAGE = b"<html><body>503</body></html>"


def lost(data, **options):
    totals = indexed(data, **options).report.totals
    return totals.lost_records, totals.lost_records_exact


def refusal(data, **options):
    with pytest.raises(LossError) as failure:
        indexed(data, **options).report.enforce()
    return str(failure.value)


def pointer(size):
    return b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize %d\n" % size


def tfds_info(*lengths, **split):
    split = {"name": "train", "shardLengths": [str(n) for n in lengths], **split}
    return json.dumps({"name": "toy", "splits": [split]}).encode()


@pytest.mark.parametrize(
    ("content", "records"),
    [
        (spoil(PAYLOADS, 5), 1),
        (spoil(PAYLOADS, 0, 5, 6, 99), 4),
        (flip(spoil(PAYLOADS, 5), start_of(PAYLOADS, 5) + 1), 1),
        (flip(spoil(PAYLOADS, 5), start_of(PAYLOADS, 5) + 9), 1),
        (overwrite(CLEAN, start_of(PAYLOADS, 5), bytes(12)), 0),
        (compress(spoil(PAYLOADS, 5), "gzip"), 1),
        (flip(compress(CLEAN, "gzip"), -6), 0),
        (overwrite(shard(EVEN), start_of(EVEN, 10) + 20, bytes(start_of(EVEN, 7))), 8),
    ],
    ids=["payload", "payloads", "length", "its CRC", "header", "gzip", "trailer", "one size"],
)
def test_a_loss_that_can_be_counted_is(data, content, records):
    assert lost(write(data, {"a": content})) == (records, True)
    assert not indexed(data).report.files[0].uncounted_loss


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
def test_any_other_is_estimated(data, encoding):
    content = compress(shard(written := texts(2000)), encoding)
    write(data, {"a": overwrite(content, len(content) // 2, b"\xff" * 4096)})
    (file,) = indexed(data).report.files
    assert file.uncounted_loss
    assert file.lost_records == pytest.approx(len(written) - file.records, rel=0.25)


def test_a_cut_record_counts_with_the_length_that_it_claims(data):
    report = indexed(write(data, {"a": shard([b"small", bytes(100_000)])[:100]})).report
    assert report.totals.loss_percent > 99 and lost(data) == (1, False)


@pytest.mark.parametrize("bad", [pointer(len(CLEAN)), PAGE, CLEAN[:50], None])
def test_three_of_four_shards_are_three_quarters(data, bad):
    write(data, {SERIES[0]: CLEAN, **dict.fromkeys(SERIES[1:] if bad else (), bad)})
    assert indexed(data).report.totals.loss_percent == pytest.approx(75)
    assert "about 300 records and 75%" in refusal(data, max_loss=1)


@pytest.mark.parametrize(
    "name",
    ["a-0000{}-of-00004-{}abc.tfrec", "a-0{}-of-04-1{}.tfrec", "{1}/a-0000{0}-of-00004"],
)
def test_members_of_a_series_may_differ_in_ending_or_folder(data, name):
    names = [name.format(n, n * 37) for n in range(4)]
    assert lost(write(data, dict.fromkeys(names, CLEAN))) == (0, True)
    (data / names[2]).unlink()
    assert len(indexed(data).report.missing) == 1


def test_series_of_one_name_in_two_folders_do_not_fill_each_others_gaps(data):
    write(
        data,
        {
            f"{folder}/{SERIES[n]}": CLEAN
            for folder, first in (("a", 0), ("b", 1))
            for n in range(first, first + 3)
        },
    )
    assert indexed(data).report.missing == [f"a/{SERIES[3]}", f"b/{SERIES[0]}"]


def test_unpadded_numbers_and_a_source_that_is_one_shard(data):
    write(data, {f"a-{n}-of-12": CLEAN for n in range(12) if n != 3})
    assert indexed(data).report.missing == ["a-3-of-12"] and lost(data / "a-1-of-12") == (0, True)


@pytest.mark.parametrize("bad", [pointer(len(CLEAN)), PAGE])
def test_a_failed_copy_counts_in_a_set_of_any_name(data, bad):
    write(data, {"part-00000": CLEAN, "part-00001": bad, "index.html": PAGE})
    assert "about 100 records and 50%" in refusal(data, max_loss=1)


def test_damaged_shards_do_not_make_a_missing_one_seem_smaller(data):
    write(data, {SERIES[0]: CLEAN, SERIES[1]: CLEAN[:999]})
    report = indexed(data).report
    assert report.totals.absent_bytes - report.files[1].absent_bytes == 2 * len(CLEAN)


def test_an_empty_file_passes_a_limit_of_0(data):
    indexed(
        write(data, {SERIES[0]: CLEAN, **dict.fromkeys(SERIES[1:], b"")}), max_loss=0
    ).report.enforce()


def test_gaps_count_beyond_those_that_are_listed(data):
    totals = indexed(write(data, {"a-00000-of-50000": CLEAN})).report.totals
    assert (totals.missing_shards, totals.lost_records) == (49_999, 4_999_900)


def test_shards_that_are_meant_to_be_missing_are_excluded(data):
    write(data, {SERIES[0]: CLEAN})
    assert "--exclude" in refusal(data, max_loss=0)
    indexed(data, max_loss=0, exclude=["train-0000[1-3]*"]).report.enforce()


@pytest.mark.parametrize(
    "second", [shard(PAYLOADS[:70]), CLEAN[:-4000], CLEAN[:999] + CLEAN[9999:], b"", PAGE, None]
)
def test_tfds_counts_make_a_loss_exact(data, second):
    names = [f"toy-train.tfrecord-0000{n}-of-00002" for n in range(2)]
    write(data, {"dataset_info.json": tfds_info(100, 100), names[0]: CLEAN})
    report = indexed(write(data, {} if second is None else {names[1]: second})).report
    assert lost(data) == (missing := 200 - report.totals.records, True)
    assert report.totals.loss_percent == pytest.approx(missing / 2, rel=0.15)
    assert names[1] in refusal(data, max_loss=1)


@pytest.mark.parametrize(
    "template", ["../{SHARD_INDEX}", "/etc/x", "a\0b", "\ud800", "a\nb", "x" * 9999, "{SPLIT}" * 30]
)
def test_names_from_tfds_are_not_trusted(data, template):
    info = tfds_info(5, filepathTemplate=template, name="t" * 200)
    report = indexed(write(data, {"a": CLEAN, "dataset_info.json": info})).report
    assert not report.missing and not report.totals.lost_records
    assert report.to_json()["unusable_tfds"] == ["dataset_info.json"]


@pytest.mark.parametrize("span", [spans.SPAN, 2000])
@pytest.mark.parametrize(
    ("size", "shown"),
    [
        (start_of(PAYLOADS, 70), 0),
        (start_of(PAYLOADS, 70) + 30, 1),
        (50, 1),
        (0, 0),
    ],
)
@pytest.mark.parametrize("name", ["a.tfrecord", "unnamed"])
def test_a_cut_is_remembered_until_it_is_accepted(
    data, tmp_path, monkeypatch, span, size, shown, name
):
    monkeypatch.setattr(spans, "SPAN", span)
    indexed(write(data, {name: CLEAN, "other": CLEAN}))
    os.truncate(data / name, size)
    for options in ({}, {}, {"rescan": True}):
        assert lost(data) == (30 if size > 50 else 100, True)
        assert "--accept-changes" in refusal(data, max_loss=10, **options)
    indexed(data, accept_changes=True)
    accepted = indexed(data)
    assert not accepted.catalog.rows[name].known_size
    # All that counts now is what the file itself shows, as it would in a new index.
    assert lost(data) == lost(data, folder=tmp_path / "new index")
    assert lost(data)[0] == shown


@pytest.mark.usefixtures("no_parity")
@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize(("before", "after"), [((), (0,)), ((0,), ()), ((2,), ()), ((0,), (1,))])
def test_a_cut_is_seen_though_the_first_records_are_damaged(data, encoding, before, after):
    indexed(write(data, {"a": compress(spoil(PAYLOADS, *before), encoding)}))
    write(data, {"a": compress(spoil(PAYLOADS[:70], *after), encoding)})
    assert lost(data)[0] == 30 + len(after)
    indexed(write(data, {"a": compress(spoil(PAYLOADS, 0), encoding)}))
    assert lost(write(data, {"a": compress(shard(EVEN[:20]), encoding)}))[0] == 0  # written anew


def test_the_memory_of_a_cut_outlasts_a_kill_and_is_published(data, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN", 1000)
    indexed(write(data, {"a": CLEAN}))
    os.truncate(data / "a", start_of(PAYLOADS, 70))

    def interrupted(emit, location, begun, start, guess):
        if start > 5000 and not guess:
            raise RuntimeError
        return (
            spans.Span.nothing() if guess else spans.scan_span(emit, location, begun, start, guess)
        )

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(schedule, "scan_span", interrupted)
        patch.setattr(schedule, "_COMMIT_BYTES", -1)
        indexed(data)
    assert lost(data, folder=published(data, tmp_path / "out"), frozen=True) == (30, True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (CLEAN, shard(examples(20, first=500))),
        (CLEAN, compress(CLEAN, "gzip")),
        (spoil(PAYLOADS, 99), shard(PAYLOADS[:99])),
    ],
    ids=["other records", "compressed", "cleaned"],
)
def test_a_smaller_file_need_not_be_a_loss(data, before, after):
    indexed(write(data, {"a": before}))
    assert lost(write(data, {"a": after})) == (0, True)


def test_a_shard_that_is_restored_is_no_loss_any_more(data):
    for content in (CLEAN, b"", CLEAN[:999], CLEAN):
        assert bool(lost(write(data, {"a.tfrecord": content}))[0]) == (content != CLEAN)


def test_a_deleted_shard_of_a_series_stays_a_loss_and_any_other_is_mentioned_once(data):
    indexed(write(data, {**dict.fromkeys(SERIES, CLEAN), SERIES[1]: CLEAN * 3, "val": CLEAN}))
    for name in (SERIES[1], "val"):
        (data / name).unlink()
    assert [indexed(data).report.gone for _ in range(2)] == [["val"], []]
    assert lost(data) == (300, True)


@pytest.mark.parametrize(
    ("good", "bad", "content", "is_refused"),
    [
        ("train-0-of-1", "discarded-0-of-1", b"", False),
        ("train.tfrecord", "val.tfrecord.gz", compress(b"", "gzip"), False),
        ("trainaa.tfrecord", "traindq.tfrecord", PAGE, False),
        (*(f"part-{uuid.UUID(int=7**n)}.tfrecord" for n in (44, 45)), PAGE, False),
        ("val.tfrecord", "train.tfrecord", PAGE, True),
        ("valid.tfrecord", "train.tfrecord", PAGE, True),
        ("a/trainaa.tfrecord", "b/trainab.tfrecord", PAGE, True),
    ],
)
def test_a_source_is_refused_only_if_a_job_would_get_no_data(data, good, bad, content, is_refused):
    write(data, {good: CLEAN, bad: content})
    if is_refused:
        assert f"1 set with no records: {bad}" in refusal(data)
    else:
        indexed(data).report.enforce()


def test_one_bad_file_among_several_names_of_any_length(data):
    write(data, {"cats.tfrecord": CLEAN, "birds.tfrecord": CLEAN, "horses.tfrecord": PAGE})
    indexed(data).report.enforce()


def test_a_row_that_an_older_release_stored_is_examined_once_and_not_scanned(data, monkeypatch):
    write(data, {"a": CLEAN[:5000] + CLEAN, "b": spoil(PAYLOADS, 1)})
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "needs_examining", lambda row: False)
        assert indexed(data).report.totals.records > 199
    monkeypatch.setattr(schedule, "scan_file", lambda *_: pytest.fail("scanned"))
    assert indexed(data).report.totals.records == 199 and lost(data) == (1, True)
    monkeypatch.setattr(schedule, "examine", lambda *_: pytest.fail("examined again"))
    assert lost(data) == (1, True)
