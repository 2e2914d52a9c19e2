"""Writes an immutable copy of an index, for mounts that must never scan or lock."""

import logging
import os
import tempfile
from contextlib import suppress

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.dataset import Catalog, Dataset

from .database import DATA
from .location import PUBLISHED, WRITABLE, marker_path, owner_of, refuse_inside, sort_of

log = logging.getLogger(__name__)


def check_destination(dataset: Dataset, folder: str) -> None:
    real, working = os.path.realpath(folder), dataset.store.location
    refuse_inside(dataset.tree.source, real, "a published index")
    if sort_of(folder) == WRITABLE or (working and working.folder == real):
        raise Error(folder, "this is a working index", "Publish to a new or empty folder.")
    with suppress(OSError):
        if (owner := owner_of(marker_path(folder, PUBLISHED))) not in ("", dataset.tree.source):
            log.warning("Replacing the index of %s in %s.", quote(owner), quote(folder))


def publish(dataset: Dataset, catalog: Catalog, folder: str) -> int:
    """Returns the size of the copy. Mounts that have the old one open keep it."""
    checked = catalog.entries.rows(catalog.entries.where("basis"))
    entries = [e for e in (*catalog.unchecked.every(), *checked) if e.is_shard or e.kind == "other"]
    folder = os.path.realpath(folder)
    draft = None
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder)
            os.chmod(folder, 0o755)
        with open(marker_path(folder, PUBLISHED), "wb") as marker:
            marker.write(os.fsencode(dataset.tree.source))
        fd, draft = tempfile.mkstemp(prefix=".draft-", dir=folder)
        os.close(fd)
        dataset.store.copy(draft, entries)
        os.chmod(draft, 0o444)
        size = os.path.getsize(draft)
        os.replace(draft, os.path.join(folder, DATA))
    except (OSError, Error) as error:
        cause = error.cause if isinstance(error, Error) else cause_of(error)
        advice = "Check the folder's space and permissions. An earlier copy there is untouched."
        raise Error(folder, f"can't publish: {cause}", advice) from None
    finally:
        if draft:
            with suppress(FileNotFoundError):
                os.unlink(draft)
    return size
