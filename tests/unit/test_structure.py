"""The shape of the source, and that the manual keeps up with it."""

import ast
import graphlib
import re

from kit import ROOT

from tfrecordfs.index.classify.diagnoses import DIAGNOSES
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.tools.options import groups as options
from tfrecordfs.tools.options.usage import COMMANDS
from tfrecordfs.tools.output import render

NAMES = [command.name for group in COMMANDS.values() for command in group]
# Each part may import itself and those before it. A part is a folder, or a module outside them.
LAYERS = [
    "index/base",
    "index/records",
    "index/sources",
    "index/classify",
    "index/storage",
    "index/judge",
    "index/catalog",
    "index/sidecars",
    "index/content",
    "index/options",
    "index/evidence",
    "index/file_report",
    "index/report",
    "index/build",
    "index/dataset",
    "index/gate",
    "index/repair",
    "vfs/stats",
    "vfs/errands",
    "vfs/read",
    "vfs/recovery",
    "vfs/view",
    "vfs/writes",
    "vfs/preload",
    "vfs/fuse",
    "vfs/daemon",
    "tools/output",
    "tools/options",
    "tools/steps",
    "tools/job",
    "tools/api",
    "tools/cli",
    "tools/commands",
    "tools/fstab",
]
MODULES = [
    path
    for top in ("index", "vfs", "tools")
    for path in (ROOT / top).rglob("[!_]*.py")
    if not {"dev", "package"} & set(path.relative_to(ROOT).parts)
]


def layer_of(path):
    return LAYERS.index("/".join(path.relative_to(ROOT).with_suffix("").parts[:2]))


def imports_of(path):
    """The product's modules that one imports, at its top or in a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else ROOT
            base = base.joinpath(*(node.module or "").removeprefix("tfrecordfs.").split("."))
            places = [base, *(base / each.name for each in node.names)]
            yield from filter(MODULES.__contains__, (place.with_suffix(".py") for place in places))


def test_imports_point_one_way_and_never_in_a_circle():
    graph = {path: set(imports_of(path)) for path in MODULES}
    assert {ROOT / "index/dataset.py", ROOT / "vfs/view/opener.py"} < graph[
        ROOT / "vfs/view/view.py"
    ]
    assert ROOT / "index/base/errors.py" in graph[ROOT / "index/dataset.py"]
    for path, imported in graph.items():
        assert [each for each in imported if layer_of(each) > layer_of(path)] == [], path
    graphlib.TopologicalSorter(graph).prepare()


def test_every_folder_is_small_installed_and_on_the_map():
    packaging = (ROOT / "pyproject.toml").read_text()
    architecture = (ROOT / "docs/architecture.md").read_text()
    for folder in {path.parent for path in MODULES}:
        parts = folder.relative_to(ROOT).parts
        assert f'"tfrecordfs.{".".join(parts)}",' in packaging
        assert f"`{'/'.join(parts)}/`" in architecture
    for folder in {path.parent for path in [*MODULES, *(ROOT / "tests").rglob("*.py")]}:
        assert len(list(folder.glob("[!_]*.py"))) <= 13, folder


def test_only_one_folder_reaches_into_libfuse():
    signs = re.compile(
        r"\bfuse_[a-z]|binding\.(module|library)\b|import (fuse|mfusepy)|\.contents\.fh"
    )
    assert {path.parent.name for path in MODULES if signs.search(path.read_text())} == {"libfuse"}


def test_the_manual_has_every_command_option_reason_and_diagnosis():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    words = [
        *NAMES,
        *(option.flag for option in options.ALL),
        *(r.value for r in Reason),
        *DIAGNOSES,
    ]
    assert [word for word in words if f"`{word}" not in manual] == []
    assert set(render.REASONS) == set(Reason)
