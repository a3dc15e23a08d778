"""A batch's input: opened, digested and read through once, before anything is asked."""

import argparse
import hashlib
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from llmbus.cli.batch.asking import Asking
from llmbus.cli.batch.layouts import columns_for
from llmbus.cli.terminal import remark
from llmbus.client import LlmbusError, RequestError
from llmbus.client.batch.encodings import guessed
from llmbus.client.batch.rows import Rows

_MOST_COLUMNS = 1000  # of the input, and again of the results


class Source:
    def __init__(self, flags: argparse.Namespace, asking: Asking, cleanup: ExitStack) -> None:
        self.name = "the input" if flags.input == "-" else flags.input
        file = _open(flags.input, cleanup)
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        digest.update(repr([flags.prompt, flags.format, flags.encoding, asking.options]).encode())
        if flags.op:
            digest.update(repr([flags.op, flags.query]).encode())
        self.digest: str = digest.hexdigest()  # unfinished batches hold it, so it never changes
        file.seek(0)
        self.rows = Rows(file, self.name, asking.columns, flags.format, flags.encoding)
        if not flags.encoding and (doubt := guessed(self.name, self.rows.encoding)):
            remark(f"llmbus: {doubt}; if that is wrong, pass --encoding")
        self.total = 0
        self.columns: dict[str, None] = {}
        self.result_columns: dict[str, None] = {}
        self._survey(asking)

    def _survey(self, asking: Asking) -> None:
        """A file with no usable row is a mistake."""
        usable, first_problem = False, None
        for row in self.rows:
            self.total += 1
            if len(self.columns) < _MOST_COLUMNS:
                self.columns |= dict.fromkeys(row.fields)
            if usable and not asking.takes_fields_from(self.rows):
                continue
            try:
                needed, usable = columns_for(asking.request(row, self.rows)), True
                if len(self.result_columns) < _MOST_COLUMNS:
                    self.result_columns |= dict.fromkeys(needed[-_MOST_COLUMNS:])
            except RequestError as error:
                first_problem = first_problem or f"; line {row.line}: {error}"
        if not usable:
            raise LlmbusError(f"{self.name} has no usable row{first_problem or ''}")


def _open(name: str, cleanup: ExitStack) -> BinaryIO:
    """It is read more than once, so a pipe is copied to a temporary file."""
    file = sys.stdin.buffer if name == "-" else cleanup.enter_context(Path(name).open("rb"))  # noqa: SIM115
    if name != "-" and file.seekable():
        return file
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
