"""Recognises DALI's and the `tfrecord` package's offset indexes: "start size" on each line."""

from tfrecordfs.index.records.window import ByteSource, Window, read

_SAMPLE = 4096


def measure(source: ByteSource) -> tuple[int, int] | None:
    """The records and bytes that the file describes, or None if it is no such index."""
    size = source.size
    if not size:
        return None
    head = read(source, 0, _SAMPLE).decode("utf-8-sig", "replace").splitlines()
    tail = read(source, max(0, size - _SAMPLE), _SAMPLE).split()
    end = 0
    try:
        for line in head if size <= _SAMPLE else head[:-1]:
            if line.strip():
                start, length = map(int, line.split())
                if start != end or length < 16:
                    return None
                end += length
        if not end:
            return None
        described = end if size <= _SAMPLE else int(tail[-2]) + int(tail[-1])
    except (ValueError, IndexError):
        return None
    lines = sum(bytes(chunk).count(b"\n") for chunk in Window(source).chunks(0, size))
    lines += read(source, size - 1, 1) != b"\n"
    return lines, described
