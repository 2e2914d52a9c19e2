"""--check-schema, through the installed command."""

import random
import subprocess

import pytest
from driver import COMMAND, cli, report, without_tensorflow
from kit import compress, example, feature, field, parse, replace, shard, without, write

import tfrecordfs

PNG, WEBP = b"\x89PNG\r\n\x1a\n", b"RIFF\0\0\0\0WEBP"


def usual(n, **changes):
    rng = random.Random(n)
    features = {
        "id": n,
        "positions": list(range(20)),
        "pixels": rng.randbytes(64),
        "image": PNG + rng.randbytes(rng.randint(9, 99)),
        "boxes": [0.5] * rng.randrange(4) or [0.5],
        "filename": b"%05d.png" % n,
    }
    return example(**{k: v for k, v in (features | changes).items() if v is not None})


ODD = {
    "positions has 21 values, and the others have 20": usual(7, positions=list(range(21))),
    "pixels has 63 bytes, and the others have 64": usual(7, pixels=bytes(63)),
    "id has float values, and the others have int64": usual(7, id=7.0),
    "id is missing, and the others have it": usual(7, id=None),
    "image is WebP, and the others are PNG": usual(7, image=WEBP),
    "image is not PNG, and the others are PNG": usual(7, image=b""),
    "it is not an Example, or has no features": b"\xff\xff",
}


def dropped(source, *flags):
    files = report(source, "--check-schema", *flags)["files"]
    return [(f["path"], s["record"], s["detail"]) for f in files for s in f["skipped"]]


def test_records_that_differ_are_dropped_and_the_report_says_how(data):
    payloads = [*map(usual, range(300)), *ODD.values()]
    write(
        data, {"train-0": shard(payloads[:200]), "train-1": compress(shard(payloads[200:]), "gzip")}
    )
    text = without_tensorflow("report", data, "--check-schema", "--all").stdout
    assert "record 100 (00007.png): it differs from its set (positions has 21 values" in text
    assert text.partition("307 records)\n")[2].splitlines()[:6] == [
        "  boxes: any number of float values",
        "  filename: 1 bytes value",
        "  id: 1 int64 value",
        "  image: 1 bytes value in PNG format",
        "  pixels: 1 bytes value of 64 bytes",
        "  positions: 20 int64 values",
    ]
    assert dropped(data) == [("train-1", 100 + n, how) for n, how in enumerate(ODD)]
    (schema,) = report(data, "--check-schema")["schemas"]
    assert schema["features"]["positions"] == {"kind": "feature", "type": "int64", "values": 20}
    assert report(data)["totals"]["records"] == 307


def test_the_trainer_that_died_goes_through(tf, data, mount):
    write(data, {"a": shard([*map(usual, range(40)), usual(40, id=[1, 2]), usual(41)])})
    assert "InvalidArgument" in tf.read(data / "a", parse=True)[1]
    assert tf.read(mount(data, "--check-schema") / "a", parse=True) == ([*range(40), 41], None)


def test_what_varies_freely_or_harms_no_parser_is_left_alone(data):
    def record(n):
        rare = n == 50
        return example(
            tokens=list(range(n % 7)),
            image=PNG + bytes(99 if rare else 50),
            name=b"horse\n" if rare else b"cat\n",
            caption=b"at last" if rare else b"",
            positives=[1, 2] if rare else [],
            either=[WEBP, PNG][n % 2],
            width=[1, 2] if n < 6 else 1,  # 94% agree
            **({"comment": b"x"} if rare else {}),
        )

    assert dropped(write(data, {"a": shard(map(record, range(100)))})) == []


def test_a_wrong_type_in_an_optional_key_and_shards_that_are_named_by_hashes(data):
    payloads = [example(id=n, **({"weight": 0.5} if n % 2 else {})) for n in range(100)]
    payloads[51] = example(id=51, weight=1)
    names = [f"part-{random.Random(n).getrandbits(64) | 0xA << 60:x}" for n in range(10)]
    write(data, {name: shard(payloads[10 * n :][:10]) for n, name in enumerate(names)})
    assert dropped(data) == [(names[5], 1, "weight has int64 values, and the others have float")]


def test_sequence_examples(data):
    def record(steps, width):
        frames = b"".join(field(1, feature([0.5] * width)) for _ in range(steps))
        return example(id=1) + field(2, field(1, field(1, b"frames") + field(2, frames)))

    write(data, {"a": shard([*(record(n % 9 + 1, 128) for n in range(50)), record(3, 127)])})
    assert dropped(data) == [("a", 50, "frames has 127 values, and the others have 128")]
    line = "frames: any number of steps, each with 128 float values"
    assert line in cli("report", data, "--check-schema").stdout


def test_the_whole_set_decides_and_its_verdict_follows_the_set(data):
    odd = [usual(n, pixels=bytes(32)) for n in range(5)]
    write(data, {"t-0": shard(odd), "val": shard(odd), "t-1": shard(map(usual, range(50)))})
    assert dropped(data) == []
    write(data, {"t-2": shard(map(usual, range(50, 100)))})
    assert [path for path, _, _ in dropped(data)] == ["t-0"] * 5
    with tfrecordfs.open_shard(data, "t-0", check_schema=True) as records:
        assert len(records) == 0
    (data / "t-2").unlink()
    assert dropped(data) == []


@pytest.fixture
def many(data):
    def record(n):
        return usual(n, positions=[1]) if n % 97 == 0 else usual(n)

    return write(
        data, {f"t-{k:02}": shard(map(record, range(k * k, k * k + 9 * k))) for k in range(1, 13)}
    )


def test_the_result_is_the_same_for_any_jobs_and_once_published(tmp_path, many, mount):
    results = [dropped(many, "--jobs", n, "--index", tmp_path / f"{n}") for n in (1, 4)]
    cli("publish", many, index := tmp_path / "index", "--check-schema")
    frozen = ["--frozen", "--index", index]
    assert len(results[0]) > 3 and results[0] == results[1] == dropped(many, *frozen)
    assert (
        report(many, "--check-schema", *frozen)["schemas"]
        == report(many, "--check-schema")["schemas"]
    )
    for flags in (frozen, []):
        point, payloads = mount(many, "--check-schema", *flags), parse((many / "t-09").read_bytes())
        assert parse((point / "t-09").read_bytes()) == without(payloads, 97 - 81)
    # A shard that changes under a mount is held to the schema of its set, not to its own.
    replace(many / "t-01", shard([usual(1, positions=[1])] * 30 + [usual(2)]))
    assert parse((point / "t-01").read_bytes()) == [usual(2)]


def test_on_a_cluster(tmp_path, many, cluster):
    write(tmp_path, {"checks.py": b"def keep(record): return b'00100.png' not in record"})
    flags = ["--check-with", f"{tmp_path}/checks.py:keep"]
    there = dropped(many, *flags, "--scheduler", cluster[0], "--index", tmp_path / "other")
    assert there == dropped(many, *flags) and "keep returned False" in str(there)


def test_the_help_and_the_report_say_what_check_image_accepts(data):
    text = " ".join(subprocess.check_output([COMMAND, "mount", "--help"], text=True).split())
    assert "accepts any format that tf.io.decode_image does" in text and "95% of their" in text
    output = cli("index", write(data, {"a": shard([example(x=PNG)])}), "--check-image", "x", code=3)
    assert "To hold each set to one format, add --check-schema." in output.stdout


def detection(n, objects=1, prefix="image__object__", **changes):
    lists = {prefix + key: [5] * objects for key in ("xmin", "xmax", "ymin", "ymax")}
    lists |= {prefix + "label": [1] * objects, prefix + "bbox": [5] * 4 * objects}
    features = {"id": n, "image": PNG + bytes(n), **lists, **changes}
    return example(**{key: value for key, value in features.items() if value is not None})


@pytest.mark.parametrize("prefix", ["image__object__", ""])
def test_images_with_more_objects_or_none_are_no_fault(data, prefix):
    good = [detection(n, {3: 2, 9: 0, 20: 7}.get(n, 1), prefix) for n in range(200)]
    bad = [
        detection(1, 1, prefix, **{prefix + "xmin": [1, 2]}),
        detection(2, 2, prefix, id=None),
    ]
    write(data, {"train": shard([*good, example(id=5, image=PNG), *bad])})
    assert [record for _, record, _ in dropped(data)] == [201, 202]


def test_long_lists_that_differ_together_are_still_a_fault(data):
    payloads = [example(ids=[1] * (128 + (n == 5)), mask=[1] * (128 + (n == 5))) for n in range(99)]
    assert [record for _, record, _ in dropped(write(data, {"a": shard(payloads)}))] == [5]


def test_a_list_that_varies_in_the_set_beside_is_no_fault(data):
    def tagged(every):
        return shard(example(id=n, tags=[1] * (1 + (n % every == 0))) for n in range(100))

    assert len(dropped(write(data, {"test.record": tagged(50)}))) == 2
    assert not dropped(write(data, {"train.record": tagged(3)}))


def test_a_number_that_counts_no_shards_tells_two_sets_apart(data):
    def tokens(length, count):
        return [example(id=n, ids=[1] * length) for n in range(count)]

    write(data, {f"seq128-{n}": shard(tokens(128, 400)) for n in range(3)})
    write(data, {"seq512-0": shard(tokens(512, 40) + tokens(128, 1))})
    assert [(path, record) for path, record, _ in dropped(data)] == [("seq512-0", 40)]
    assert [e["set"] for e in report(data, "--check-schema")["schemas"]] == ["seq128-#", "seq512-0"]


def test_whole_shards_that_differ_are_pointed_out(data):
    for number, magic in enumerate([PNG, PNG, b"\xff\xd8\xff"]):
        write(
            data,
            {f"p-{number}": shard(example(image=magic + bytes(n + number)) for n in range(30))},
        )
    said = "differ from one another: image is PNG in p-0, p-1, but is JPEG in p-2."
    assert said in cli("index", data, "--check-schema").stdout and not dropped(data)
    assert said in cli("check", data, "--check-schema").stderr
