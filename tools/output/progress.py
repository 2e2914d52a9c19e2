"""Shows how far a scan has got: a live bar on a terminal, and plain lines elsewhere."""

import time
from typing import IO, TYPE_CHECKING

from tfrecordfs.index.base.text import amount

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.7  # a short run shows nothing, and does not pay for importing Rich
_LINE_SECONDS = 10.0


class Meter:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._label, self._done = "", 0
        self._started = self._due = 0.0
        self._first = 0.0, 0  # when the work first moved, and how far
        self._bar: Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        """The rate leaves out the start, in which helpers may take long to import TensorFlow."""
        now = time.monotonic()
        if label != self._label or done < self._done:
            self._label, self._started, self._due = label, now, now + _QUIET_SECONDS
            self._first = now, 0
        self._done = done
        if not self._first[1]:
            self._first = now, done
        if now < self._due:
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
        if self._bar:
            self._bar.stop()

    def _draw(self, label: str, share: float, figures: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            self._bar = Progress(
                "{task.description}",
                BarColumn(),
                "{task.fields[figures]}",
                console=Console(file=self._stream),
                auto_refresh=False,
                transient=True,
            )
            self._bar.add_task(label, total=1, figures=figures)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, description=label, completed=share, figures=figures, refresh=True)


def _clock(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
