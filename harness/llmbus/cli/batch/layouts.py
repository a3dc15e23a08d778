"""Results as JSON Lines or as a table; and the same read back, to see which rows failed."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol, TextIO, TypeVar

import msgspec

from llmbus.cli.batch.answering import Result
from llmbus.client.batch.rows import Row

T = TypeVar("T")

_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_UNFINISHED = "length", "cancelled"
_BASIC_COLUMNS = {  # by op
    None: ("reply", "finish_reason", "error"),
    "embed": ("embedding", "truncated", "error"),
    "rerank": ("score", "truncated", "error"),
    "classify": ("label", "probability", "labels", "truncated", "error"),
}
_COLUMNS_OF_FIELDS = {
    "choices": ("probability", "probabilities"),
    "score": ("scores",),
    "echo": ("scores",),
    "logprobs": ("logprobs",),
    "n": ("outputs",),
    "num_beams": ("outputs",),
    "tools": ("tool_calls",),
}
_OF_THE_SCHEMA = "."  # begins the name of a field of the reply's JSON


class Written(NamedTuple):
    """A row of an earlier output."""

    data: bytes  # as this layout writes it
    failed: bool


class Layout(Protocol):
    header: bytes

    def encode(self, row: Row, result: Result) -> bytes: ...

    def read(self, file: TextIO, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        """Raises ValueError if the file is not the output of these rows."""


class JsonLines:
    header = b""

    def encode(self, row: Row, result: Result) -> bytes:
        record = msgspec.to_builtins(msgspec.structs.replace(result.reply, id=None))
        if result.problem:
            record["error"] = result.problem._asdict()
        if result.probabilities:
            record["probability"] = result.probabilities.get(result.reply.text)
            record["probabilities"] = result.probabilities
        return (
            _json({"line": row.line, "input": row.fields, **record}).encode(errors="replace")
            + b"\n"
        )

    def read(self, file: TextIO, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        for line, row in _beside(file, rows):
            match record := json.loads(line):
                case {"input": given} if _same(_json(given), _json(row.fields)):
                    failed = "error" in record or record.get("finish_reason") in _UNFINISHED
                    yield row, Written(line.encode(), failed)
                case _:
                    raise ValueError(f"it has another row for line {row.line}")


def columns_for(fields: Mapping[str, Any]) -> list[str]:
    """What a table needs beyond its basic columns, so that no result of this request is lost."""
    asked = [name for name in _COLUMNS_OF_FIELDS if fields.get(name) is not None]
    schema = fields.get("json_schema")
    with suppress(LookupError, TypeError, AttributeError):
        schema = schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]  # type: ignore[index]
    members = schema.get("properties") if isinstance(schema, dict) else None
    names = [_OF_THE_SCHEMA + name for name in members] if isinstance(members, dict) else []
    return names + [column for name in asked for column in _COLUMNS_OF_FIELDS[name]]


class Table:
    """The line, the input's columns, the basic ones of the op, and then `more`."""

    def __init__(
        self,
        inputs: Sequence[str],
        delimiter: str,
        op: str | None,
        more: Sequence[str] = (),
        *,
        reasoning: bool,
    ) -> None:
        basic = list(_BASIC_COLUMNS[op])
        if reasoning:
            basic.append("reasoning")
        self._inputs = inputs
        self._delimiter = delimiter
        self._own = [*basic, *more]
        taken = {"line", *basic, *inputs}
        given = [_free(n, "input_", taken) if n in ("line", *basic) else n for n in inputs]
        later = [_free(name.removeprefix(_OF_THE_SCHEMA), "reply_", taken) for name in more]
        self._names = list(map(_cell, ["line", *given, *basic, *later]))
        # The mark is what makes Excel read UTF-8.
        self.header = "\ufeff".encode() + self._record(self._names)

    def encode(self, row: Row, result: Result) -> bytes:
        own = _values(result)
        return self._record([*self._given(row), *(_cell(own.get(name)) for name in self._own)])

    def read(self, file: TextIO, rows: Iterator[Row]) -> Iterator[tuple[Row, Written]]:
        csv.field_size_limit(2**31 - 1)
        records = csv.DictReader(file, delimiter=self._delimiter, restval="")
        if extra := [name for name in records.fieldnames or () if name not in self._names]:
            raise ValueError(f"it has the column {extra[0]}, which these options would drop")
        for record, row in _beside(records, rows):
            cells, given = [record.get(name, "") for name in self._names], self._given(row)
            if not all(map(_same, cells[1:], given[1:])):
                raise ValueError(f"it has another row for line {row.line}")
            failed = bool(record.get("error")) or record.get("finish_reason") in _UNFINISHED
            yield row, Written(self._record(cells), failed)

    def _given(self, row: Row) -> list[str]:
        return [_cell(value) for value in (row.line, *map(row.fields.get, self._inputs))]

    def _record(self, cells: Collection[str]) -> bytes:
        # Always quoted, or a spreadsheet that splits at semicolons would find new cells inside.
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="replace")


def _beside(records: Iterable[T], rows: Iterator[Row]) -> Iterator[tuple[T, Row]]:
    for record, row in zip_longest(records, rows):
        if record is None or row is None:
            raise ValueError(f"it has {'fewer' if record is None else 'more'} rows")
        yield record, row


def _free(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name


def _values(result: Result) -> dict[str, Any]:
    """By column. Where a row has several texts, so has each of its results."""

    def each(values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else values or None

    reply, members = result.reply, {}
    with suppress(ValueError, RecursionError, AttributeError):
        members = {_OF_THE_SCHEMA + name: value for name, value in json.loads(reply.text).items()}
    labels, weighed = reply.labels or [], result.probabilities
    return {
        **msgspec.structs.asdict(reply),
        **members,
        "reply": reply.text,
        "error": result.problem and result.problem.message,
        "embedding": each(reply.embeddings or []),
        "score": each([r.score for r in sorted(reply.ranking or [], key=lambda r: r.index)]),
        "label": each([found[0].label for found in labels]),
        "labels": each([{one.label: one.score for one in found} for found in labels]),
        "probability": weighed.get(reply.text) if weighed else each([f[0].score for f in labels]),
        "probabilities": weighed,
    }


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else _json(value)
    is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
    return f"'{text}" if _FORMULA.match(text) and not is_number else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)


def _same(written: str, given: str) -> bool:
    return written.encode() == given.encode(errors="replace")
