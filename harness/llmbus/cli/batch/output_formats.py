"""Encodes a batch's results as JSON Lines or CSV, and reads them back to resume or retry.

The .xlsx format is in `xlsx/writer.py`.
"""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from llmbus.cli.batch.columns import Columns, values_of
from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.rows import Row
from llmbus.protocol import Reply
from llmbus.protocol.values import on_one_line

T = TypeVar("T")

_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


class OutputRow(NamedTuple):
    """One row of the output, either newly encoded or read back."""

    data: bytes  # These are the bytes that are appended to the file.
    # These are the results by column. A table that is read back has them as text.
    values: Mapping[str, Any]

    @property
    def is_answered(self) -> bool:
        """Whether `--retry-failed` keeps this row."""
        ended_early = self.values.get("finish_reason") in ("length", "cancelled")
        return not (self.values["error"] or ended_early)


class OutputFormat(ABC):
    """A kind of output file, which is written by appending `header` and then each row."""

    header = b""

    @abstractmethod
    def encode(self, row: Row, result: RowResult) -> OutputRow: ...

    @abstractmethod
    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, OutputRow]]:
        """Yields each input row with its row in the file. Raises ValueError if they differ."""

    def check(self, rows: Iterable[Row], name: str) -> None:  # noqa: B027
        """Raises if this format could not hold the input's rows."""

    def publish(self, appended: Path, output: Path) -> None:
        """Makes the final output from the file that the rows were appended to."""
        appended.replace(output)


class JsonLines(OutputFormat):
    def encode(self, row: Row, result: RowResult) -> OutputRow:
        record = msgspec.to_builtins(msgspec.structs.replace(result.reply, id=None))
        if result.problem:
            record["error"] = result.problem._asdict()
        if result.reply.probabilities:
            record["probability"] = result.reply.probabilities.get(result.reply.text)
        return OutputRow(
            json_line({"line": row.line, "input": row.fields, **record}), values_of(result)
        )

    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, OutputRow]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line, row in _paired(file, rows):
                record = json.loads(line)
                given = record.get("input") if isinstance(record, dict) else None
                if json_line(given) != json_line(row.fields):
                    raise ValueError(f"it has another row for line {row.line}")
                reply = msgspec.convert(record | {"error": None}, Reply)
                values = values_of(RowResult(reply)) | {"error": record.get("error")}
                yield row, OutputRow(line.encode(), values)


class TableFormat(OutputFormat):
    """The base of the formats that have columns: CSV, TSV and .xlsx."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = list(map(self._cell, columns.names))

    @abstractmethod
    def _cell(self, value: Any) -> Any:
        """Converts a value to the cell that the file holds."""

    @abstractmethod
    def _record(self, cells: Sequence[Any]) -> bytes:
        """Encodes one row of cells."""

    @abstractmethod
    def _records(self, path: Path) -> Iterator[list[Any]]:
        """Yields the cells of each row in the file, beginning with the header."""

    def _value(self, cell: Any) -> Any:
        """Converts a cell that was read back to its value."""
        return cell

    def encode(self, row: Row, result: RowResult) -> OutputRow:
        result_cells = self._columns.result_cells(result)
        cells = [
            self._cell(value) for value in (*self._columns.input_cells(row), *result_cells.values())
        ]
        return OutputRow(self._record(cells), values_of(result))

    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, OutputRow]]:
        records = (record for record in self._records(path) if record)
        names = next(records, [])
        if extra := [name for name in names if name not in self._names]:
            raise ValueError(f"it has the column {extra[0]}, which these options would drop")
        for record, row in _paired(records, rows):
            by_name = dict(zip(names, record, strict=False))
            cells = [by_name.get(name, "") for name in self._names]
            given = list(map(self._cell, self._columns.input_cells(row)))
            if self._record(cells[1 : len(given)]) != self._record(given[1:]):
                raise ValueError(f"it has another row for line {row.line}")
            values = self._columns.results_in(list(map(self._value, cells)))
            yield row, OutputRow(self._record(cells), values)


class Delimited(TableFormat):
    """CSV or TSV. A text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def __init__(self, columns: Columns, delimiter: str) -> None:
        super().__init__(columns)
        self._delimiter = delimiter
        # The byte order mark is what makes Excel read UTF-8.
        self.header = "\ufeff".encode() + self._record(self._names)

    def _cell(self, value: Any) -> str:
        text = as_text(value)
        is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
        return f"'{text}" if _FORMULA.match(text) and not is_number else text

    def _value(self, cell: str) -> str:
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell

    def _record(self, cells: Sequence[str]) -> bytes:
        # Every cell is quoted, or a spreadsheet that splits at semicolons would find new cells
        # inside.
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="replace")

    def _records(self, path: Path) -> Iterator[list[str]]:
        csv.field_size_limit(2**31 - 1)
        with path.open(encoding="utf-8-sig", newline="") as file:
            try:
                yield from csv.reader(file, delimiter=self._delimiter)
            except csv.Error as error:
                raise ValueError(error) from None


def _paired(records: Iterable[T], rows: Iterator[Row]) -> Iterator[tuple[T, Row]]:
    """Zips the output's records with the input's rows. Raises ValueError if the counts differ."""
    for record, row in zip_longest(records, rows):
        if record is None or row is None:
            raise ValueError(f"it has {'fewer' if record is None else 'more'} rows")
        yield record, row


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)


def json_line(value: Any) -> bytes:
    return on_one_line(_json(value).encode(errors="replace")) + b"\n"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
