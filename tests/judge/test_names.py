"""Each rule for names, with the names that it must match and those that it must not."""

import pytest

from tfrecordfs.index.judge import names, series, sets

HEX = "0123456789abcdef" * 2
RULES = {
    names.is_shard_name: (
        "a.tfrecord a.TFRecords a.tf_record a.tfrec.gz a.record x/a-0-of-2 a-00003-of-00010.zz",
        "a.tfrecord.idx a.tfrecord/b records tfrecord a.recording a-1-of-2.txt a_1_of_2 "
        "m.data-00000-of-00001 m.ckpt-5-00000-of-00001 a.parquet-0-of-2 a.array_record-0-of-2",
    ),
    names.says_tfrecord: ("a.tfrecord a.tfrecord-0-of-2 a.record.1", "a-0-of-2 a.tfrecord/b a.tfr"),
    names.names_other_format: ("a.riegeli-0-of-2", "a.parquet a.tfrecord-0-of-2 parquet-0-of-2"),
    names.names_weights: ("m.data-00000-of-00002", "data-00000-of-00002 m.data-0-of-2"),
    names.may_be_saved: (
        "00000000.snapshot r/00000000.shard/00000001.snapshot chunks/chunk_0_1_500",
        "train_chunk_2024_01_15 a00000000.snapshot 0.snapshot chunk_1_2 chunk_1_2_3.gz "
        "chunk_1_2_3/a 00000000.snapshot.bak",
    ),
    names.is_in_saved_folder: ("r/00000003.shard/a", "00000003.shard a.shard/a 00000003.shard/b/a"),
    names.is_log: (
        "events.out.tfevents.1.host logs/events.out.tfevents.1.host.v2",
        "tfevents events.tfrecord a.tfevents.1/train a.tfevents.tfrecord",
    ),
    names.is_metadata: (
        "dataset_info.json features.json snapshot.metadata a.pbtxt train_labels.csv labels.txt",
        "my_features.json dataset_info.json.bak labels.tfrecord train.csv _SUCCESS",
    ),
    names.is_offset_index: ("a.idx a.INDEX a.tfrecord.tfindex", "index a.idx/b a.idx.tmp"),
    names.is_litter: (
        ".DS_Store ._a Thumbs.db .nfs00ab _SUCCESS .a.crc _started_1 a_$folder$",
        "DS_Store a.crc .crc _SUCCESS.txt .nfsrc .gitignore _a",
    ),
    names.is_found_by_listing: (
        "checkpoint train.ckpt.index train.py train.h5 events.out.tfevents.1",
        "train_class_weights.txt train.json ._train.py checkpoint.tfrecord",
    ),
    names.is_web_page: ("a.html a.HTM a.html.gz", "html a.html/train a.xml"),
    names.is_partial_download: ("a.part a.crdownload a._COPYING_", "part a.parts a.tmp a.part/b"),
    names.is_draft: (
        f".tfrecordfs-draft-1 x/incomplete.{HEX}.a-0-of-2",
        f"incomplete.a incomplete.{HEX} x.incomplete.{HEX}.a incomplete.{HEX[1:]}.a",
    ),
    names.finished_names: (
        "a.tmp a_.gstmp a.6eF1a2Bc .a.Ab3xYz a.x1y2z3w4.partial",
        "a.20240115 a.tfrecord tmp .gitignore a.Ab3xYz",
    ),
    names.is_temporary_folder: (
        "_temporary x/.spark-staging-1 beam-temp-a 1.0.0.incompleteAB12 incomplete.AB_1.0.0",
        "temporary tmp incomplete staging _temporary/train a.incomplete",
    ),
    names.backed_up: ("a.bak a~ a.orig", "bak a.bak/b a.bakery gold"),
    series.place_of: (
        "a-0-of-2 a_00_of_10.gz x/a-1-OF-2-0a1b",
        "0-of-2 a-0-of- a-0-of-2/b a-0-of-2.part a-0of2 best-of-2",
    ),
    series.ends_with_place: ("a-0-of-2 a_0_of_2", "a-0-of-2.safetensors a-0"),
    sets.purposes_of: (
        "train pretrain myValSet x/dev-1 minival",
        "value device latest contest evaluator",
    ),
    sets.is_for_evaluation: (
        "val-1 test/part-0 train/eval.tfrecord",
        "train test/train-0 train_val interval latest",
    ),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_rule_matches_only_its_names(rule):
    matching, others = map(str.split, RULES[rule])
    assert [name for name in matching + others if rule(name)] == matching


def test_the_quick_search_for_leftovers_misses_none():
    drafts, downloads = (RULES[rule][0].split() for rule in (names.is_draft, names.finished_names))
    assert names.unfinished_among(["a", *drafts, *downloads]) == {*drafts, *downloads}


@pytest.mark.parametrize(
    ("key", "together", "apart"),
    [
        (sets.set_of, "a-1 a-22", "b-1 x/a-1 a-1.gz a_1"),
        (sets.set_of, f"a-{HEX} a-{HEX[::-1]} a-7", f"a{HEX} a-decade"),
        (sets.set_of, "data00000001 data00000002", "date00000001"),
        (sets.shape_of, "train-1.tfr x/val-2.tfr", "pretrained-1.tfr train.tfr value-1.tfr"),
        (sets.kin_of, "trainaa traindq", "x/trainaa trainaaa validaa"),
    ],
)
def test_names_that_belong_together(key, together, apart):
    first = key(together.split()[0])
    assert [
        name for name in f"{together} {apart}".split() if key(name) == first
    ] == together.split()
