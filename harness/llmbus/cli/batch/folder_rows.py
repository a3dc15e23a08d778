"""The rows of a folder: one for each image, and for each page of a PDF or a TIFF file."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llmbus.cli.terminal import remark
from llmbus.client import LlmbusError, RequestError
from llmbus.client.attachments import read_blob
from llmbus.client.batch.rows import Row
from llmbus.media.files import HEAD_BYTES, kind_of, open_media

MAX_FILES = 1_000_000
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".gif", ".bmp"}
_SUFFIXES |= {".tif", ".tiff", ".pdf"}
# These are pictures that cannot be read. A failed row says so better than a remark would.
_SUFFIXES |= {".heic", ".heif", ".avif", ".jxl", ".jp2"}
_MOST_NAMED = 5


class _File(NamedTuple):
    name: str  # This is its path within the folder, with forward slashes.
    pages: int = 1
    problem: str | None = None


class FolderRows:
    """The files in a folder and below it, in the order of their names. Each is read once here."""

    kind = "folder"

    def __init__(self, folder: Path, output: Path | None) -> None:
        self._folder = folder
        self.content = hashlib.sha256()  # This covers the name and the bytes of every file.
        self.has_pdf = False
        names, passed_over = _list(folder, output)
        if passed_over:
            some = ", ".join(passed_over[:_MOST_NAMED]) + ", ..." * (len(passed_over) > _MOST_NAMED)
            remark(f"passing over {len(passed_over):,} hidden or other files: {some}")
        if not names:
            raise LlmbusError(f"{folder} has no image and no PDF")
        self._files = [self._inspect(name) for name in names]

    def __iter__(self) -> Iterator[Row]:
        pages = ((file, page) for file in self._files for page in range(1, file.pages + 1))
        for line, (file, page) in enumerate(pages, 1):
            yield Row(line, {"file": file.name, "page": page}, file.problem)

    def _inspect(self, name: str) -> _File:
        self.content.update(ascii(name).encode())
        try:
            blob = read_blob(self._folder.absolute() / name)
            self.content.update(blob.name.encode())
            kind = kind_of(blob.data)
            self.has_pdf |= kind == "PDF"
            # Any other kind has one page. An unknown one raises, and so is never sent.
            return _File(name, open_media(blob.data).pages if kind in ("PDF", "TIFF", None) else 1)
        except RequestError as error:
            return _File(name, problem=error.message)


def _list(folder: Path, output: Path | None) -> tuple[list[str], list[str]]:
    """Returns the names of the images and PDFs, and of all else but the batch's own files."""
    own = output.resolve() if output else None
    names: list[str] = []
    others: list[str] = []
    folders = [folder]
    while folders:
        for path in folders.pop().iterdir():
            name = path.relative_to(folder).as_posix()
            if own and path.name.startswith(own.name) and _is_written(path.resolve(), own):
                continue
            if path.name.startswith(".") or path.name == "__MACOSX":
                others.append(name)
            elif os.access(path, os.R_OK | os.X_OK) and path.is_dir() and not path.is_symlink():
                folders.append(path)
            else:
                (names if _is_media(path) else others).append(name)
            if len(names) + len(others) > MAX_FILES:
                raise LlmbusError(f"{folder} has over {MAX_FILES:,} files; name a part of it")
    return sorted(names, key=_natural_order), sorted(others, key=_natural_order)


def _is_written(path: Path, output: Path) -> bool:
    return path == output or str(path).startswith(f"{output}.resume")


def _is_media(path: Path) -> bool:
    """Goes by the suffix if there is one, since a camera's raw file begins as a TIFF file does."""
    if os.access(path, os.F_OK) and not path.is_file():  # A broken link is left to fail its row.
        return False
    if re.fullmatch(r"\.[A-Za-z]\w{0,7}", path.suffix):
        return path.suffix.lower() in _SUFFIXES
    try:
        with path.open("rb") as file:
            return kind_of(file.read(HEAD_BYTES)) is not None
    except OSError:
        return False


def _natural_order(name: str) -> tuple[str, str]:
    """Puts scan2 before scan10, as a file manager does."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), name.casefold()), name
