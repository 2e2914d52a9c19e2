"""Shows how far a scan has got: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time

from tfrecordfs.index.base.text import amount

from .terminal import Terminal

_QUIET_SECONDS = 0.7  # a short run shows nothing
_LINE_SECONDS = 10.0


class Meter:
    def __init__(self, quiet: bool) -> None:
        self._stream, self._quiet = sys.stderr, quiet
        self._label, self._done = "", 0
        self._started = self._due = 0.0
        self._first = 0.0, 0  # when the work first moved, and how far
        self._drawn = 0  # the length of the line that is on the terminal

    def __call__(self, label: str, done: int, total: int) -> None:
        """The rate leaves out the start, in which helpers may take long to import TensorFlow."""
        now = time.monotonic()
        if label != self._label or done < self._done:
            self._label, self._started, self._due = label, now, now + _QUIET_SECONDS
            self._first = now, 0
        self._done = done
        if not self._first[1]:
            self._first = now, done
        if self._quiet or now < self._due:
            return
        figures = f"{amount(done)} of {amount(total)}, starting"
        if moved := done - self._first[1]:
            rate = moved / (now - self._first[0])
            left = _clock(round((total - done) / rate))
            figures = f"{amount(done)} of {amount(total)}, {amount(rate)}/s, {left} left"
        if self._stream.isatty():
            self._draw(label, done / max(total, 1), figures)
            self._due = now + 0.1
        elif moved or now - self._started > _LINE_SECONDS:
            print(f"{label}: {figures}", file=self._stream, flush=True)
            self._due = now + _LINE_SECONDS

    def close(self) -> None:
        if self._drawn:
            print(" " * self._drawn, end="\r", file=self._stream, flush=True)

    def _draw(self, label: str, share: float, figures: str) -> None:
        """The line stays short of the terminal's edge, so that the next can overwrite it."""
        out = Terminal(self._stream)
        cells = max(0, min(40, out.width - len(label) - len(figures) - 3))
        full, empty = "━·" if out.unicode else "#."
        bar = (full * round(min(share, 1) * cells)).ljust(cells, empty)
        line = f"{label} {bar} {figures}".ljust(self._drawn)[: out.width - 1]
        print(line, end="\r", file=self._stream, flush=True)
        self._drawn = len(line)


def _clock(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
