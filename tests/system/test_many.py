"""Very many files: bundles give what one file at a time would."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from driver import COMMAND, cli, report
from kit import holds_open, shard, wait_for, write


def test_the_api_works_in_a_thread_that_outlives_the_main_one(crowd):
    script = """
import sys, threading, tfrecordfs
def job():
    threading.main_thread().join()
    print(tfrecordfs.build_index(sys.argv[1], jobs=1).totals.shards)
threading.Thread(target=job).start()
"""
    result = subprocess.run([sys.executable, "-c", script, crowd], capture_output=True, timeout=100)
    assert result.stdout == b"2503\n", result.stderr


def test_thousands_of_files_are_the_same_when_scanned_stored_and_published(crowd, tmp_path):
    first, again = report(crowd), report(crowd)
    cli("publish", crowd, tmp_path / "published")
    frozen = report(crowd, "--index", tmp_path / "published", "--frozen")
    assert [each["totals"]["scanned_files"] for each in (first, again, frozen)] == [2503, 0, 0]
    assert first["files"] == again["files"] == frozen["files"]
    assert first["sets"] == again["sets"] == frozen["sets"]


def test_a_bad_file_or_a_killed_worker_costs_a_bundle_nothing(data, faulty):
    source, inject = faulty
    write(data, {f"{n:04}.tfrecord": shard([b"x"] * (n % 3 + 1)) for n in range(1200)})
    inject(
        {"name": "0100.tfrecord", "fault": "EIO"},
        {"name": "0200.tfrecord", "fault": "stall", "seconds": 3, "times": 1},
    )
    command = [COMMAND, "index", source, "--jobs", "2", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as indexer:

        def stalled():
            lists = Path(f"/proc/{indexer.pid}/task").glob("*/children")
            helpers = [int(pid) for each in lists for pid in each.read_text().split()]
            return [pid for pid in helpers if holds_open(pid, "0200.tfrecord")]

        os.kill(wait_for(stalled)[0], signal.SIGKILL)
        files = json.loads(indexer.communicate(timeout=100)[0])["files"]
    assert [file["records"] for file in files] == [(n % 3 + 1) * (n != 100) for n in range(1200)]
    assert files[100]["kind"] == "unreadable"
