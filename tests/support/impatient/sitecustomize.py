"""The command, with this folder on its path, waits for no scan. See the fixture `impatient`."""

import sys

if any(word.endswith("/tfrecordfs") for word in sys.orig_argv[:2]):
    from tfrecordfs.tools.job import sources

    sources.PATIENCE = sources.LEAST_PATIENCE = 0
