"""Results as JSON Lines or as a table; and the same read back, to go on from them."""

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

T = TypeVar("T")

_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


class Written(NamedTuple):
    """A row of an output."""

    data: bytes  # as its layout appends it
    values: Mapping[str, Any]  # its results by column; a table that is read back has them as text

    @property
    def is_answered(self) -> bool:
        ended_early = self.values.get("finish_reason") in ("length", "cancelled")
        return not (self.values["error"] or ended_early)


class OutputFormat(ABC):
    header = b""

    @abstractmethod
    def encode(self, row: Row, result: RowResult) -> Written: ...

    @abstractmethod
    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        """Raises ValueError if the file is not the output of these rows."""

    def check(self, rows: Iterable[Row], name: str) -> None:  # noqa: B027
        """Raises if the file could not hold the input."""

    def publish(self, appended: Path, output: Path) -> None:
        appended.replace(output)


class JsonLines(OutputFormat):
    def encode(self, row: Row, result: RowResult) -> Written:
        record = msgspec.to_builtins(msgspec.structs.replace(result.reply, id=None))
        if result.problem:
            record["error"] = result.problem._asdict()
        if result.reply.probabilities:
            record["probability"] = result.reply.probabilities.get(result.reply.text)
        return Written(
            json_line({"line": row.line, "input": row.fields, **record}), values_of(result)
        )

    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line, row in _beside(file, rows):
                record = json.loads(line)
                given = record.get("input") if isinstance(record, dict) else None
                if json_line(given) != json_line(row.fields):
                    raise ValueError(f"it has another row for line {row.line}")
                reply = msgspec.convert(record | {"error": None}, Reply)
                values = values_of(RowResult(reply)) | {"error": record.get("error")}
                yield row, Written(line.encode(), values)


class Table(OutputFormat):
    """What CSV and a workbook share."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = list(map(self._cell, columns.names))

    @abstractmethod
    def _cell(self, value: Any) -> Any:
        """The value as the file holds it."""

    @abstractmethod
    def _record(self, cells: Sequence[Any]) -> bytes: ...

    @abstractmethod
    def _records(self, path: Path) -> Iterator[list[Any]]: ...

    def _value(self, cell: Any) -> Any:
        return cell

    def encode(self, row: Row, result: RowResult) -> Written:
        own = self._columns.own(result)
        cells = [self._cell(value) for value in (*self._columns.given(row), *own.values())]
        return Written(self._record(cells), values_of(result))

    def read(self, path: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        records = (record for record in self._records(path) if record)
        names = next(records, [])
        if extra := [name for name in names if name not in self._names]:
            raise ValueError(f"it has the column {extra[0]}, which these options would drop")
        for record, row in _beside(records, rows):
            by_name = dict(zip(names, record, strict=False))
            cells = [by_name.get(name, "") for name in self._names]
            given = list(map(self._cell, self._columns.given(row)))
            if self._record(cells[1 : len(given)]) != self._record(given[1:]):
                raise ValueError(f"it has another row for line {row.line}")
            values = self._columns.own_among(list(map(self._value, cells)))
            yield row, Written(self._record(cells), values)


class Delimited(Table):
    def __init__(self, columns: Columns, delimiter: str) -> None:
        super().__init__(columns)
        self._delimiter = delimiter
        # The mark is what makes Excel read UTF-8.
        self.header = "\ufeff".encode() + self._record(self._names)

    def _cell(self, value: Any) -> str:
        text = as_text(value)
        is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
        return f"'{text}" if _FORMULA.match(text) and not is_number else text

    def _value(self, cell: str) -> str:
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell

    def _record(self, cells: Sequence[str]) -> bytes:
        # Always quoted, or a spreadsheet that splits at semicolons would find new cells inside.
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


def _beside(records: Iterable[T], rows: Iterator[Row]) -> Iterator[tuple[T, Row]]:
    for record, row in zip_longest(records, rows):
        if record is None or row is None:
            raise ValueError(f"it has {'fewer' if record is None else 'more'} rows")
        yield record, row


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)


def json_line(value: Any) -> bytes:
    return _json(value).encode(errors="replace") + b"\n"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
