"""Serve only the verified records of TFRecord shards. docs/api.md describes these names.

They are the whole public API: the subpackages are internal, and may change in any release.
"""

TYPE_CHECKING = False  # importing `typing` for this would slow every command and helper
if TYPE_CHECKING:
    from tfrecordfs.index.base.errors import Error, FuseUnavailable, LossError, UsageError
    from tfrecordfs.tools.api.functions import build_index, mount, open_shard
    from tfrecordfs.tools.api.mount import Mount
    from tfrecordfs.tools.api.report import Report
    from tfrecordfs.tools.api.shard import Shard
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tfrecordfs.index.base import errors
        from tfrecordfs.tools.api import functions as api

        return getattr(errors, name, None) or getattr(api, name)


__version__ = "0.3.0"
__all__ = [
    "Error",
    "FuseUnavailable",
    "LossError",
    "Mount",
    "Report",
    "Shard",
    "UsageError",
    "build_index",
    "mount",
    "open_shard",
]
