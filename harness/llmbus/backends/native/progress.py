"""Shows how far packing has come: as a bar at a terminal, and otherwise as lines in the log."""

import logging
import sys
import time

import rich.progress
from rich.console import Console

log = logging.getLogger(__name__)

_REPORT_SECONDS = 5


class Progress:
    """It shows nothing until the first bytes are packed, since most starts pack none."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done, self._reported = 0, time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def advance(self, more: int) -> None:
        self._done += more
        if sys.stderr.isatty():
            self._draw()
        elif time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            share = self._done / self._total
            log.info("packing weights: %d%% of %d MB", 100 * share, self._total / 1e6)
        if self._done >= self._total:
            self.end()

    def end(self) -> None:
        """Packing may then begin again, as it does in memory after the disk has failed."""
        if self._bar:
            self._bar.stop()
        self._done, self._bar = 0, None

    def _draw(self) -> None:
        if self._bar is None:
            console = Console(stderr=True)
            self._bar = rich.progress.Progress(console=console, redirect_stdout=False)
            self._bar.add_task("packing weights", total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done)
