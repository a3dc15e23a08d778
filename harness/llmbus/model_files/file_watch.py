"""Notices when files change while they are being read."""

from collections.abc import Iterable
from pathlib import Path

from llmbus.protocol import LoadError


class FilesChanged(LoadError):
    """What was read may be a mix of two versions."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} changed while it was being read; try again once it is written")
        self.file = file


class FileWatch:
    """Remembers the state of some files, from the moment that it is made."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.stamps = {file: _stamp(file) for file in files}

    def check(self, *files: Path) -> None:
        """Raises FilesChanged for the given files, or without any, for all that it watches."""
        for file in files or self.stamps:
            if _stamp(file) != self.stamps.get(file):
                raise FilesChanged(file)


def _stamp(file: Path) -> tuple[int, ...] | None:
    """A copy can set the time of modification back, but not the time of the last change."""
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
