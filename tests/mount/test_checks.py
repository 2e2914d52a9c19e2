"""Content checks, with the real TensorFlow on both sides."""

import pytest
from driver import cli, report, without_tensorflow
from kit import MIB, compress, example, examples, field, parse, rot, shard, spoil, start_of, write


def test_bad_images_missing_keys_and_unparsable_records(tf2, data, mount):
    jpeg, png = map(bytes.fromhex, tf2.ask("make_images"))
    payloads = [
        example(image__encoded=jpeg),
        example(image__encoded=jpeg),  # its CRC is spoilt below
        example(image__encoded=jpeg[:300], image__filename=b"cut\x1b.jpg"),
        example(image__encoded=png),
        example(label=1, filename=b"none.jpg"),
        b"\x0a\xff\xfe not a protobuf",
        example(image__encoded=bytes(2 * MIB)),
        example(image__encoded=7),
        example(image__encoded=jpeg, padding=bytes(2 * MIB)),
    ]
    good = [payloads[number] for number in (0, 3, 8)]
    write(
        data,
        {"a": spoil(payloads, 1), "b": compress(shard(payloads[2:]), "gzip"), "c": shard(good)},
    )
    unchecked, check = mount(data), ["--check-image", "image/encoded"]
    assert "InvalidArgument" in tf2.ask("decode_images", path=unchecked / "a", key=check[1])[1]
    point = mount(data, *check, "--encoding", "none", "--jobs", 1)
    assert tf2.ask("decode_images", path=point / "a", key=check[1]) == [[[32, 32, 3]] * 3, None]
    assert [parse((point / name).read_bytes()) for name in "abc"] == [good, good[1:], good]

    # The results are stored: without TensorFlow they are still there.
    found = without_tensorflow("report", data, *check, "--require-feature", check[1], "--all")
    assert "record 1 ($'cut\\x1b.jpg'): its image won't decode (image/encoded: " in found.stdout
    skips = report(data, *check)["by_path"]["a"]["skipped"]
    assert [(skip["record"], skip["reason"], skip["filename"]) for skip in skips] == [
        (None, "bad_payload", ""),
        (1, "bad_image", "cut\x1b.jpg"),
        (3, "missing_feature", "none.jpg"),
        (4, "bad_example", ""),
        (5, "bad_image", ""),
        (6, "bad_image", ""),
    ]
    assert skips[2]["offset"] == start_of(payloads, 4)
    assert len(parse((mount(data) / "a").read_bytes())) == 8  # nothing leaks to other mounts

    write(data, {"c": shard(payloads[:3])})
    cli("reload", point)
    assert parse((point / "c").read_bytes()) == payloads[:2]


def test_examples_sequence_examples_and_a_key_that_none_has(tf1, data, mount):
    sequence = example(id=9) + field(2, field(1, field(1, b"frames") + field(2, b"")))
    write(data, {"a": shard([*examples(3), b"\x0a\x7fcut", sequence])})
    assert "InvalidArgument" in tf1.read(data / "a", parse=True)[1]
    assert tf1.read(mount(data, "--check-example") / "a", parse=True) == ([0, 1, 2, 9], None)
    assert report(data, "--require-feature", "frames", "--jobs", 1)["totals"]["records"] == 1
    assert (
        "their keys are data, frames, id"
        in cli("index", data, "--require-feature", "x", code=3).stdout
    )


def test_without_tensorflow_the_message_says_what_to_install(data):
    result = without_tensorflow("index", write(data, {"a": shard(examples(3))}), "--check-example")
    assert result.returncode == 1 and "pip install '.[tf]'" in result.stderr


@pytest.mark.usefixtures("no_parity")
def test_a_check_that_meets_rot_drops_only_the_rotten_record(data):
    cli("index", write(data, {"a": shard(examples(100))}))
    rot(data / "a", 20)
    assert report(data, "--check-example")["totals"]["records"] == 99
    assert report(data)["totals"]["records"] == 99
