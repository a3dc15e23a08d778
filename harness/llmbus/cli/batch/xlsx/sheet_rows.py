"""Reads a batch's rows from a sheet of a workbook, with each cell as a person sees it."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from llmbus.cli.batch.xlsx.cell_formats import display_text
from llmbus.cli.batch.xlsx.reader import Cell, Workbook
from llmbus.client.batch.rows import HEADER_LINES, Row, is_header, no_header, plain_name
from llmbus.protocol import LlmbusError

_UNCOMPUTED = "has a formula with no value; open the workbook in a spreadsheet, and save it"


class _SheetHeader(NamedTuple):
    sheet: str
    line: int
    names: list[str]


class SheetRows:
    """A sheet's rows. Like `TextRows`, it can be read again and holds one row in memory."""

    kind = "xlsx"

    def __init__(
        self, book: Workbook, name: str, columns: Collection[str], sheet: str | None = None
    ) -> None:
        """Finds the header. Without a `sheet`, exactly one sheet must have all of `columns`."""
        self._book = book
        self._name = name
        self._columns = columns
        if sheet is not None and sheet not in book.sheets:
            raise LlmbusError(f"{name} has no sheet {sheet}, only {', '.join(book.sheets)}")
        sheets = book.sheets if sheet is None else [sheet]
        headers = [header for each in sheets if (header := self._header_of(each))]
        if not headers:
            first = [texts for each in sheets for _, texts in islice(self._texts(each), 5)]
            raise LlmbusError(no_header(name, columns, first))
        if len(headers) > 1:
            names = ", ".join(header.sheet for header in headers)
            raise LlmbusError(f"{name} has such rows in the sheets {names}; pass --sheet")
        [self._header] = headers

    def __iter__(self) -> Iterator[Row]:
        sheet, start, header = self._header
        wanted = set(map(plain_name, self._columns))
        for number, cells in self._book.rows(sheet):
            values = _as_shown(cells)
            if number <= start or not any(values) or (len(header) > 1 and values == header):
                continue
            values += [""] * (len(header) - len(values))
            fields = {name: value for name, value in zip(header, values, strict=False) if name}
            problems = (
                f"the column {name} {_UNCOMPUTED}"
                for name, cell in zip(header, cells, strict=False)
                if cell.is_uncomputed and plain_name(name) in wanted
            )
            yield Row(number, fields, next(problems, None))

    def _texts(self, sheet: str) -> Iterator[tuple[int, list[str]]]:
        return ((number, _as_shown(cells)) for number, cells in self._book.rows(sheet) if cells)

    def _header_of(self, sheet: str) -> _SheetHeader | None:
        for number, names in islice(self._texts(sheet), HEADER_LINES):
            if is_header(names, self._columns, f"{self._name}, line {number}"):
                return _SheetHeader(sheet, number, names)
        return None


def _as_shown(cells: list[Cell]) -> list[str]:
    return [display_text(cell.value, cell.code).replace("\r\n", "\n").strip() for cell in cells]
