"""What a job is told: the receipt, the last lines of `run`, and the guards for evaluation."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from driver import COMMAND, cli, started, status
from kit import compress, examples, parse, raises_eio, rot, shard, spoil, start_of, write

from tfrecordfs.index.judge.losses import how_many

TRAIN, VALIDATION = examples(200, 50), examples(200, 50, first=1000)
READ_LATER = ["sh", "-c", 'echo; read line; cat "$@" > seen', "sh"]


@pytest.fixture
def source(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(data, {"train-0": spoil(TRAIN, 3), "validation-0": shard(VALIDATION)})


def receipt():
    return json.loads(Path("receipt").read_text())


def read_after_rot(*options, names=("train-0", "validation-0")):
    """Record 10 of each shard goes bad once the command has started."""
    paths = [Path("data", name) for name in names]
    command = ["--receipt", "receipt", "--", *READ_LATER, *paths]
    with started("run", "--in-place", "data", *options, *command) as job:
        job.stdout.readline()
        assert receipt()["ended"] is None and not receipt()["complete"]
        assert receipt()["fingerprint"]
        for path in paths:
            rot(path, start_of(TRAIN if "train" in path.name else VALIDATION, 10) + 20)
        said = job.communicate("\n", timeout=60)[1]
    return job.returncode, said


@pytest.mark.usefixtures("no_parity")
def test_the_receipt_has_the_losses_and_every_stand_in_with_its_donor(source, mount):
    (source / "validation-0").rename(source / "more-0")
    fingerprint = status(mount(source))["fingerprint"]
    code, said = read_after_rot(names=("train-0", "more-0"))
    found, seen = receipt(), parse(Path("seen").read_bytes())
    assert (code, found["exit_code"], found["complete"]) == (0, 0, True)
    assert (found["fingerprint"], found["totals"]["lost_records"]) == (fingerprint, 1)
    (loss,) = found["losses"]
    assert (loss["path"], loss["skipped"][0]["offset"]) == ("train-0", start_of(TRAIN, 3))
    first = {"train-0": 0, "more-0": 199}
    assert [(each["shard"], each["record"]) for each in found["substitutions"]] == [
        ("train-0", 9),
        ("more-0", 10),
    ]
    log = Path(found["log"]).read_text()
    for each in found["substitutions"]:
        donor = seen[first[each["donor_shard"]] + each["donor_record"]]
        assert seen[first[each["shard"]] + each["record"]] == donor
        assert f"{each['record']} by record {each['donor_record']}" in log
    last = said.splitlines()[-1]
    assert last == f"tfrecordfs: 1 record dropped, 2 records substituted. Log: {found['log']}"


def test_the_receipt_has_more_stand_ins_than_status_lists(source):
    payloads = examples(22_000, 8, first=20_000)
    path = write(source, {"many": shard(payloads)}) / "many"
    zero = (
        f"import os; at = os.stat('{path}'); "
        f"os.pwrite(os.open('{path}', os.O_WRONLY), bytes({start_of(payloads, 11_000)}), 0); "
        f"os.utime('{path}', ns=(at.st_atime_ns, at.st_mtime_ns))"
    )
    command = [sys.executable, "-c", f"{zero}; open('{{}}/many', 'rb').read()"]
    cli("run", source, "--max-stand-ins=60", "--receipt=receipt", "--", *command)
    assert sorted(each["record"] for each in receipt()["substitutions"]) == list(range(11_000))


def test_the_receipt_is_written_however_it_ends(source):
    def ending(*args, code):
        cli("run", "--receipt", "receipt", *args, code=code)
        assert receipt()["exit_code"] == code and receipt()["ended"]
        return receipt()

    assert ending(source, "--", "sh", "-c", "kill -9 $$", code=137)["fingerprint"]
    assert ending(source, "--", "no-such-command", code=127)["complete"]
    refused = ending(source, "--max-loss=0", "--", "true", code=3)
    assert "--max-loss" in refused["error"] and refused["losses"][0]["path"] == "train-0"
    assert ending("absent", "--", "true", code=1)["command_exit_code"] is None
    with started("run", source, "--receipt=receipt", "--", "sh", "-c", "echo {}; read x") as job:
        os.kill(status(job.stdout.readline().strip())["pid"], signal.SIGKILL)
        assert "The daemon ended before the command" in job.communicate("\n", timeout=30)[1]
    assert not receipt()["complete"] and receipt()["fingerprint"]
    cli("run", source, "--receipt=cache/r", "--", "rm", "cache/r")
    assert json.loads(Path("cache/r").read_text())["ended"]
    write(source, {"more.gz": compress(shard(TRAIN), "gzip")})
    for path, code in (("absent/receipt", 1), ("data/train-0", 2), ("data/more.gz", 2)):
        result = cli("run", source, "--receipt", path, "--", "echo", "ran", code=code)
        assert path in result.stderr and result.stdout == ""
    assert (source / "train-0").read_bytes() == spoil(TRAIN, 3)


@pytest.mark.parametrize("then", ["cat {}/validation-0", f"{COMMAND} reload {{}}"])
@pytest.mark.usefixtures("no_parity")
def test_a_shard_that_is_replaced_by_a_damaged_copy_counts_as_a_loss(source, then):
    (source / "train-0").unlink()
    Path("copy").write_bytes(spoil(VALIDATION, 5, 6))
    script = f"mv copy data/validation-0; {then} > seen"
    *warnings, last = cli("run", source, "--", "sh", "-c", script).stderr.splitlines()
    assert "pass --exact 'validation-*'" in "".join(warnings[-2:]) and "2 records dropped" in last


def test_exact_shards_are_in_doubt_if_the_mount_ends_first(source):
    cli("run", source, "--exact=val*", "--", COMMAND, "unmount", "{}", code=3)


def test_a_failed_command_that_opened_nothing_is_told_so(source):
    said = cli("run", source, "--exclude=train*", "--", "cat", "absent", code=1).stderr
    assert "opened nothing in the view. Write {} in it" in said
    assert said.endswith("tfrecordfs: No record was lost.\n")
    command = ["sh", "-c", "wc {}/train-0; false"]
    assert "opened nothing" not in cli("run", source, "--", *command, code=1).stderr


@pytest.mark.parametrize("options", [[], ["--exact", "val*"]], ids=["by name", "by option"])
@pytest.mark.usefixtures("no_parity")
def test_exact_shards_get_no_stand_ins_while_the_training_set_goes_on(source, options):
    code, said = read_after_rot(*options)
    assert code == 3 and "Input/output error" in said and "No record may go missing" in said
    assert len(parse(Path("seen").read_bytes())) == 199
    assert [each["shard"] for each in receipt()["substitutions"]] == ["train-0"]
    assert receipt()["exact_failures"] == ["validation-0"]
    assert "validation-0" in cli("run", source, "--exact=val*", "--", "true", code=3).stderr


@pytest.mark.parametrize("harm", ["rot in gzip", "cut", "deleted"])
@pytest.mark.usefixtures("no_parity")
def test_an_exact_shard_is_never_salvaged(source, mount, harm):
    path = source / "validation-0"
    path.write_bytes(compress(shard(VALIDATION), "gzip" if "gzip" in harm else "none"))
    write(source, {"validation-1": shard(VALIDATION)})
    view = mount(source, "--exact", "validation-*")
    {"cut": lambda: os.truncate(path, 5000), "deleted": path.unlink}.get(
        harm, lambda: rot(path, 5000)
    )()
    with raises_eio():
        (view / "validation-0").read_bytes()
    assert status(view)["exact_failures"] == ["validation-0"]
    if harm != "deleted":  # a file that is in no series may be deleted on purpose
        assert "--exact allows no loss" in cli("reload", view, code=3).stderr


@pytest.mark.usefixtures("no_parity")
def test_any_loss_in_exact_shards_is_exit_code_3_on_every_command(source):
    assert "Warning" not in cli("index", source, "--exact=val*").stdout
    write(source, {"validation-0": spoil(VALIDATION, 5)})
    assert "--allow-loss 'validation-*'" in cli("index", source).stderr
    assert "pass --exact 'validation-*'" in cli("index", source, "--exclude=train*").stdout
    for command in (["report", source], ["export", source, "out"], ["cat", "data/validation-0"]):
        result = cli(*command, "--exact", "validation-*", code=3)
        assert "--exact allows no loss in" in result.stderr and "Warning" not in result.stdout
    assert "matches no file" in cli("index", source, "--exact=vla*", code=3).stderr
    (source / "validation-0").write_bytes(b"")
    write(source, {"validation-0.tfrecord": b""})
    cli("index", source, "--exact=val*", code=3)
    (source / "validation-0").unlink()
    write(source, {"test-00000-of-00002": shard(VALIDATION)})
    assert "test-00001-of-00002" in cli("index", source, "--exact=test*", code=3).stderr


def test_the_loss_of_a_cut_shard_is_told_as_a_lower_bound(source, mount):
    write(source, {"train-0": shard(TRAIN)[: start_of(TRAIN, 187) + 20]})
    last = cli("run", source, "--receipt=receipt", "--", "true").stderr.splitlines()[-1]
    assert (receipt()["dropped_records"], receipt()["totals"]["cut_shards"]) == (1, 1)
    point = mount(source)
    for said in (last, cli("status", point).stdout, cli("reload", point).stdout):
        assert how_many(1, False, at_least=True) in said
    cut = (source / "train-0").read_bytes()
    for name in ("-", source / "train-0"):
        said = cli("cat", name, input=cut, text=False).stderr.decode()
        assert how_many(1, False, at_least=True) in said


def test_a_stream_gets_one_receipt(source):
    found = json.loads(cli("run", source, "--receipt", "/dev/stdout", "--", "true").stdout)
    assert (found["exit_code"], found["dropped_records"], found["log"]) == (0, 1, None)
