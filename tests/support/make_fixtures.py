"""Stores indexes of the present format in tests/fixtures. Run it once for each format."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from fixture_sources import BASIC, FULL, RESTORED, make
from inprocess import dataset_of
from kit import ROOT

from tfrecordfs.index.build import spans
from tfrecordfs.index.content.checks import Checks
from tfrecordfs.index.storage.database import FORMAT
from tfrecordfs.index.storage.rows import Checkpoint
from tfrecordfs.index.storage.stores import WorkingStore

LABEL = Checks.of(False, ["label"], [])


def index_and_publish(folder, files, **options):
    source = make(folder / "source", files)
    with dataset_of(source, folder / "index", allow_empty=True, **options) as dataset:
        dataset.publish(dataset.update().catalog, str(folder / "published"))


def mark_and_interrupt(folder):
    """Leaves a mark on "suspect", and a checkpoint in the place of the row of "unfinished"."""
    put = WorkingStore.put

    def put_until_halfway(store, value):
        put(store, value)
        if isinstance(value, Checkpoint) and value.scanned > value.size // 2:
            store.commit()
            raise KeyboardInterrupt

    with dataset_of(folder / "source", folder / "index") as dataset:
        suspect = dataset.update().catalog.rows["suspect"]
    with (
        dataset_of(folder / "source", folder / "index", jobs=1) as dataset,
        mock.patch.object(spans, "SPAN", 4096),
        mock.patch.object(WorkingStore, "put", put_until_halfway),
    ):
        dataset.store.prune(["unfinished"], sweep=False)
        with suppress(KeyboardInterrupt):
            dataset.update(only=["unfinished"])
        dataset.mark_suspect(suspect)


def main():
    fixtures = ROOT / f"tests/fixtures/format-{FORMAT}"
    fixtures.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        basic, full = Path(scratch, "basic"), Path(scratch, "full")
        index_and_publish(basic, BASIC)
        index_and_publish(full, FULL, checks=LABEL)
        mark_and_interrupt(full)
        for role in ("index", "published"):
            shutil.copyfile(basic / role / "data.mdb", fixtures / f"{role}.mdb")
            shutil.copyfile(full / role / "data.mdb", fixtures / f"{role}-full.mdb")
        index_and_publish(restored := Path(scratch, "restored"), RESTORED)
        shutil.copyfile(restored / "published/data.mdb", fixtures / "published-restored.mdb")


if __name__ == "__main__":
    main()
