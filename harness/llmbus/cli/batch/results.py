"""Writes a batch's results, and remembers how far it got."""

import csv
import io
import json
import os
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from filelock import FileLock, Timeout

from llmbus.cli.batch.rows import Row
from llmbus.cli.terminal import harmless
from llmbus.protocol import LlmbusError, Reply

_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_OWN_COLUMNS = {  # by op
    None: ("reply", "finish_reason", "error"),
    "embed": ("embedding", "truncated", "error"),
    "rerank": ("score", "truncated", "error"),
    "classify": ("label", "probability", "labels", "truncated", "error"),
}
_PLACE_BYTES = 256


class JsonLines:
    header = b""

    def encode(self, row: Row, reply: Reply) -> bytes:
        answer = msgspec.to_builtins(msgspec.structs.replace(reply, id=None))
        record = json.dumps({"line": row.line, "input": row.fields, **answer}, ensure_ascii=False)
        return record.encode(errors="replace") + b"\n"


class Table:
    def __init__(
        self, columns: Sequence[str], delimiter: str, op: str | None, *, reasoning: bool
    ) -> None:
        self._columns = columns
        self._delimiter = delimiter
        self._own = ["line", *_OWN_COLUMNS[op], *["reasoning"] * reasoning]
        names = [f"input_{name}" if name in self._own else name for name in columns]
        # The mark is what makes Excel read UTF-8.
        self.header = "\ufeff".encode() + self._record(["line", *names, *self._own[1:]])

    def encode(self, row: Row, reply: Reply) -> bytes:
        given = [row.fields.get(name) for name in self._columns]
        own = _values(reply)
        return self._record([row.line, *given, *map(own.get, self._own[1:])])

    def _record(self, values: Sequence[Any]) -> bytes:
        # Always quoted, or a spreadsheet that splits at semicolons would find new cells inside.
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, values))
        return text.getvalue().encode(errors="replace")


def _values(reply: Reply) -> dict[str, Any]:
    """By column. Where a row has several texts, so has each of its results."""

    def each(values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else values or None

    labels = reply.labels or []
    return {
        "reply": reply.text,
        "finish_reason": reply.finish_reason,
        "error": reply.error and reply.error.message,
        "reasoning": reply.reasoning,
        "truncated": reply.truncated,
        "embedding": each(reply.embeddings or []),
        "score": each([r.score for r in sorted(reply.ranking or [], key=lambda r: r.index)]),
        "label": each([found[0].label for found in labels]),
        "probability": each([found[0].score for found in labels]),
        "labels": each([{one.label: one.score for one in found} for found in labels]),
    }


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class Place(msgspec.Struct):
    job: str  # a digest of the input and the options
    run: str  # requests are named after it, so that a later start finds their replies
    rows: int = 0
    failed: int = 0
    cancelled: int = 0
    bytes: int = 0
    reasoning: bool = False  # whether a table has that column


class Results:
    """Beside an unfinished file lies OUT.resume, which says how much of the file is whole."""

    def __init__(
        self, path: Path | None, job: str, cleanup: ExitStack, *, overwrite: bool = False
    ) -> None:
        self.place = Place(job, secrets.token_hex(8))
        self._file: BinaryIO = sys.stdout.buffer
        self._note: BinaryIO | None = None
        if path is None:
            return
        if path.exists() and not path.is_file():  # a pipe or a device
            self._file = cleanup.enter_context(path.open("wb"))
            return

        note = path.with_name(path.name + ".resume")
        self._file = cleanup.enter_context(path.open("ab"))
        _lock(path, cleanup)
        size = path.stat().st_size
        if not overwrite and note.exists() and note.stat().st_size:
            self.place = _resumed(note, job, size)
        elif not overwrite and size:
            raise LlmbusError(f"{path} exists, and no batch is unfinished; pass --overwrite")
        self._file.truncate(self.place.bytes)
        note.touch()
        self._note = cleanup.enter_context(note.open("r+b", buffering=0))
        self._save()

    @property
    def resumable(self) -> bool:
        return self._note is not None

    def write(self, data: bytes, *, rows: int = 1, failed: bool = False) -> None:
        self._file.write(harmless(data.decode()).encode() if self._file.isatty() else data)
        self._file.flush()
        self.place.rows += rows
        self.place.failed += failed
        self.place.bytes += len(data)
        self._save()

    def finish(self) -> None:
        if self._note:
            os.fsync(self._file.fileno())
            self._note.close()  # Windows deletes no open file
            Path(self._note.name).unlink()

    def _save(self) -> None:
        if self._note:  # one small write in place, which a kill cannot tear
            self._note.seek(0)
            self._note.write(msgspec.json.encode(self.place).ljust(_PLACE_BYTES))


def _lock(output: Path, cleanup: ExitStack) -> None:
    real = output.resolve()
    lock = real.with_name(real.name + ".resume.lock")  # OUT.lock might be the user's own
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise LlmbusError(f"another batch is writing {output}") from None
    cleanup.enter_context(held)
    if os.name == "posix":  # on Windows, releasing it does that
        cleanup.callback(lock.unlink, missing_ok=True)


def _resumed(note: Path, job: str, size: int) -> Place:
    cure = "pass --overwrite to start again"
    try:
        place = msgspec.json.decode(note.read_bytes(), type=Place)
    except msgspec.DecodeError:
        raise LlmbusError(f"{note} is damaged; {cure}") from None
    if place.job != job:
        raise LlmbusError(f"{note} is from a batch with other input or options; {cure}")
    if size < place.bytes:
        raise LlmbusError(f"{note} counts more rows than the output still has; {cure}")
    return place
