"""The options of one command or API call, checked and typed. `options` defines and parses them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.content.checks import Checks, UserFunction
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.vfs.view.options import OnDamage, OtherFiles, ServedEncoding, ViewOptions


class Settings(NamedTuple):
    """Each field is the option of that name, with its default."""

    index: str | None = None  # type: ignore[assignment]  # it hides tuple.index
    jobs: int | None = None
    exclude: Sequence[str] = ()
    rescan: bool = False
    accept_changes: bool = False
    time_budget: float | None = None
    scheduler: str | None = None
    frozen: bool = False
    max_loss: float | None = None
    exact: Sequence[str] = ()
    allow_empty: bool = False
    check_schema: bool = False
    check_with: str | None = None
    check_timeout: float = 30.0
    check_example: bool = False
    require_feature: Sequence[str] = ()
    check_image: Sequence[str] = ()
    encoding: ServedEncoding = "keep"
    other_files: OtherFiles = "auto"
    replica: Sequence[str] = ()
    on_damage: OnDamage = "substitute"
    wait: float = 600.0
    max_stand_ins: float = 1.0
    writes: str | None = None
    noexec: bool = False
    allow_other: bool = False
    binding: str | None = None
    metrics: tuple[str, int] | None = None
    log: str | None = None
    read_ahead: int = 1024  # more is no faster, and lets fewer hung readers fill the kernel's queue
    in_place: bool = False
    at: str | None = None
    receipt: str | None = None
    no_preload: bool = False
    quiet: bool = False
    verbose: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """From values that have been parsed. Those that are None keep their defaults."""
        return cls(**{k: v for k, v in values.items() if k in cls._fields and v is not None})

    def without_stores(self) -> "Settings":
        """Git LFS and DVC keep a second copy of every shard, which no trainer reads."""
        return self._replace(exclude=(*self.exclude, ".git", ".dvc"))

    def index_options(self) -> IndexOptions:
        if self.time_budget is not None and not self.rescan:
            raise UsageError(None, "--time-budget only limits a rescan", "Add --rescan.")
        if self.frozen and (self.rescan or self.scheduler):
            raise UsageError(None, "--frozen never scans", "Leave out --rescan and --scheduler.")
        if self.frozen and self.accept_changes:
            advice = "Give --accept-changes to `tfrecordfs publish` instead."
            raise UsageError(None, "--frozen never changes the index", advice)
        checks = Checks.of(self.check_example, self.require_feature, self.check_image)
        function = (
            UserFunction.read(self.check_with, self.check_timeout) if self.check_with else None
        )
        checks = checks._replace(schema=self.check_schema, function=function)
        same = {name: getattr(self, name) for name in IndexOptions._fields if name in self._fields}
        return IndexOptions(**same, folder=self.index, checks=checks)

    def view_options(self) -> ViewOptions:
        same = {name: getattr(self, name) for name in ViewOptions._fields if name in self._fields}
        return ViewOptions(**same, replicas=tuple(self.replica))
