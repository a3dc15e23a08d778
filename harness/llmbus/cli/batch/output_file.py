"""Writes a batch's results, and remembers how far it got."""

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from msgspec.structs import replace

from llmbus.cli.batch.output_formats import OutputFormat
from llmbus.cli.batch.resume_point import ResumePoint, read_note, write_note
from llmbus.cli.terminal import harmless
from llmbus.protocol import LlmbusError


class OutputFile:
    """Rows are appended to a file, beside which a note says how much of it is safely on disk."""

    def __init__(
        self,
        output: Path | None,
        fresh: ResumePoint,
        cleanup: ExitStack,
        *,
        overwrite: bool,
        redoes: bool,
        is_workbook: bool,
        former_digests: Sequence[str] = (),
    ) -> None:
        """An output that it `redoes`, or a workbook, is made of another file in the end."""
        self.point = fresh  # replaced whole, so that a signal never finds it half changed
        self.discarded: ResumePoint | None = None  # the unfinished batch that was overwritten
        self.path: Path | None = None  # of the rows so far, if the batch can be resumed
        self.is_reread = False  # it was begun in a guessed encoding, and now has one that is given
        self._saved: ResumePoint | None = None
        self._file: BinaryIO = sys.stdout.buffer
        if output is None:
            return
        if output.exists() and not output.is_file():  # a pipe or a device
            if is_workbook:
                raise LlmbusError(f"a workbook must be a file, and {output} is not")
            self._file = cleanup.enter_context(output.open("wb"))
            return

        _lock(output, cleanup)
        self._output = output.resolve() if redoes or is_workbook else output
        suffix = ".resume.new" if redoes else ".resume.rows" if is_workbook else ""
        self.path = _beside(self._output, suffix)
        self._note = _beside(self.path if redoes else self._output, ".resume")
        digests = [fresh.digest, *former_digests]
        if redoes:
            _lock(self.path, cleanup)
            # What was copied of another OUT must not come back.
            written = self._output.stat().st_mtime_ns
            digests = [hashlib.sha256(f"{d} {written}".encode()).hexdigest() for d in digests]
            self.point = replace(fresh, digest=digests[0])

        if not _size(self._note):
            if _size(output) and not (overwrite or redoes):
                cure = "pass --overwrite, or --retry-failed"
                raise LlmbusError(f"{output} exists, and no batch is unfinished; {cure}")
        elif overwrite:
            with suppress(LlmbusError):
                self.discarded = read_note(self._note, "")
        else:
            way_out = f"delete {self._note}" if redoes else "pass --overwrite"
            self.point = _resumed(self._note, digests, _size(self.path), way_out)
        self.is_reread = self.point.digest != digests[0]
        self._digest = digests[0]
        self._file = cleanup.enter_context(self.path.open("ab"))
        if suffix and self._output.exists():
            shutil.copymode(self._output, self.path)
        self._file.truncate(self.point.bytes)

    def write(self, data: bytes, *, rows: int = 1) -> None:
        self._file.write(harmless(data.decode()).encode() if self._file.isatty() else data)
        self._file.flush()
        self.point = replace(
            self.point, rows=self.point.rows + rows, bytes=self.point.bytes + len(data)
        )

    def save(self) -> int:
        """Returns how many rows are now safe from a kill and from a power cut."""
        point = self.point
        if self.path and point != self._saved:
            os.fsync(self._file.fileno())
            write_note(self._note, replace(point, digest=self._digest))
            self._saved = point
        return point.rows

    def finish(self, layout: OutputFormat) -> None:
        if not self.path:
            return
        self._file.close()  # Windows renames and deletes no open file
        if self.path != self._output:
            layout.publish(self.path, self._output)
        self._note.unlink()
        if self.path != self._output:
            self.path.unlink(missing_ok=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _lock(output: Path, cleanup: ExitStack) -> None:
    lock = _beside(output.resolve(), ".resume.lock")  # OUT.lock might be the user's own
    lock.parent.stat()  # the lock would make a folder whose name is mistyped
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise LlmbusError(f"another batch is writing {output}") from None
    cleanup.enter_context(held)
    if os.name == "posix":  # on Windows, releasing it does that
        cleanup.callback(lock.unlink, missing_ok=True)


def _resumed(note: Path, digests: Sequence[str], size: int, way_out: str) -> ResumePoint:
    cure = f"{way_out} to start again"
    point = read_note(note, cure)
    if point.digest not in (digests if point.format == 1 else digests[:1]):
        raise LlmbusError(f"{note} is from a batch with other input or options; {cure}")
    if size < point.bytes:
        raise LlmbusError(f"{note} counts more rows than the output still has; {cure}")
    return point
