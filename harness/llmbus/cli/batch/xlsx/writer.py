"""Writes a batch's results as .xlsx. Every text is a text cell, even if it looks like a formula."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import xlsxwriter

from llmbus.cli.batch.columns import Columns
from llmbus.cli.batch.output_formats import OutputRow, TableFormat, as_text, json_line
from llmbus.cli.batch.row_results import RowProblem, RowResult
from llmbus.cli.batch.xlsx.reader import Workbook
from llmbus.client.batch.rows import Row
from llmbus.protocol import LlmbusError, Reply

MOST_ROWS = (1 << 20) - 1  # A sheet holds this many rows below its header.
MOST_CHARACTERS = 32_767  # A cell holds this many, and one beyond U+FFFF counts twice.
_CURE = "write .csv or .jsonl"


class Spreadsheet(TableFormat):
    """The .xlsx output format.

    A workbook cannot be appended to, so the rows are kept as JSON lists, one a line, until
    `publish` builds it.
    """

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self.header = self._record(self._names)

    def check(self, rows: Iterable[Row], name: str) -> None:
        if problem := _too_long(["name"] * len(self._names), self._names):
            raise LlmbusError(f"{name}: a column's {problem}")
        for count, row in enumerate(rows, 1):
            if count > MOST_ROWS:
                raise LlmbusError(f"{name} has more rows than a sheet's {MOST_ROWS:,}; {_CURE}")
            if problem := _too_long(list(row.fields), list(row.fields.values())):
                raise LlmbusError(f"{name}, line {row.line}: {problem}")

    def encode(self, row: Row, result: RowResult) -> OutputRow:
        result_cells = self._columns.result_cells(result)
        if problem := _too_long(list(result_cells), list(result_cells.values())):
            result = RowResult(Reply(text=""), RowProblem("too_long", problem))
        return super().encode(row, result)

    def publish(self, appended: Path, output: Path) -> None:
        with tempfile.TemporaryDirectory(
            prefix=f"{output.name}.resume.", dir=output.parent
        ) as work:
            with (made := Path(work, "made")).open("wb") as file:
                options = {"constant_memory": True, "tmpdir": work, "use_zip64": True}
                try:
                    with xlsxwriter.Workbook(file, options) as book:
                        _fill(book, self._records(appended))
                except xlsxwriter.exceptions.FileCreateError as error:
                    raise error.args[0] from None  # Raise the OSError that it wraps.
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(appended, made)
            made.replace(output)

    def _cell(self, value: Any) -> str | float:
        """Converts a value to a cell. A number of over 15 digits, such as an id, must be text."""
        if type(value) is int and abs(value) < 10**15:
            return value
        if type(value) is float and math.isfinite(value) and abs(value) < 10**15:
            return int(value) if value.is_integer() else float(f"{value:.15g}")
        return as_text(value)

    def _record(self, cells: Sequence[Any]) -> bytes:
        return json_line(list(map(self._cell, cells)))

    def _records(self, path: Path) -> Iterator[list[Any]]:
        with path.open("rb") as file:
            if path.suffix.lower() != ".xlsx":
                yield from map(json.loads, file)
                return
            with closing(Workbook(file, str(path))) as book:
                if len(book.sheets) != 1:
                    raise ValueError("it has other sheets, which would be lost")
                for _, cells in book.rows(book.sheets[0]):
                    yield ["" if cell.value is None else cell.value for cell in cells]


def _fill(book: Any, records: Iterator[list[Any]]) -> None:
    sheet = book.add_worksheet("results")
    sheet.freeze_panes(1, 0)
    text = book.add_format({"num_format": "@"})  # This keeps a cell text when it is edited.
    for row, cells in enumerate(records):
        for column, cell in enumerate(cells):
            if not isinstance(cell, str):
                sheet.write_number(row, column, cell)
            elif cell:
                sheet.write_string(row, column, cell, text)


def _too_long(names: Sequence[str], values: Sequence[Any]) -> str | None:
    """Returns a message for the first value that a cell cannot hold, or None."""
    for name, value in zip(names, values, strict=True):
        length = len(as_text(value).encode("utf-16-le", "replace")) // 2
        if length > MOST_CHARACTERS:
            return (
                f"{name} has {length:,} characters, and a cell holds {MOST_CHARACTERS:,}; {_CURE}"
            )
    return None
