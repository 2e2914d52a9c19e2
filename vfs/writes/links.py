"""Links to folders of shards, in a source that the job may change. Any thread may call.

The index takes such a link for the folder that it leads to. The job must see a link, or `rm -r`
would empty that folder. But the kernel follows a link by its text, and so could leave the view.

So the folder gets a second name beside the link, its *alias*, which no listing shows. Where the
link's own text would lead out of the view, it leads to the alias instead. `run --in-place` spares
the job even that: it mounts the alias over the link's target, and the text stays as it is.
"""

import os
from contextlib import suppress

from tfrecordfs.index.base.paths import is_inside, join, split, within
from tfrecordfs.vfs.view.view import View

_ALIAS = ".tfrecordfs-link."  # and then the link's name


def without_aliases(path: str) -> str:
    """What a path in the mount is called in the source."""
    if _ALIAS not in path:
        return path
    return "/".join(name.removeprefix(_ALIAS) for name in path.split("/"))


def at_last_alias(path: str) -> tuple[str, str]:
    """The link of the last alias in a path, or "" if it has none, and the rest of the path."""
    start = f"/{path}".rfind(f"/{_ALIAS}")
    if start < 0:
        return "", path
    alias, _, rest = path[start:].partition("/")
    return without_aliases(path[:start] + alias), rest


class Links:
    def __init__(self, view: View, is_in_place: bool) -> None:
        self._view = view
        self._tree = view.tree
        self._is_in_place = is_in_place

    def with_aliases(self, path: str) -> str:
        """Where the mount has a path of the view."""
        links = self._view.contents.catalog.listing.links
        if not links:
            return path
        plain = aliased = ""
        for name in path.split("/"):
            plain = join(plain, name)
            aliased = join(aliased, _ALIAS + name if plain in links else name)
        return aliased

    def hold_targets(self, point: str) -> dict[str, str]:
        """The folders outside the source that are to be covered, each with its alias's path.

        An alias then keeps to its folder, whatever becomes of the link. `point` has the mount.
        """
        roles, covers = self._view.contents.roles, {self._tree.root: ""}
        links = roles.catalog.listing.links
        for target, link in sorted((real, link) for link, real in links.items()):
            is_needed = link in roles.folders_above_shards and not is_inside(target, covers)
            if is_needed and not within(point, target):
                covers[target] = self.with_aliases(link)
                folder, name = split(link)
                self._tree.held_links[os.path.join(self._tree.real(folder), name)] = target
        del covers[self._tree.root]
        return covers

    def text_for(self, link: str, text: str) -> str:
        """What a link of the source says in the view, given what it really says."""
        roles, (folder, name) = self._view.contents.roles, split(link)
        served, target = roles.folders_above_shards, roles.catalog.listing.links.get(link)
        if target is None or link not in served:
            return text
        with suppress(OSError):
            if self._tree.resolve(os.path.join(self._tree.real(folder), text)) == target:
                is_covered = is_inside(target, {*self._tree.held_links.values()})
                if self._is_in_place:
                    leads_to = os.path.relpath(target, self._tree.root)
                else:  # only a relative link can stay in the mount
                    leads_to = os.path.normpath(os.path.join(folder, text))
                return text if is_covered or leads_to in served else _ALIAS + name
        return text
