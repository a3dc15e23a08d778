"""Reads rows from JSON Lines, CSV or plain lines, as people and their programs save them."""

import csv
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO, Literal

from llmbus.client.batch.encodings import as_text, certain_encoding
from llmbus.protocol import LlmbusError
from llmbus.protocol.requests import MAX_MESSAGE_BYTES as MAX_ROW

Format = Literal["jsonl", "csv", "lines"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["csv", "tsv", "tab", "psv"], "csv"),
}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
HEADER_LINES = 50  # The header must be within this many lines of the top.
_TOO_LONG = f"the row is over {MAX_ROW:,} characters"
# NaN is pandas' "missing". Infinity is no JSON either, and stays a word.
_JSON = json.JSONDecoder(strict=False, parse_constant=lambda word: None if word == "NaN" else word)
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Row:
    """One row of the input. If it could not be read, `problem` says why."""

    line: int  # The row begins on this line.
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def plain_name(name: str) -> str:
    """Normalizes a column's name, so that case, spaces, - and _ make no difference."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


class TextRows:
    """The rows of a text file. It can be read several times, and holds one row in memory."""

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        columns: Collection[str],
        kind: Format | None = None,
        encoding: str | None = None,
        *,
        one_a_line: bool = False,
        longest: int = MAX_ROW,
    ) -> None:
        """Detects the `kind` and the `encoding` unless they are given.

        A table's header is its first row that has all of `columns`. With `one_a_line`, JSON is
        always read as one value a line, which may have `longest` characters. `name` is for
        messages, and its suffix hints at the kind.
        """
        self._name = name
        self._columns = columns
        self._one_a_line = one_a_line
        self._longest = longest
        self.encoding = encoding or certain_encoding(file, name)
        self._text = as_text(file, self.encoding)
        try:
            self._text.read(1)
        except UnicodeError as error:  # such as UTF-16 that lacks its byte order mark
            raise LlmbusError(f"{name} is not {self.encoding} ({error}); see --encoding") from None
        self.kind = kind or _SUFFIXES.get(name.lower().rpartition(".")[2]) or self._guess()

    def __iter__(self) -> Iterator[Row]:
        read = {"jsonl": self._json, "csv": self._table, "lines": self._plain}[self.kind]
        for row in read():
            text = json.dumps(row.fields, ensure_ascii=False)
            if not text.isascii() and _UNDECODED.search(text):
                row = Row(row.line, problem="the row has bytes that are not text; see --encoding")  # noqa: PLW2901
            yield row

    def _guess(self) -> Format:
        first = next((text for _, text in self._lines() if text.strip()), "")
        if re.match(r'\s*(\[\s*)?\{\s*("|$)|\s*\[\s*$', first):
            return "jsonl"
        return "csv" if set(map(plain_name, self._columns)) - {"text"} else "lines"

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, from 1. A line over the limit is cut just past it."""
        self._text.seek(0)
        number = 0
        while line := self._text.readline(self._longest + 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = self._text.readline(MAX_ROW)
            number += 1
            # Joined files have byte order marks inside; old programs pad the end.
            yield number, line.lstrip("\ufeff").rstrip("\x00\x1a")

    def _plain(self) -> Iterator[Row]:
        for number, line in self._lines():
            if len(line) > MAX_ROW:
                yield Row(number, problem=_TOO_LONG)
            elif line.strip():
                yield Row(number, {"text": line.strip()})

    def _json(self) -> Iterator[Row]:
        """Yields one JSON value a line, unless the file begins as a list or an indented object."""
        opening = "\n".join(islice(filter(None, (text.strip() for _, text in self._lines())), 2))
        if not self._one_a_line and re.match(r'\[|\{(.*,)?\n"', opening):
            yield from self._json_document()
            return
        for number, line in self._lines():
            if len(line) > self._longest:
                yield Row(number, problem=f"the row is over {self._longest:,} characters")
            elif (text := line.strip().removesuffix(",")) and not text.startswith(
                ("#", "//", "```")
            ):
                try:
                    yield _json_row(number, _JSON.decode(text))
                except (ValueError, RecursionError) as error:
                    yield Row(number, problem=_not_json(error))

    def _json_document(self) -> Iterator[Row]:
        """Yields the values of a JSON list, or of indented objects one after another.

        A syntax error fails the whole file, since the next value's start cannot be found.
        """
        self._text.seek(0)
        text, place, number, in_list = "", 0, 1, False
        while True:
            if len(text) - place < MAX_ROW and (more := self._text.read(2 * MAX_ROW)):
                text, place = text[place:] + more, 0
            gap = _BETWEEN_VALUES.match(text, place)
            assert gap is not None
            number, place = number + gap[0].count("\n"), gap.end()
            if text[place : place + 1] in ("", "\x00", "\x1a"):
                return
            if text[place] == ("]" if in_list else "["):
                in_list, place = not in_list, place + 1
                continue
            try:
                value, end = _JSON.raw_decode(text, place)
            except (ValueError, RecursionError) as error:
                where = number + text.count("\n", place, getattr(error, "pos", place))
                raise LlmbusError(f"{self._name}, line {where}: {_not_json(error)}") from None
            yield _json_row(number, value)
            number, place = number + text.count("\n", place, end), end

    def _table(self) -> Iterator[Row]:
        csv.field_size_limit(MAX_ROW)
        start, header, delimiter = self._header()
        for number, cells in _records(self._lines(), delimiter):
            if number <= start or (isinstance(cells, list) and not "".join(cells).strip()):
                continue
            if isinstance(cells, str):
                yield Row(number, problem=cells)
                continue
            values = [cell.strip() for cell in cells]
            # Joining or pasting files leaves repeated headers and code fences.
            if values[: len(header)] == header or values == ["```"]:
                continue
            fields = {name: value for name, value in zip(header, values, strict=False) if name}
            counts = f"the row has {len(values)} cells and the header {len(header)}"
            problem = f"{counts}; quote a cell that holds {delimiter!r}"
            yield Row(number, fields, problem if "".join(values[len(header) :]) else None)

    def _header(self) -> tuple[int, list[str], str]:
        """Returns the header's line number, its names and the delimiter. Titles may precede it."""
        head = list(islice(self._lines(), HEADER_LINES))
        candidates = [
            (number, [cell.strip() for cell in cells], delimiter)
            for delimiter in _DELIMITERS
            for number, cells in _records(iter(head), delimiter)
            if isinstance(cells, list) and "".join(cells).strip()
        ]
        if not candidates:
            return HEADER_LINES, [], ","
        candidates.sort(key=lambda each: (each[0], -len(each[1])))
        for number, cells, delimiter in candidates:
            if is_header(cells, self._columns, f"{self._name}, line {number}"):
                if len(cells) == 1:  # A lone column needs no quotes around its commas.
                    return number, cells, _NO_DELIMITER
                while not cells[-1]:
                    cells.pop()
                return number, cells, delimiter
        first = [cells for _, cells, _ in candidates[: 5 * len(_DELIMITERS)]]
        raise LlmbusError(f"{no_header(self._name, self._columns, first)}, or pass --format lines")


def is_header(cells: list[str], columns: Collection[str], where: str) -> bool:
    """Returns whether the cells name all of `columns`. Raises if they name one twice."""
    wanted, names = set(map(plain_name, columns)), list(map(plain_name, cells))
    if not wanted <= set(names):
        return False
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise LlmbusError(f"{where}: two columns are named {twice[0]}; rename one")
    return True


def no_header(name: str, columns: Collection[str], first_rows: list[list[str]]) -> str:
    """Returns the message for a file in which no header was found."""
    widest: list[str] = max(first_rows, key=len, default=["missing"])
    return (
        f"{name} has no header with {', '.join(columns)}; its columns seem to be "
        f"{', '.join(widest)[:200]}. Name them in --prompt '... {{column}} ...'"
    )


def _records(
    lines: Iterator[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str] | str]]:
    """Yields each CSV record's line number, with its cells or with an error's message.

    A quote that is never closed fails only its own line: the lines after it are parsed again.
    """
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(lines, None)):
            taken.append(line)
            if len(line[1]) > MAX_ROW:
                raise csv.Error(_TOO_LONG)
            yield re.sub(r'(?<=") +$', "", line[1])

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, strict=True, skipinitialspace=True
            ):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            yield taken[0][0], f'the row is not CSV ({error}); write a " inside quotes as ""'
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _json_row(number: int, value: object) -> Row:
    if isinstance(value, str):
        return Row(number, {"text": value})
    if isinstance(value, dict):
        return Row(number, value)
    if isinstance(value, list):
        return Row(number, problem="the row is a list; write one object a line")
    return Row(number, problem='the row is neither an object, as {"text": "Hi"} is, nor a string')


def _not_json(error: Exception) -> str:
    return f"the row is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
