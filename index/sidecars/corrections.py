"""Which files that describe shards are wrong about the view. The report and the view share this."""

from typing import NamedTuple

from tfrecordfs.index.dataset import Catalog, Dataset
from tfrecordfs.index.storage.rows import Entry

from . import pairing, tfds


class Corrections(NamedTuple):
    missing: list[str]  # shards that TFDS lists, and that are not to be had
    tfds: dict[str, bytes]  # each dataset_info.json with wrong counts, put right
    indexes: list[tuple[Entry, Entry]]  # each offset index that no longer fits, with its shard


def find_corrections(dataset: Dataset, catalog: Catalog) -> Corrections:
    entries = catalog.entries
    others = entries.where("kind", lambda kind: kind == "other")
    indexes = entries.rows(others & entries.where("content", lambda c: c == "offset_index"))
    found = Corrections([], {}, list(pairing.outdated(dataset, catalog, indexes)))
    for path in sorted(filter(tfds.is_info, entries.where("kind", lambda kind: kind != "shard"))):
        missing, corrected = tfds.audit(dataset, catalog, path)
        found.missing.extend(missing)
        if corrected and path in others:  # else it is not served at all
            found.tfds[path] = corrected
    return found
