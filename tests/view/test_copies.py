"""Copies that a restarted download or a ruined stream made are dropped, and nothing else is."""

import io
import random

import pytest
from inprocess import indexed, read, view_of
from kit import (
    MIB,
    compress,
    examples,
    flip,
    overwrite,
    parse,
    shard,
    spoil,
    start_of,
    without,
    write,
)

from tfrecordfs.index.build import spans
from tfrecordfs.index.build.pipe import Pipe

pytestmark = pytest.mark.slow

PAYLOADS = examples(300)
WITH_DUPLICATES = [PAYLOADS[n % 7 if n % 10 == 9 else n] for n in range(300)]


def served(data, content):
    """The payloads from a file, which must be those from a pipe too, and the file's report."""
    with view_of(write(data, {"a.tfrecord": content}), encoding="none") as view:
        payloads, report = parse(read(view, "a.tfrecord")), view.reload()
    assert parse(b"".join(Pipe(io.BytesIO(content)).chunks(lambda _: None))) == payloads
    return payloads, report


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("attempts", [[0.57], [0.3, 0.8], [0.8, 0.3], [0.999]])
def test_a_download_that_began_again_loses_nothing(data, encoding, attempts):
    whole = compress(shard(PAYLOADS), encoding)
    content = b"".join(whole[: int(len(whole) * share)] for share in attempts) + whole
    payloads, report = served(data, content)
    assert payloads == PAYLOADS and "copy" in [skip.reason for skip in report.files[0].skipped]
    totals = report.totals
    assert (totals.lost_records, totals.lost_records_exact, totals.loss_percent) == (0, True, 0)


@pytest.mark.parametrize(
    "written",
    [WITH_DUPLICATES, PAYLOADS[:10] * 30, examples(5, 2 * MIB), examples(3000, 1000)],
    ids=["duplicates", "periodic", "large records", "many segments"],
)
def test_a_restart_gives_just_what_was_written(data, monkeypatch, written):
    monkeypatch.setattr(spans, "SPAN", MIB)
    whole = shard(written)
    assert (
        served(data, whole[: start_of(written, len(written) * 2 // 3) + 30] + whole)[0] == written
    )


@pytest.mark.parametrize("encoding", ["gzip", "zlib"])
def test_a_cut_stream_that_runs_on_through_its_second_download(data, encoding):
    """Both use the same codes, so inflating falls into step again, and gives everything twice."""
    whole = compress(shard(written := [b"%05d" % n for n in range(2000)]), encoding)
    for at in range(3000, 3040, 5):
        assert served(data, whole[:at] + whole)[0] == written


def test_a_download_that_went_on_from_too_early(data):
    whole = shard(PAYLOADS)
    payloads, report = served(data, whole[:30_000] + whole[20_000:])
    assert payloads == PAYLOADS and report.totals.lost_records == 0


@pytest.mark.parametrize("head", [bytes(4096), b"\xff" * 20])
def test_a_second_download_brings_what_the_first_had_lost(data, head):
    whole = shard(PAYLOADS)
    assert sorted(served(data, overwrite(whole, 0, head)[:30_001] + whole)[0]) == sorted(PAYLOADS)


def test_a_seam_that_looks_like_one_bad_record(data):
    whole = shard(written := examples(300, 100, first=200))
    size = start_of(written, 1)
    payloads, report = served(data, whole[: 200 * size + 50] + whole[100 * size + 50 :])
    assert payloads == written and report.totals.lost_records == 0


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
def test_a_finished_download_and_part_of_another(data, encoding):
    whole = compress(shard(PAYLOADS), encoding)
    assert served(data, whole + whole[:20_001])[0] == PAYLOADS


@pytest.mark.parametrize(("origin", "place"), [(2, 8), (8, 2)])
def test_a_page_in_the_wrong_place_is_a_loss(data, origin, place):
    whole = shard(PAYLOADS)
    payloads, report = served(data, overwrite(whole, place * 4096, whole[origin * 4096 :][:4096]))
    assert len(set(payloads)) == len(payloads)
    assert report.totals.lost_records == pytest.approx(300 - len(payloads), rel=0.3)


@pytest.mark.parametrize("epochs", [2, 3])
@pytest.mark.parametrize("at", [20_000, 70_000])
def test_data_that_repeats_itself_loses_only_what_is_zeroed(data, epochs, at):
    payloads, _ = served(data, overwrite(shard(PAYLOADS * epochs), at, bytes(4096)))
    assert len(payloads) > 300 * epochs - 35


@pytest.mark.parametrize("bad", [(0, 50), (49,), (19, 79)])
def test_data_of_one_size_that_repeats_itself_loses_only_its_bad_records(data, bad):
    written = examples(10, 100, first=200) * 10
    assert served(data, spoil(written, *bad))[0] == without(written, *bad)
    assert served(data, shard(written)[:-3])[0] == written[:-1]


def test_a_second_download_that_is_damaged_or_cut_adds_what_it_can(data):
    first = spoil(PAYLOADS, 20)[: start_of(PAYLOADS, 100) + 30]
    payloads, _ = served(data, first + spoil(PAYLOADS, 50, 200))
    assert sorted(payloads) == sorted(without(PAYLOADS, 200))
    payloads, report = served(data, first + shard(PAYLOADS)[: start_of(PAYLOADS, 10) + 30])
    assert payloads == without(PAYLOADS[:100], 20) and not report.totals.lost_records_exact


def downloaded_again(rng, written):
    """Two to four attempts, the last of them whole, each with a few records of its own spoilt.

    Returns the file, and the records that some attempt has brought intact.
    """
    content, brought = b"", set()
    cuts = [rng.randrange(3, len(written)) for _ in range(rng.randint(1, 3))]
    common = rng.sample(range(1, len(written)), rng.randint(0, 2))
    for cut in [*cuts, len(written)]:
        bad = {*common, *rng.sample(range(2, len(written)), rng.randint(0, 3))}
        part = rng.randrange(13, 50)
        content += spoil(written, *bad)[: start_of(written, cut) + part]
        brought |= set(range(cut)) - bad
    return content, [written[number] for number in brought]


@pytest.mark.parametrize("count", [20, 200])
def test_downloads_that_began_again_give_each_record_once_and_count_the_rest(data, count):
    rng, written = random.Random(count), examples(count, (40, 900))
    cases = {f"{n:03}.tfrecord": downloaded_again(rng, written) for n in range(150)}
    write(data, {name: content for name, (content, _) in cases.items()})
    with view_of(data) as view:
        for file in view.reload().files:
            brought = cases[file.path][1]
            assert sorted(parse(read(view, file.path))) == sorted(brought), file.path
            assert file.lost_records == count - len(brought), file.path


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_true_duplicates_stay_in_an_intact_shard(data, encoding):
    assert served(data, compress(shard(PAYLOADS * 2), encoding))[0] == PAYLOADS * 2


@pytest.mark.parametrize("written", [WITH_DUPLICATES, PAYLOADS[:1] * 300])
def test_true_duplicates_stay_beside_other_damage(data, written):
    at = start_of(written, 101)
    assert served(data, spoil(written, 8))[0] == without(written, 8)
    assert served(data, shard(written)[:at] + b"junk" * 9 + shard(written)[at:])[0] == written
    assert served(data, compress(shard(written), "gzip", close=False))[0] == written


def test_the_map_of_a_damaged_shard_with_no_copies_is_not_made_again(data, monkeypatch):
    write(data, {"a": overwrite(flip(shard(PAYLOADS), 50), 9000, random.Random(0).randbytes(999))})
    examined = indexed(data).catalog.rows["a"]
    monkeypatch.setattr("tfrecordfs.index.build.schedule.needs_examining", lambda row: False)
    scanned = indexed(data, rescan=True).catalog.rows["a"]
    assert examined.examined and not scanned.examined and examined.same_content(scanned)
