"""Appends a batch's results to its output, and records how far it got for the next start."""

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
from llmbus.cli.batch.resume_point import ResumePoint, read_resume_file, write_resume_file
from llmbus.cli.terminal import without_controls
from llmbus.protocol import LlmbusError


class OutputFile:
    """The file that rows are appended to, with a resume file that says how much is on disk.

    Standard output, a pipe or a device has no resume file, so such a batch cannot be resumed.
    """

    def __init__(
        self,
        output: Path | None,
        fresh: ResumePoint,
        cleanup: ExitStack,
        *,
        overwrite: bool,
        retries_failed: bool,
        is_workbook: bool,
        former_digests: Sequence[str] = (),
    ) -> None:
        """Locks and opens the output, and cuts it back to the resume point if there is one.

        With `retries_failed`, or for a workbook, the rows go to a file beside the output, from
        which `finish` makes the output. `fresh` is the resume point of a batch that begins now.
        """
        # The point is replaced whole, so that a signal never finds it half changed.
        self.point = fresh
        # This is the unfinished batch that `--overwrite` replaced.
        self.discarded: ResumePoint | None = None
        self.path: Path | None = None  # The rows so far are here, if the batch can be resumed.
        # This is set if the batch was begun in a guessed encoding, and is now given one.
        self.is_reread = False
        self._saved: ResumePoint | None = None
        self._file: BinaryIO = sys.stdout.buffer
        if output is None:
            return
        if output.exists() and not output.is_file():  # It is a pipe or a device.
            if is_workbook:
                raise LlmbusError(f"a workbook must be a file, and {output} is not")
            self._file = cleanup.enter_context(output.open("wb"))
            return

        _lock(output, cleanup)
        self._output = output.resolve() if retries_failed or is_workbook else output
        suffix = ".resume.new" if retries_failed else ".resume.rows" if is_workbook else ""
        self.path = _beside(self._output, suffix)
        self._resume_file = _beside(self.path if retries_failed else self._output, ".resume")
        digests = [fresh.digest, *former_digests]
        if retries_failed:
            _lock(self.path, cleanup)
            # The digest covers OUT's time, so that rows copied from an older OUT never come back.
            written = self._output.stat().st_mtime_ns
            digests = [hashlib.sha256(f"{d} {written}".encode()).hexdigest() for d in digests]
            self.point = replace(fresh, digest=digests[0])

        if not _size(self._resume_file):
            if _size(output) and not (overwrite or retries_failed):
                cure = "pass --overwrite, or --retry-failed"
                raise LlmbusError(f"{output} exists, and no batch is unfinished; {cure}")
        elif overwrite:
            with suppress(LlmbusError):
                self.discarded = read_resume_file(self._resume_file, "")
        else:
            advice = f"delete {self._resume_file}" if retries_failed else "pass --overwrite"
            self.point = _resumed(self._resume_file, digests, _size(self.path), advice)
        self.is_reread = self.point.digest != digests[0]
        self._digest = digests[0]
        self._file = cleanup.enter_context(self.path.open("ab"))
        if suffix and self._output.exists():
            shutil.copymode(self._output, self.path)
        self._file.truncate(self.point.bytes)

    def write(self, data: bytes, *, rows: int = 1) -> None:
        self._file.write(without_controls(data.decode()).encode() if self._file.isatty() else data)
        self._file.flush()
        self.point = replace(
            self.point, rows=self.point.rows + rows, bytes=self.point.bytes + len(data)
        )

    def save(self) -> int:
        """Syncs the rows and writes the resume file. Returns how many now survive a power cut."""
        point = self.point
        if self.path and point != self._saved:
            os.fsync(self._file.fileno())
            write_resume_file(self._resume_file, replace(point, digest=self._digest))
            self._saved = point
        return point.rows

    def finish(self, output_format: OutputFormat) -> None:
        """Puts the finished output in place, and deletes the resume file."""
        if not self.path:
            return
        self._file.close()  # Windows can neither rename nor delete an open file.
        if self.path != self._output:
            output_format.publish(self.path, self._output)
        self._resume_file.unlink()
        if self.path != self._output:
            self.path.unlink(missing_ok=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _lock(output: Path, cleanup: ExitStack) -> None:
    """Keeps any other batch from writing this output until `cleanup` closes."""
    lock = _beside(output.resolve(), ".resume.lock")  # OUT.lock might be the user's own file.
    lock.parent.stat()  # Fail here, or the lock would create a mistyped folder.
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise LlmbusError(f"another batch is writing {output}") from None
    cleanup.enter_context(held)
    if os.name == "posix":  # On Windows, releasing the lock deletes its file.
        cleanup.callback(lock.unlink, missing_ok=True)


def _resumed(resume_file: Path, digests: Sequence[str], size: int, advice: str) -> ResumePoint:
    """Reads the resume point, and refuses one that does not match the input or the output."""
    cure = f"{advice} to start again"
    point = read_resume_file(resume_file, cure)
    if point.digest not in (digests if point.format == 1 else digests[:1]):
        raise LlmbusError(f"{resume_file} is from a batch with other input or options; {cure}")
    if size < point.bytes:
        raise LlmbusError(f"{resume_file} counts more rows than the output still has; {cure}")
    return point
