"""The overlay for a `--writes` folder that is apart from the source, which is never changed.

A path is the job's if it is in that folder, and otherwise the view's. A file of the view is copied
there when the job first changes it. Any thread may call.
"""

import errno
import os
import stat
from contextlib import closing, suppress

from tfrecordfs.index.base.paths import DRAFT, split
from tfrecordfs.vfs.view.contents import Item

from .overlay import Entries, Entry, Overlay, Protected
from .pins import Spot
from .storage import Descriptor, Place


class Apart(Overlay):
    def stat(self, spot: Spot) -> os.stat_result | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.place(spot).stat()
        return None

    def entries(self, path: str, opened: Descriptor | None) -> Entries:
        own = {entry.name: Entry.of(entry) for entry in self._scan(path, opened)}
        return {**dict.fromkeys(self._listed_by_view(path)), **own}

    def for_making(self, spot: Spot) -> Place:
        if self.is_fixed(spot.path):
            raise Protected(spot.path)
        return self._in_copied_folder(spot)

    def for_replacing(self, spot: Spot) -> Place:
        if self._listed_by_view(spot.path) and not self.is_fixed(spot.path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        return self.for_making(spot)

    def for_writing(self, spot: Spot, flags: int) -> Place:
        return self.for_attributes(spot)

    def for_attributes(self, spot: Spot) -> Place:
        if self.is_fixed(spot.path):
            raise Protected(spot.path)
        return self._copied(spot)

    def for_removing(self, spot: Spot) -> Place:
        if self.is_fixed(spot.path) or self._beneath(spot.path):  # which would show again
            raise Protected(spot.path)
        return self.place(spot)

    def _beneath(self, path: str) -> Item | None:
        with suppress(FileNotFoundError):
            return self._view.contents.item(path)
        return None

    def _in_copied_folder(self, spot: Spot) -> Place:
        if (above := split(spot.path)[0]) and self._beneath(above):
            self._copied(Spot(above))
        return self.place(spot)

    def _copied(self, spot: Spot) -> Place:
        place = self._in_copied_folder(spot)
        if not place.exists() and (item := self._beneath(spot.path)):
            if item.row:
                self._copy(item, place)
            else:
                os.makedirs(place, stat.S_IMODE(item.stat.mode) | stat.S_IRWXU, exist_ok=True)
        return place

    def _copy(self, item: Item, place: Place) -> None:
        """Several processes may copy at once. The first copy stays, since it may be in use."""
        draft = Place(place.base, f"{DRAFT}-{os.urandom(8).hex()}")
        try:
            with closing(self._view.open(item.path)) as file, open(draft, "xb") as out:
                os.fchmod(out.fileno(), stat.S_IMODE(item.stat.mode) | stat.S_IWUSR)
                out.writelines(file.chunks())
                out.flush()
                os.utime(out.fileno(), ns=(item.stat.atime, item.stat.mtime))
                os.fsync(out.fileno())
            try:
                os.link(draft, place)
            except OSError:
                if not place.exists():  # the storage has no hard links
                    os.rename(draft, place)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
