"""Which files that describe shards are wrong about the view. The report and the view share this."""

from typing import NamedTuple

from . import pairing, tfds
from .dataset import Catalog, Dataset
from .entry import Entry


class Corrections(NamedTuple):
    missing: list[str]  # shards that TFDS lists, and that are not to be had
    tfds: dict[str, bytes]  # each dataset_info.json with wrong counts, put right
    indexes: list[tuple[Entry, Entry]]  # each offset index that no longer fits, with its shard


def find_corrections(dataset: Dataset, catalog: Catalog) -> Corrections:
    others = catalog.entries.rows(catalog.entries.where("kind", lambda kind: kind == "other"))
    indexes = [entry for entry in others if entry.content == "offset_index"]
    found = Corrections([], {}, list(pairing.outdated(dataset, catalog, indexes)))
    for path in filter(tfds.is_info, (entry.path for entry in others)):
        missing, corrected = tfds.audit(dataset, catalog, path)
        found.missing.extend(missing)
        if corrected:
            found.tfds[path] = corrected
    return found
