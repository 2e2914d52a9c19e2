"""The shape of the source, and that the manual keeps up with it."""

import ast
import graphlib
import re
from collections import defaultdict

from kit import ROOT

from tfrecordfs.index.classify.diagnoses import DIAGNOSES
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.tools.options.declared import OPTIONS
from tfrecordfs.tools.options.option import flag_for
from tfrecordfs.tools.options.usage import COMMANDS
from tfrecordfs.tools.output import render

TOPS = ("index", "vfs", "tools")  # each may import itself and those before it
MODULES = [
    path
    for top in TOPS
    for path in (ROOT / top).rglob("[!_]*.py")
    if not {"dev", "package"} & set(path.relative_to(ROOT).parts)
]


def part_of(path):
    """A folder below the top, or a module that stands outside those."""
    return path.relative_to(ROOT).with_suffix("").parts[:2]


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
    graphlib.TopologicalSorter(graph).prepare()
    parts = defaultdict(set)
    for path, imported in graph.items():
        parts[part_of(path)] |= set(map(part_of, imported)) - {part_of(path)}
    assert {("index", "base"), ("vfs", "read")} < parts["vfs", "view"]
    graphlib.TopologicalSorter(parts).prepare()
    for part, imported in parts.items():
        assert [each for each in imported if TOPS.index(each[0]) > TOPS.index(part[0])] == [], part


def test_every_folder_is_installed_and_on_the_map():
    packaging = (ROOT / "pyproject.toml").read_text()
    architecture = (ROOT / "docs/architecture.md").read_text()
    for folder in {path.parent for path in MODULES}:
        parts = folder.relative_to(ROOT).parts
        assert f'"tfrecordfs.{".".join(parts)}",' in packaging
        assert f"`{'/'.join(parts)}/`" in architecture


def test_only_one_folder_reaches_into_libfuse():
    signs = re.compile(
        r"\bfuse_[a-z]|binding\.(module|library)\b|import (fuse|mfusepy)|\.contents\.fh"
    )
    assert {path.parent.name for path in MODULES if signs.search(path.read_text())} == {"libfuse"}


def test_the_manual_has_every_command_option_reason_and_diagnosis():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    words = [
        *COMMANDS,
        *map(flag_for, OPTIONS),
        *(r.value for r in Reason),
        *DIAGNOSES,
    ]
    assert [word for word in words if f"`{word}" not in manual] == []
    assert set(render.REASONS) == set(Reason)
