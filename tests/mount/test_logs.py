"""TensorBoard's event files, which grow while they are read."""

import os

import pytest
from driver import cli, digests
from kit import MIB, examples, frame, inflate, shard, spoil, wait_for, without, write

LOG = "logs/events.out.tfevents.1700000000.host"
EVENTS = [*examples(20), bytes(2 * MIB), *examples(5, first=20)]
STARTS = {
    "whole": (shard(EVENTS[:9]), EVENTS[:9], 9),
    "empty": (b"", [], 0),
    "half written": (shard(EVENTS[:9])[:-30], EVENTS[:8], 8),
    "half of the first": (frame(EVENTS[0])[:20], [], 0),
    "damaged": (spoil(EVENTS[:9], 3), without(EVENTS[:9], 3), 9),
}


@pytest.mark.parametrize("start", STARTS)
def test_an_open_log_gives_each_record_that_is_finished(data, mount, binding, start):
    raw, kept, written = STARTS[start]
    view = mount(write(data, {"train": shard(EVENTS[:1]), LOG: raw}), "--encoding", "gzip")
    rest = shard(EVENTS)[len(raw) :]
    with open(view / LOG, "rb", buffering=0) as reader, open(data / LOG, "ab", 0) as writer:
        assert reader.read() == shard(kept)
        writer.write(rest[:-3])
        assert reader.read() == shard(EVENTS[written:-1])
        writer.write(rest[-3:])
        assert reader.read() == frame(EVENTS[-1])
        wait_for(lambda: os.fstat(reader.fileno()).st_size > 2 * MIB)
    assert (view / LOG).read_bytes() == shard(kept + EVENTS[written:])


def test_tensorflow_reads_what_follows_new_damage_once_it_opens_the_log_again(tf2, data, mount):
    view = mount(write(data, {LOG: shard(EVENTS[:9])}), "--max-loss", 0)
    with open(view / LOG, "rb", buffering=0) as reader, open(data / LOG, "ab", 0) as writer:
        writer.write(spoil(EVENTS[9:15], 2))
        assert reader.read() == shard(EVENTS[:11])
    assert tf2.read(data / LOG)[1]
    assert tf2.read(view / LOG) == (digests(without(EVENTS[:15], 11)), None)


def test_a_job_may_add_to_a_log_and_remove_it(data):
    write(data, {"train": shard(EVENTS[:1]), LOG: spoil(EVENTS[:9], 3), f"{LOG}.v2": b""})
    script = f"echo more >> {LOG} && echo more >> {LOG}.v2 && rm -r logs"
    cli("run", "--in-place", data, "--", "sh", "-c", script, cwd=data)
    assert os.listdir(data) == ["train"]


def test_cat_compresses_a_log_if_it_is_asked_to(data):
    write(data, {LOG: shard(EVENTS[:9])})
    output = cli("cat", data / LOG, "--encoding", "gzip", text=False).stdout
    assert inflate(output, "gzip") == shard(EVENTS[:9])


def test_run_does_not_deny_the_loss_of_a_log_that_is_cut_under_it(data):
    write(data, {"train": shard(EVENTS[:1]), LOG: shard(EVENTS[:9])})
    script = f'truncate -s -20 "{data}/{LOG}" && cat {{}}/{LOG} > /dev/null'
    assert "No training record was lost." in cli("run", data, "--", "sh", "-c", script).stderr
