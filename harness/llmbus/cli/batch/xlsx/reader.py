"""Reads an .xlsx file a row at a time, in memory that does not grow with the file."""

import re
import sqlite3
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple

from defusedxml.ElementTree import iterparse
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.datetime import from_excel
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from llmbus.protocol import LlmbusError
from llmbus.protocol.requests import MAX_MESSAGE_BYTES as MAX_ROW

_MOST_AT_ONCE = 16 << 20  # One row, or a part that is read whole, may have this many bytes of XML.
_MOST_GROWTH = 200  # A file may unpack to this many times its size. A real one grows tenfold.
_ESCAPE = re.compile("(?:_x[0-9A-Fa-f]{4}_)+")
# openpyxl lacks the East Asian dates and times, and has no semicolons in its accounting format.
_EAST_ASIAN = {*range(27, 37), *range(50, 59)}
_BUILT_IN = {**BUILTIN_FORMATS, 44: '"$"#,##0.00;"$"(#,##0.00);"$"-'}
# A damaged file raises all of these from somewhere in openpyxl.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, RuntimeError),
    *(LookupError, ValueError, TypeError, AttributeError, ArithmeticError),
)


class Cell(NamedTuple):
    value: Any = None
    code: str = "General"  # This is the cell's number format.
    is_uncomputed: bool = False  # A program wrote this formula, and no spreadsheet has run it.


class _Archive(zipfile.ZipFile):
    """A zip file that refuses to read a large part whole.

    `ZipFile` unpacks no more than a part declares, so the declared sizes bound a zip bomb.
    """

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        if self.getinfo(name).file_size > _MOST_AT_ONCE:
            raise ValueError(f"its part {name} is over {_MOST_AT_ONCE:,} bytes")
        return super().read(name, pwd)


class _LimitedStream:
    """A stream that raises once too much has been read since `held` was last reset.

    This keeps one huge XML element from filling the memory.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.held = 0

    def read(self, size: int = _MOST_AT_ONCE + 1) -> bytes:
        self.held += len(data := self._stream.read(size))
        if self.held > _MOST_AT_ONCE:
            raise ValueError(f"one row or text has over {_MOST_AT_ONCE:,} bytes")
        return data


class Workbook:
    """An .xlsx file that is open for reading.

    openpyxl's own loader keeps every text and a trace of every row in memory. So this class drives
    openpyxl's parsers itself, and keeps the shared texts in a temporary SQLite file.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._name = name
        with self._reading(), warnings.catch_warnings(action="ignore"):
            self._archive = _Archive(file)
            unpacked = sum(part.file_size for part in self._archive.infolist())
            if unpacked > max(_MOST_AT_ONCE, _MOST_GROWTH * file.seek(0, 2)):
                raise ValueError(f"it unpacks to over {_MOST_GROWTH} times its size")
            reader: Any = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            reader.archive = self._archive
            reader.read_manifest()
            reader.read_workbook()
            self._book = reader.wb
            apply_stylesheet(self._archive, self._book)
            self._parts = {
                sheet.name: link.target
                for sheet, link in reader.parser.find_sheets()
                if sheet.state == "visible" and link.Type.endswith("/worksheet")
            }
            self._texts = sqlite3.connect("")  # The empty name makes a temporary file.
            self._texts.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, text)")
            if shared := reader.package.find(SHARED_STRINGS):
                found = self._elements(shared.PartName[1:], f"{{{SHEET_MAIN_NS}}}si")
                texts = (getattr(Text.from_tree(each), "content", "") for each in found)
                self._texts.executemany("INSERT INTO texts VALUES (?, ?)", enumerate(texts))

    @property
    def sheets(self) -> list[str]:
        """The names of the sheets that are not hidden."""
        return list(self._parts)

    def rows(self, sheet: str) -> Iterator[tuple[int, list[Cell]]]:
        """Yields each row's number and cells. Empty rows may be left out."""
        book = self._book
        # With a range for its texts, the parser leaves a shared text as its number.
        parser: Any = WorkSheetParser(
            None,  # type: ignore[arg-type]
            range(1 << 32),  # type: ignore[arg-type]
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        with self._reading():
            for row in self._elements(self._parts[sheet], ROW_TAG):
                number, parsed = parser.parse_row(row)
                parser.row_dimensions.clear()
                cells, size = {}, 0
                for element, found in zip(row, parsed, strict=True):
                    if (cell := self._cell(element, found)).value is not None:
                        cells[found["column"]] = cell
                    if (size := size + len(str(cell.value))) > MAX_ROW:
                        raise ValueError(f"row {number} is over {MAX_ROW:,} characters")
                yield number, [cells.get(at + 1, Cell()) for at in range(max(cells, default=0))]

    def close(self) -> None:
        self._texts.close()

    def _cell(self, element: Any, found: dict[str, Any]) -> Cell:
        value, formula = found["value"], element.findtext(FORMULA_TAG)
        if value is None:  # A formula's empty text is stored this way too.
            is_uncomputed = formula is not None and element.get("t") != "str"
            return Cell(f"={formula}", is_uncomputed=True) if is_uncomputed else Cell()
        if element.get("t") == "s":
            query = "SELECT text FROM texts WHERE number = ?"
            [value] = self._texts.execute(query, [value]).fetchone()
        if isinstance(value, str):
            return Cell(_ESCAPE.sub(_unescaped, value))
        number = self._book._cell_styles[found["style_id"] or 0].numFmtId
        if number in _EAST_ASIAN and type(value) in (int, float):
            code = "hh:mm:ss" if value < 1 else "yyyy-mm-dd" + " hh:mm:ss" * bool(value % 1)
            return Cell(from_excel(value, self._book.epoch), code)
        if number < BUILTIN_FORMATS_MAX_SIZE:
            return Cell(value, _BUILT_IN.get(number, "General"))
        return Cell(value, self._book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE])

    def _elements(self, part: str, tag: str) -> Iterator[Any]:
        """Yields the elements with this tag in a part of the archive, and frees each afterwards."""
        with self._archive.open(part) as stream:
            metered, inside = _LimitedStream(stream), 0
            parents: list[Any] = []
            for event, element in iterparse(metered, ("start", "end")):
                if event == "start":
                    parents.append(element)
                    inside += element.tag == tag
                    continue
                parents.pop()
                if element.tag == tag:
                    yield element
                    inside, metered.held = inside - 1, 0
                if parents and not inside:
                    parents[-1].remove(element)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            problem = f"{self._name} cannot be read as a workbook ({error})"
            raise LlmbusError(f"{problem}; save it again as .xlsx, or as CSV") from None


def _unescaped(escapes: re.Match[str]) -> str:
    """Decodes a run of `_xHHHH_` escapes. Each is a UTF-16 unit, so two may be one character."""
    return bytes.fromhex(re.sub("[_x]", "", escapes[0])).decode("utf-16-be", "replace")
