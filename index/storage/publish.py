"""Writes an immutable copy of an index, for mounts that must never scan or lock."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from tfrecordfs.index.base.errors import Error, IndexDamaged, LossError, cause_of
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.sources.tree import Tree

from . import file_checksum, schema
from .database import DATA, FORMAT, LARGE
from .location import DRAFT, PUBLISHED, WORKING, find_marker, marker_path, refuse_inside
from .map_blocks import BlockReader, patches_of
from .privacy import HOW_TO_SHARE, more_private, shows_content
from .published_file import PublishedFile
from .rows import Row, Value
from .stores import WorkingStore

log = logging.getLogger(__name__)


def check_destination(folder: str, source: str, working_folder: str | None) -> None:
    real = os.path.realpath(folder)
    refuse_inside(source, real, "a published index")
    marker = find_marker(folder)
    if real == working_folder or (marker and marker.role == WORKING):
        raise Error(folder, "this is a working index", "Publish to a new or empty folder.")
    with suppress(OSError):
        if marker and (owner := marker.source()) not in ("", source):
            log.warning("Replacing the index of %s in %s.", quote(owner), quote(folder))


def publish(
    folder: str,
    tree: Tree,
    store: WorkingStore,
    values: Sequence[Value],
    read_block: BlockReader,
    scan_again: Callable[[str], object],
) -> int:
    """Returns the size of the copy. `scan_again` brings back map blocks that `store` has lost."""
    import tempfile

    folder = os.path.realpath(folder)
    draft = None
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder)
            os.chmod(folder, 0o755)
        fd, draft = tempfile.mkstemp(prefix=DRAFT, dir=folder)
        os.close(fd)
        os.chmod(draft, 0o644)
        rows = [each for each in values if isinstance(each, Row)]
        private = more_private(tree, rows, draft)
        _require_no_content([row for row in rows if row.path in private], read_block)
        values = [
            e._replace(parity="") if isinstance(e, Row) and e.path in private else e for e in values
        ]
        if lacking := store.copy(draft, values, private):
            for path in lacking:
                scan_again(path)
            if store.copy(draft, values, private):
                raise OSError(errno.ESTALE, "the source changed meanwhile")
        _keep_map_blocks(folder, draft)
        file_checksum.append(draft)
        os.chmod(draft, 0o444)
        size = os.path.getsize(draft)
        with open(marker_path(folder, PUBLISHED), "wb") as marker:
            marker.write(os.fsencode(tree.source))
        os.replace(draft, os.path.join(folder, DATA))
        for older in range(1, FORMAT):
            with suppress(FileNotFoundError):
                os.unlink(marker_path(folder, PUBLISHED, older))
    except LossError:
        raise
    except (OSError, Error) as error:
        cause = error.cause if isinstance(error, Error) else cause_of(error)
        advice = "Check the folder's space and permissions. An earlier copy there is untouched."
        raise Error(folder, f"can't publish: {cause}", advice) from None
    finally:
        if draft:
            with suppress(FileNotFoundError):
                os.unlink(draft)
    if private:
        log.warning(
            "Not all who can read %s may read %s, so the index has no parity for %s. To have rot "
            "undone there too, %s.",
            quote(folder),
            some_names(sorted(private)),
            "them" if len(private) > 1 else "it",
            HOW_TO_SHARE,
        )
    return size


def _require_no_content(private: list[Row], read_block: BlockReader) -> None:
    """Without its patches a shard would not be served as its row says."""
    for row in private:
        if any(map(shows_content, patches_of(row, read_block))):
            cause = "its restored bytes would be published, and not everyone may read it"
            raise LossError(row.path, cause, f"Run `tfrecordfs repair`, or {HOW_TO_SHARE}.")


def _keep_map_blocks(folder: str, draft: str) -> None:
    """Mounts have no copy of a large index, and will look for its map blocks in the new one."""
    try:
        if os.path.getsize(os.path.join(folder, DATA)) < LARGE:
            return
    except FileNotFoundError:
        return
    try:
        with closing(PublishedFile(folder)) as former:
            former.call(schema.carry_over, draft)
    except IndexDamaged as error:
        log.warning("In %s, %s. Reload the mounts that use it.", quote(folder), error.cause)
    else:
        # The new file must be large too, so that the next one keeps them in its turn.
        os.truncate(draft, max(LARGE, os.path.getsize(draft)))
