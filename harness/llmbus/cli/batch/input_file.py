"""A batch's input: opened, digested and read through once, before anything is asked."""

import argparse
import hashlib
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from llmbus.cli.batch.columns import columns_for
from llmbus.cli.batch.row_requests import RowRequests, RowSource
from llmbus.client import LlmbusError, RequestError
from llmbus.client.batch import rows as text_files

_MOST_COLUMNS = 1000  # of the input, and again of the results
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class InputFile:
    def __init__(self, flags: argparse.Namespace, asking: RowRequests, cleanup: ExitStack) -> None:
        self.name = "the input" if flags.input == "-" else flags.input
        file = _open(flags.input, cleanup)
        content = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]

        def digest(encoding: str | None) -> str:
            """Unfinished batches hold it, so it never changes."""
            whole = content.copy()
            whole.update(repr([flags.prompt, flags.format, encoding, asking.options]).encode())
            whole.update(repr([flags.op, flags.query]).encode() if flags.op else b"")
            whole.update(repr(flags.sheet).encode() if flags.sheet else b"")
            return str(whole.hexdigest())

        self.digest = digest(flags.encoding)
        self.digest_with_guessed_encoding = digest(None)  # which a note of format 1 may hold
        self.rows = _rows(file, self.name, asking, flags, cleanup)
        self.total = 0
        self.columns: dict[str, None] = {}
        self.result_columns: dict[str, None] = {}
        self._survey(asking)

    def table_columns(self) -> list[str]:
        if max(len(self.columns), len(self.result_columns)) > _MOST_COLUMNS:
            raise LlmbusError(f"the table would have over {_MOST_COLUMNS:,} columns; write .jsonl")
        return list(self.columns)

    def _survey(self, asking: RowRequests) -> None:
        """A file with no usable row is a mistake."""
        usable, first_problem = False, None
        for row in self.rows:
            self.total += 1
            if len(self.columns) <= _MOST_COLUMNS:
                self.columns |= dict.fromkeys(row.fields)
            if usable and not asking.takes_fields_from(self.rows):
                continue
            try:
                needed, usable = columns_for(asking.request(row, self.rows)), True
                if len(self.result_columns) <= _MOST_COLUMNS:
                    self.result_columns |= dict.fromkeys(needed)
            except RequestError as error:
                first_problem = first_problem or f"; line {row.line}: {error}"
        if not usable:
            raise LlmbusError(f"{self.name} has no usable row{first_problem or ''}")


def _rows(
    file: BinaryIO, name: str, asking: RowRequests, flags: argparse.Namespace, cleanup: ExitStack
) -> RowSource:
    file.seek(0)
    magic = file.read(len(_ZIP))
    file.seek(0)
    if magic == _OLD_OFFICE:
        raise LlmbusError(f"{name} is an old or encrypted Office file; save it as a plain .xlsx")
    if magic != _ZIP:
        if flags.sheet:
            raise LlmbusError(f"{name} is no .xlsx workbook; leave out --sheet")
        return text_files.TextRows(file, name, asking.columns, flags.format, flags.encoding)
    # Their libraries are slow to import.
    from llmbus.cli.batch.xlsx.reader import Workbook
    from llmbus.cli.batch.xlsx.sheet_rows import SheetRows

    book = cleanup.enter_context(closing(Workbook(file, name)))
    return SheetRows(book, name, asking.columns, flags.sheet)


def _open(name: str, cleanup: ExitStack) -> BinaryIO:
    """It is read more than once, so a pipe is copied to a temporary file."""
    file = sys.stdin.buffer if name == "-" else cleanup.enter_context(Path(name).open("rb"))  # noqa: SIM115
    if name != "-" and file.seekable():
        return file
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
