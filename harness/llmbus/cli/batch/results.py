"""Writes a batch's results, and remembers how far it got."""

import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from filelock import FileLock, Timeout

from llmbus.cli.terminal import harmless
from llmbus.protocol import LlmbusError

_NOTE_BYTES = 256


class ResumePoint(msgspec.Struct):
    job: str  # a digest of the input and the options
    run: str  # requests are named after it, so that a later start finds their replies
    rows: int = 0
    failed: int = 0
    cancelled: int = 0
    bytes: int = 0
    reasoning: bool = False  # whether a table has that column
    plugins: bool = False  # likewise, for their results
    has_all_columns: bool = False  # a table that an earlier release began has only the basic ones

    @classmethod
    def new(cls, job: str, info: Mapping[str, Any]) -> "ResumePoint":
        thinks, plugins = bool(info.get("reasoning_markers")), bool(info.get("plugins"))
        return cls(
            job, secrets.token_hex(8), reasoning=thinks, plugins=plugins, has_all_columns=True
        )


class Results:
    """Beside an unfinished file lies OUT.resume, which says how much of the file is whole."""

    def __init__(
        self,
        path: Path | None,
        fresh: ResumePoint,
        cleanup: ExitStack,
        *,
        overwrite: bool,
        redoes: bool,
    ) -> None:
        """If it `redoes` the file, it writes OUT.resume.new, which takes its place in the end."""
        self.point = fresh
        self._replaces = path.resolve() if path and redoes else None
        self._file: BinaryIO = sys.stdout.buffer
        self._note: BinaryIO | None = None
        if path is None:
            return
        if path.exists() and not path.is_file():  # a pipe or a device
            self._file = cleanup.enter_context(path.open("wb"))
            return

        if self._replaces:
            _lock(path, cleanup)
            path = self._replaces.with_name(self._replaces.name + ".resume.new")
            stat = self._replaces.stat()  # what was copied of another OUT must not come back
            fresh.job = hashlib.sha256(f"{fresh.job} {stat.st_mtime_ns}".encode()).hexdigest()
        note = path.with_name(path.name + ".resume")
        self._file = cleanup.enter_context(path.open("ab"))
        _lock(path, cleanup)
        if self._replaces:
            shutil.copymode(self._replaces, path)
        size = path.stat().st_size
        if not overwrite and note.exists() and note.stat().st_size:
            self.point = _resumed(
                note, fresh.job, size, f"delete {note}" if redoes else "pass --overwrite"
            )
        elif size and not (overwrite or redoes):
            cure = "pass --overwrite, or --retry-failed"
            raise LlmbusError(f"{path} exists, and no batch is unfinished; {cure}")
        self._file.truncate(self.point.bytes)
        note.touch()
        self._note = cleanup.enter_context(note.open("r+b", buffering=0))
        self._save()

    @property
    def resumable(self) -> bool:
        return self._note is not None

    def write(self, data: bytes, *, rows: int = 1, failed: bool = False) -> None:
        self._file.write(harmless(data.decode()).encode() if self._file.isatty() else data)
        self._file.flush()
        self.point.rows += rows
        self.point.failed += failed
        self.point.bytes += len(data)
        self._save()

    def finish(self) -> None:
        if self._note:
            os.fsync(self._file.fileno())
            self._note.close()  # Windows deletes no open file
            Path(self._note.name).unlink()
        if self._replaces:
            self._file.close()
            Path(self._file.name).replace(self._replaces)

    def _save(self) -> None:
        if self._note:  # one small write in place, which a kill cannot tear
            self._note.seek(0)
            self._note.write(msgspec.json.encode(self.point).ljust(_NOTE_BYTES))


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


def _resumed(note: Path, job: str, size: int, way_out: str) -> ResumePoint:
    cure = f"{way_out} to start again"
    try:
        point = msgspec.json.decode(note.read_bytes(), type=ResumePoint)
    except msgspec.DecodeError:
        raise LlmbusError(f"{note} is damaged; {cure}") from None
    if point.job != job:
        raise LlmbusError(f"{note} is from a batch with other input or options; {cure}")
    if size < point.bytes:
        raise LlmbusError(f"{note} counts more rows than the output still has; {cure}")
    return point
