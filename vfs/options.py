"""How a view is served."""

from typing import Literal, NamedTuple


class ViewOptions(NamedTuple):
    other_files: Literal["unlisted", "show", "hide"] = "unlisted"
    encoding: Literal["keep", "none", "gzip", "zlib"] = "keep"
    replicas: tuple[str, ...] = ()
    on_damage: Literal["substitute", "fail"] = "substitute"
    allow_other: bool = False
