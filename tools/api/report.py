"""The report as the API gives it. It is only data, so it can come from another process."""

import io
from copy import copy
from typing import Any

from tfrecordfs.index import report
from tfrecordfs.index.base.errors import LossError
from tfrecordfs.tools.output import render
from tfrecordfs.tools.output.terminal import Terminal

from .wording import in_python_terms


class Report:
    """The state of a source when it was indexed. It prints as its summary."""

    def __init__(self, found: report.Report, encoding: str = "keep") -> None:
        self.source, self.totals = found.source, found.totals
        self.files, self.problems, self.sets = found.files, found.problems, found.sets
        self.missing, self.gone, self.leftovers = found.missing, found.gone, found.leftovers
        self._json = found.to_json(with_files=False)
        self._refusal: LossError | None = None
        try:
            found.enforce()
        except LossError as error:
            self._refusal = error.with_traceback(None)
        render.summary(found, Terminal(text := io.StringIO()), encoding, everything=False)
        self._summary = text.getvalue().rstrip("\n")

    def enforce(self) -> None:
        """Raise LossError if a mount with the same options would be refused."""
        with in_python_terms():
            if self._refusal:
                raise copy(self._refusal)

    def to_json(self) -> dict[str, Any]:
        """What `tfrecordfs report --json` prints."""
        return {**self._json, "files": list(map(report.file_json, self.files))}

    def __repr__(self) -> str:
        return self._summary
