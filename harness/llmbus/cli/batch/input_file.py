"""Opens a batch's input, hashes it and reads it through once, before any request is sent."""

import argparse
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from llmbus.cli.batch.columns import columns_for
from llmbus.cli.batch.folder_rows import FolderRows
from llmbus.cli.batch.row_requests import RowRequests, RowSource
from llmbus.client import LlmbusError, RequestError
from llmbus.client.attachments import read_blob
from llmbus.client.batch import rows as text_files
from llmbus.media.files import HEAD_BYTES, kind_of

_MOST_COLUMNS = 1000  # This limits the input's columns, and the results' columns apart.
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class InputFile:
    """The input's `rows`, with their `total`, their columns, and a `digest` for resuming."""

    def __init__(
        self, flags: argparse.Namespace, requests: RowRequests, cleanup: ExitStack
    ) -> None:
        self.name = "the input" if flags.input == "-" else flags.input
        self._folder = requests.folder
        self.rows: RowSource
        if self._folder:
            self.rows = folder = FolderRows(self._folder, flags.output)
            content, has_pdf = folder.content, folder.has_pdf
        else:
            file = _open(flags.input, cleanup)
            content = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            self.rows, has_pdf = _rows(file, self.name, requests, flags, cleanup), False
        if requests.images:
            content.update(repr(requests.images).encode())
            for name, kind in _named_files(self.rows, requests):
                content.update(name.encode())
                has_pdf |= kind == "PDF"
        # A model that reads only text can still answer for a PDF.
        self.needs_sight = bool(self._folder or requests.images) and not has_pdf

        def digest(encoding: str | None) -> str:
            """Hashes the input and the options. Resume files hold this, so it must not change."""
            whole = content.copy()
            whole.update(repr([flags.prompt, flags.format, encoding, requests.options]).encode())
            whole.update(repr([flags.op, flags.query]).encode() if flags.op else b"")
            whole.update(repr(flags.sheet).encode() if flags.sheet else b"")
            return str(whole.hexdigest())

        self.digest = digest(flags.encoding)
        # A resume file of format 1 may hold this one.
        self.digest_with_guessed_encoding = digest(None)
        self.total = 0
        self.columns: dict[str, None] = {}
        self.result_columns: dict[str, None] = {}
        self._validate(requests)

    def place(self, row: text_files.Row) -> str:
        """Returns where a row is, for a message."""
        if self._folder:
            return f"{self._folder / row.fields['file']}, page {row.fields['page']}"
        return f"{self.name}, line {row.line}"

    def table_columns(self) -> list[str]:
        if max(len(self.columns), len(self.result_columns)) > _MOST_COLUMNS:
            raise LlmbusError(f"the table would have over {_MOST_COLUMNS:,} columns; write .jsonl")
        return list(self.columns)

    def _validate(self, requests: RowRequests) -> None:
        """Counts the rows and collects the columns. Raises if no row is usable."""
        usable, first_problem = False, None
        for row in self.rows:
            self.total += 1
            if len(self.columns) <= _MOST_COLUMNS:
                self.columns |= dict.fromkeys(row.fields)
            if usable and not requests.takes_fields_from(self.rows):
                continue
            try:
                needed, usable = columns_for(requests.request(row, self.rows)), True
                if len(self.result_columns) <= _MOST_COLUMNS:
                    self.result_columns |= dict.fromkeys(needed)
            except RequestError as error:
                place = row.fields["file"] if self._folder else f"line {row.line}"
                first_problem = first_problem or f"; {place}: {error}"
        if not usable:
            raise LlmbusError(f"{self.name} has no usable row{first_problem or ''}")


def _named_files(rows: RowSource, requests: RowRequests) -> Iterator[tuple[str, str | None]]:
    """Yields the hash and the kind of each file that a row names, so that a change is noticed."""

    @lru_cache(maxsize=1024)
    def inspect(path: Path) -> tuple[str, str | None]:
        blob = read_blob(path)
        return blob.name, kind_of(blob.data)

    for row in rows:
        with suppress(RequestError):  # That row fails when its turn comes.
            yield from map(inspect, requests.request(row, rows)["files"])


def _rows(
    file: BinaryIO, name: str, requests: RowRequests, flags: argparse.Namespace, cleanup: ExitStack
) -> RowSource:
    """Returns the reader for a text file or a workbook, going by the file's first bytes."""
    file.seek(0)
    magic = (head := file.read(HEAD_BYTES))[: len(_ZIP)]
    file.seek(0)
    if magic == _OLD_OFFICE:
        raise LlmbusError(f"{name} is an old or encrypted Office file; save it as a plain .xlsx")
    if magic != _ZIP:
        if flags.sheet:
            raise LlmbusError(f"{name} is no .xlsx workbook; leave out --sheet")
        try:
            return text_files.TextRows(file, name, requests.columns, flags.format, flags.encoding)
        except LlmbusError:
            if not (kind := kind_of(head)):
                raise
            cure = "put it in a folder and name that, or use llmbus ask"
            raise LlmbusError(f"{name} is not text, but a {kind} file; {cure}") from None
    # The workbook libraries are slow to import.
    from llmbus.cli.batch.xlsx.reader import Workbook
    from llmbus.cli.batch.xlsx.sheet_rows import SheetRows

    book = cleanup.enter_context(closing(Workbook(file, name)))
    return SheetRows(book, name, requests.columns, flags.sheet)


def _open(name: str, cleanup: ExitStack) -> BinaryIO:
    """Opens the input. It is read more than once, so a pipe is copied to a temporary file."""
    file = sys.stdin.buffer if name == "-" else cleanup.enter_context(Path(name).open("rb"))  # noqa: SIM115
    if name != "-" and file.seekable():
        return file
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
