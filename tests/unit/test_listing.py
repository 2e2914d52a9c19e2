"""The listing of a source, and what tells one version of a file from another."""

import os
import stat
from contextlib import closing

import pytest

from tfrecordfs.index.sources import listing as listings
from tfrecordfs.index.sources.attributes import Signature, Stat
from tfrecordfs.index.sources.tree import Tree


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (Signature(1, 2, 3), True),
        (Signature(1, 2), True),
        (Signature(1), True),
        (Signature(0, 2, 3), False),
        (Signature(1, 0, 3), False),
        (Signature(1, 2, 0), False),
    ],
)
def test_signatures_agree_in_what_both_know(other, same):
    assert Signature(1, 2, 3).matches(other) == other.matches(Signature(1, 2, 3)) == same


def test_the_listing_gives_what_stat_does(crowd):
    with closing(Tree(str(crowd))) as tree:
        listing = listings.list_source(tree)
    names = sorted({*os.listdir(crowd)} - {"1500.nowhere"})
    assert listing.children == {"": names, "0500.d": ["inner"]}
    expected = {path: Stat.of(os.stat(crowd / path)) for path in [*names, "0500.d/inner"]}
    assert dict(listing.files) == {p: s for p, s in expected.items() if not stat.S_ISDIR(s.mode)}
    assert list(listing.failures) == ["1500.nowhere"]
