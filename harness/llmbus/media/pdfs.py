"""Reads PDFs in child processes, which run `pdf_process.py`.

pdfium is not thread-safe, and a small file can crash it or keep it busy for hours. The pool in
`tools/processes.py` needs an event loop and POSIX, but these calls come from any thread, and from
`llmbus batch` on Windows. There are as many children as threads have ever asked at once.
"""

import atexit
import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from llmbus.protocol import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

CPU_SECONDS = 30.0  # This limits the drawing of one page, or the reading of all that are asked for.
MEMORY_BYTES = 2 << 30
# A child reads strangers' files, so it gets no other variable, in which there might be a secret.
_INHERITED = "PATH", "HOME", "SYSTEMROOT", "WINDIR", "LD_LIBRARY_PATH", "PYTHONHOME"


class PdfPages:
    """The pages of a PDF."""

    def __init__(self, data: bytes, blob: str) -> None:
        self._data = data
        self._blob = blob
        self.count: int = self._ask("count", [], "opening the PDF")[0]

    def sizes(self, pages: Sequence[int]) -> list[tuple[int, int]]:
        sizes, _ = self._ask("sizes", pages, "measuring the PDF's pages")
        return [(width, height) for width, height in sizes]

    def decode(self, page: int) -> "Image":
        from PIL import Image  # A model that reads only text never needs it.

        (width, height, stride), pixels = self._ask("draw", [page], f"drawing page {page}")
        return Image.frombytes("RGB", (width, height), pixels, "raw", "RGB", stride)

    def texts(self, pages: Sequence[int]) -> list[str]:
        return list(self._ask("texts", pages, "reading the PDF's text")[0])

    def _ask(self, op: str, pages: Sequence[int], doing: str) -> tuple[Any, bytes]:
        child = _take_child(self._blob)
        try:
            answer, payload = child.ask(self._blob, self._data, op, pages)
        except BaseException as error:
            child.end()
            if not isinstance(error, OSError | ValueError):
                raise
            limits = f"took over {CPU_SECONDS:g} s or {MEMORY_BYTES >> 30} GiB"
            cure = "print it to a new PDF, or send its pages as images"
            raise RequestError("too_large", f"{doing} {limits}, or crashed; {cure}") from None
        with _lock:
            _idle.append(child)
        if "code" in answer:
            raise RequestError(answer["code"], answer["message"])
        return answer["value"], payload


class _Child:
    """A process that keeps the bytes of the last file, so that they are sent once for all pages."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("pypdfium2"):
            raise RequestError("unsupported", "a PDF needs pypdfium2: pip install pypdfium2")
        self.blob: str | None = None
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "llmbus.media.pdf_process", str(MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C must not end it while a worker finishes its requests.
            )
        except OSError as error:
            raise RequestError("internal", f"the reader of PDFs cannot start: {error}") from None

    def ask(
        self, blob: str, data: bytes, op: str, pages: Sequence[int]
    ) -> tuple[dict[str, Any], bytes]:
        """Raises OSError or ValueError if the process ends instead of answering."""
        calls, answers = self.process.stdin, self.process.stdout
        assert calls and answers
        new = b"" if blob == self.blob else data
        call = {"op": op, "pages": list(pages), "seconds": CPU_SECONDS, "bytes": len(new)}
        calls.writelines([json.dumps(call).encode(), b"\n", new])
        calls.flush()
        self.blob = blob
        answer = json.loads(answers.readline())
        if len(payload := answers.read(answer["bytes"])) < answer["bytes"]:
            raise BrokenPipeError
        return answer, payload

    def end(self) -> None:
        with suppress(OSError), self.process:  # This closes the pipes, and waits.
            self.process.terminate()


_idle: list[_Child] = []
_lock = threading.Lock()


def _take_child(blob: str) -> _Child:
    """Returns an idle child, if possible one that has this file, or else a new one."""
    with _lock:
        while _idle:
            child = next((each for each in _idle if each.blob == blob), _idle[0])
            _idle.remove(child)
            if child.process.poll() is None:
                return child
            child.end()
    return _Child()


@atexit.register
def _end_children() -> None:
    while _idle:
        _idle.pop().end()
