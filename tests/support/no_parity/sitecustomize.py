"""A Python with this folder on its path makes no parity. See the fixture `no_parity`."""

import contextlib

with contextlib.suppress(ImportError):  # the Pythons of other TensorFlows have no tfrecordfs
    from tfrecordfs.index.records import parity

    parity._NARROWEST = parity.GROUP
