"""The options of one command or API call, handed out to the parts that use them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.content.checks import Checks, UserFunction
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.vfs.view.options import ViewOptions


class Settings(NamedTuple):
    """The fields are the options that neither the index nor the view has a use for."""

    given: Mapping[str, Any] = {}  # every option that was given, parsed, by its name
    noexec: bool = False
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

    def but(self, **changes: Any) -> "Settings":
        """With other values for some options. None is the default."""
        given = {name: each for name, each in {**self.given, **changes}.items() if each is not None}
        return Settings(given, **_pick(given, self._fields))

    def excluding(self, *globs: str) -> "Settings":
        return self.but(exclude=[*self.given.get("exclude", ()), *globs])

    def as_raw_files(self) -> "Settings":
        """For commands that judge each file alone, whatever a job would read it with."""
        return self.but(all_ordinary=True)

    def without_stores(self) -> "Settings":
        """Git LFS and DVC keep a second copy of every shard, which no trainer reads."""
        return self.excluding(".git", ".dvc")

    def index_options(self) -> IndexOptions:
        get = self.given.get
        options = IndexOptions(get("index"), **_pick(self.given, IndexOptions._fields))
        if options.time_budget is not None and not options.rescan:
            raise UsageError(None, "--time-budget only limits a rescan", "Add --rescan.")
        if options.frozen and (options.rescan or options.scheduler):
            raise UsageError(None, "--frozen never scans", "Leave out --rescan and --scheduler.")
        if options.frozen and options.accept_changes:
            advice = "Give --accept-changes to `tfrecordfs publish` instead."
            raise UsageError(None, "--frozen never changes the index", advice)
        features, images = get("require_feature", ()), get("check_image", ())
        checks = Checks.of(get("check_example", False), features, images)
        if reference := get("check_with"):
            checks = checks._replace(
                function=UserFunction.read(reference, get("check_timeout", 30))
            )
        return options._replace(checks=checks._replace(schema=get("check_schema", False)))

    @property
    def view(self) -> ViewOptions:
        replicas = tuple(self.given.get("replica", ()))
        return ViewOptions(**_pick(self.given, ViewOptions._fields), replicas=replicas)


def _pick(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}
