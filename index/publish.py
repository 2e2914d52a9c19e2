"""Writes an immutable copy of an index, for mounts that must never scan or lock."""

import os
import tempfile
from contextlib import suppress

from .database import DATA
from .dataset import Catalog, Dataset
from .errors import Error, cause_of
from .location import PUBLISHED, WRITABLE, marker_path, refuse_inside, sort_of


def check_destination(dataset: Dataset, folder: str) -> None:
    refuse_inside(dataset.tree.source, os.path.realpath(folder), "a published index")
    if sort_of(folder) == WRITABLE:
        raise Error(folder, "this is a working index", "Publish to a new or empty folder.")


def publish(dataset: Dataset, catalog: Catalog, folder: str) -> int:
    """Returns the size of the copy. Mounts that have the old one open keep it."""
    entries = [*catalog.unchecked.values(), *(e for e in catalog.entries.values() if e.basis)]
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
        dataset.store.copy(draft, (e for e in entries if e.is_shard or e.kind == "other"))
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
