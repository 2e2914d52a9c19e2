"""Tells what a file without records is, from its first bytes, and what to do about it."""

import re
from functools import cache
from typing import NamedTuple

HEAD = 4096


class Diagnosis(NamedTuple):
    name: str
    advice: str
    magic: bytes = b""  # a regular expression for the start of the file
    container: bool = False  # records inside it are not its own, whatever it is named
    foreign: bool = False  # not looked at for records, unless it is named like a shard
    dataset: bool = False  # another format of training data, whose shards are named like ours
    failed_copy: bool = False  # what a copy or a download leaves in place of a shard


def _packed(name: str, command: str, magic: bytes = b"") -> Diagnosis:
    advice = f"TensorFlow's record readers can't open it; unpack it with {command}"
    return Diagnosis(name, advice, magic, container=True)


def _foreign(name: str, magic: bytes, advice: str = "") -> Diagnosis:
    return Diagnosis(name, advice or _STRAY, magic, foreign=True)


def _dataset(name: str, magic: bytes) -> Diagnosis:
    return Diagnosis(name, "it is passed through for its own reader", magic, dataset=True)


def _failed(name: str, advice: str, magic: bytes = b"") -> Diagnosis:
    return Diagnosis(name, advice, magic, failed_copy=True)


_STRAY = "it is not training data; keep it out of the reader's glob"
_AGAIN = "the download failed; check the address and your credentials, and fetch it again"
_COPY = "copy or write it again"
_BLANK = rb"[\s\xef\xbb\xbf]*"  # white space, or the mark that Windows puts before UTF-8

# The keys are public: they are the `content` field of the JSON report. `diagnose` tries the magic
# patterns in this order.
DIAGNOSES = {
    "lfs_pointer": _failed(
        "a Git LFS pointer",
        "run `git lfs install && git lfs pull` in the repository to fetch the data",
        rb"version https://(git-lfs|hawser)\.github\.com/spec/",
    ),
    "html": _failed(
        "an HTML page, probably an error or login page",
        _AGAIN,
        _BLANK + rb"(?i:(<\?xml[^>]*>\s*|<!--.*?-->\s*){0,3}<(!doctype\s+html|html|head|body))",
    ),
    "xml_error": _failed("an XML error page", _AGAIN, _BLANK + rb"(<\?xml[^>]*>\s*)?<Error[\s>]"),
    "xml": Diagnosis("an XML document", _STRAY, _BLANK + rb"<\?xml"),
    "zip": _packed("a zip archive", "`unzip`", rb"PK(\x03\x04|\x05\x06)"),
    "tar": _packed("a tar archive", "`tar -xf`", rb"[^\0].{256}ustar(\x0000|  \x00)"),
    "zstd": _packed("zstd-compressed data", "`zstd -d`", rb"\x28\xb5\x2f\xfd"),
    "bzip2": _packed("bzip2-compressed data", "`bzip2 -d`", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": _packed("xz-compressed data", "`xz -d`", rb"\xfd7zXZ\x00"),
    "lz4": _packed("LZ4-compressed data", "`lz4 -d`", rb"\x04\x22\x4d\x18"),
    "7z": _packed("a 7-Zip archive", "`7z x`", rb"7z\xbc\xaf\x27\x1c"),
    "snappy_framed": _packed("framed Snappy data", "`snzip -d`", rb"\xff\x06\x00\x00sNaPpY"),
    "snappy_hadoop": _packed("Hadoop's Snappy data", "`snzip -d -t hadoop-snappy`"),
    "snappy": Diagnosis(
        "TensorFlow's Snappy data",
        'read the source with compression_type="SNAPPY" in TensorFlow 2, or rewrite it as GZIP',
        container=True,
    ),
    "damaged_snappy": Diagnosis(
        "TensorFlow's Snappy data, which is damaged and can't be served in part",
        "copy it again; or if it is a snapshot, delete that so that the next run writes it anew",
        container=True,
    ),
    "compressed_twice": _packed("data that was compressed twice", "`gzip -d`, once"),
    "npy": _foreign("a NumPy .npy array", rb"\x93NUMPY", "load it with numpy.load, or convert it"),
    "ds_store": _foreign("macOS folder metadata", rb"\0\0\0\x01Bud1", "you can delete it"),
    "apple_double": _foreign("macOS file metadata", rb"\0\x05\x16\x07\0\x02", "you can delete it"),
    "hadoop_crc": _foreign("a Hadoop checksum file", rb"crc\0"),
    "checkpoint_index": _foreign(
        "the index of a TensorFlow checkpoint",
        rb"\0\0.\x08.{1,3}\x1a\x02\x08\x01",  # a table's first entry: the bundle's header
        "it is passed through for its own reader",
    ),
    "parquet": _dataset("a Parquet file", rb"PAR1"),
    "riegeli": _dataset("an ArrayRecord or Riegeli file", rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"),
    "hdf5": _foreign("an HDF5 file", rb"\x89HDF\r\n"),
    "image": _foreign("an image", rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a"),
    "json": Diagnosis("JSON", _STRAY, _BLANK + rb'(\{\s*["}]|\[\s*[]["{0-9-])'),
    "offset_index": Diagnosis("an index of record offsets", _STRAY),
    "text": Diagnosis("text", _STRAY),
    "empty": _failed("an empty file", f"if it should have records, {_COPY}"),
    "zeros": _failed("nothing but zeros", f"space was set aside but never filled; {_COPY}"),
    "partial_download": Diagnosis("a partial download", "finish the download, or delete it"),
    "cut_short": _failed("cut short inside its first record", f"it is a partial copy; {_COPY}"),
    "damaged": _failed("a shard whose every record is damaged", _COPY),
    "leftover": Diagnosis("unfinished output", "delete it once its writer has stopped"),
    # The near misses. `near_misses` and the judge find these.
    "wrong_crcs": Diagnosis(
        "records whose CRCs are wrong or absent, by a fault of their writer",
        "write them again with tf.io.TFRecordWriter, or correct the writer's masked CRC-32C",
    ),
    "bare_example": Diagnosis(
        "one Example, or more, with no framing",
        "write it with tf.io.TFRecordWriter, not with file.write",
    ),
    "text_mode": Diagnosis(
        "a shard that was copied or decoded as text",
        "fetch it again as binary; in Git, mark it `-text` in .gitattributes",
    ),
    "split_part": Diagnosis(
        "it looks like one of the parts of a file that was split",
        "join the parts in order with `cat`, and move them out of the source",
    ),
    "other_message": Diagnosis(
        "its records are intact, but are of another message type than Example",
        "leave out the content checks, which are for Examples",
    ),
    "compressed": Diagnosis("compressed data with no records in it", "look at it with `zcat`"),
    "special": Diagnosis("a FIFO, socket or device", "pipe it through `tfrecordfs cat -`"),
    "unknown": Diagnosis("data in an unknown format", "look at it with `file`"),
}

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def diagnosis_of(key: str) -> Diagnosis:
    """A later release may have stored a key that this one does not know."""
    return DIAGNOSES.get(key, DIAGNOSES["unknown"])


def diagnose(head: bytes) -> str:
    """The key in DIAGNOSES for a file that starts with `head`, which is not a valid header."""
    if (match := _any_magic().match(head)) and match.lastgroup:
        return match.lastgroup[1:]
    if not head:
        return "empty"
    if not any(head):
        return "zeros"
    return "unknown" if _BINARY.search(head) else "text"


@cache
def _any_magic() -> re.Pattern[bytes]:
    """All the patterns as one. Each is a group, named by its key after an underscore."""
    magics = ((key.encode(), each.magic) for key, each in DIAGNOSES.items() if each.magic)
    return re.compile(b"|".join(b"(?P<_%b>%b)" % each for each in magics), re.S)


def shows_another_format(key: str, head: bytes) -> bool:
    """Whether a diagnosis rests on a magic pattern. Junk can match JSON's, which is very short."""
    return bool(DIAGNOSES[key].magic) and not (key == "json" and _BINARY.search(head))
