"""Finds, by name, what a download or a writer has left behind. Its records would be read twice."""

import re
from collections.abc import Collection, Iterable

from tfrecordfs.index.base.paths import DRAFT, join, split

from .names import DOWNLOAD_ENDINGS, containing

# Each gives the finished file's name as its first group. With that file there, nothing more is
# needed of a name, so these may be loose.
_UNFINISHED = [
    re.compile(pattern, re.S)
    for pattern in (
        rf"(.+)\.(?:{DOWNLOAD_ENDINGS}|tmp|temp)",
        r"(.+)_\.g[sz]tmp",  # gsutil and gcloud
        r"(.+)\.[0-9a-z]{8}\.partial",  # rclone
        r"(.+)[0-9a-z_]{8}\.part",  # gdown
        r"(.+)\.(?=[0-9]*[a-fA-F])[0-9a-fA-F]{8}",  # the AWS command line
        r"\.(.+)\.[0-9a-zA-Z]{6}",  # rsync
        r"\.azDownload-[0-9a-f-]{36}-(.+)",
    )
]
# Only names that start with a dot or have such an ending are tried against those.
_SIGNS = re.compile(rf"\.(?:(?<=[\0/]\.)|(?:{DOWNLOAD_ENDINGS}|tmp|temp|[0-9a-fA-F]{{8}})\0)")
_TEMPORARY_FOLDER = re.compile(
    r"_temporary|\.(spark|hive)-staging.*|_staging|beam-temp-.+|\.temp-beam.*"
    r"|incomplete\..+|.+\.incomplete[0-9A-Za-z_]{4,}|\.rsync-partial|\.~tmp~",
    re.S,
)


def finished_names(path: str) -> list[str]:
    """The files of which this may be an unfinished download."""
    folder, name = split(path)
    matches = (pattern.fullmatch(name) for pattern in _UNFINISHED)
    return [join(folder, match[1]) for match in matches if match]


def is_draft(path: str) -> bool:
    return split(path)[1].startswith(DRAFT)


def unfinished_downloads(paths: Collection[str]) -> set[str]:
    """Those whose finished files are there too, and the drafts and locks of a repair."""
    return {
        path
        for path in containing(_SIGNS, paths)
        if any(name in paths for name in finished_names(path)) or is_draft(path)
    }


def temporary_folders(folders: Iterable[str]) -> list[str]:
    """The outermost folders in which Spark, Hadoop, Beam or TFDS keep unfinished output."""
    found = {folder for folder in folders if _TEMPORARY_FOLDER.fullmatch(split(folder)[1])}
    return sorted(folder for folder in found if not is_inside(split(folder)[0], found))


def is_inside(path: str, folders: Collection[str]) -> bool:
    """Whether the path is one of the folders, or is below one."""
    while path and path not in folders:
        path = split(path)[0]
    return bool(path)
