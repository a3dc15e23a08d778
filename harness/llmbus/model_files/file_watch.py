"""Lets a loader notice when files change while it is reading them."""

from collections.abc import Iterable
from pathlib import Path

from llmbus.protocol import LoadError


class FilesChanged(LoadError):
    """A file changed during a load, so what was read may be a mix of two versions."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} changed while it was being read; try again once it is written")
        self.file = file


class FileWatch:
    """Records the state of some files when it is made, to compare with later."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.stamps = {file: _stamp(file) for file in files}

    def check(self, *files: Path) -> None:
        """Raises FilesChanged if one of `files` has changed. By default it checks all its files."""
        for file in files or self.stamps:
            if _stamp(file) != self.stamps.get(file):
                raise FilesChanged(file)


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Identifies a file's version. It includes ctime, which unlike mtime no copy can set back."""
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
