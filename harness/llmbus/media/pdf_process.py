"""The child process of `pdfs.py`, and the only module that uses pdfium.

A call is a line of JSON and then the bytes of a new file, if any. An answer is a line of JSON and
then the pixels, if any. The process ends when its input does, or when a call passes a limit.
"""

import faulthandler
import json
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from llmbus.protocol import RequestError

_SCALE = 2  # A PDF has 72 points an inch, so this gives 144 dpi.
_MAX_PIXELS, _MAX_SIDE = 8_000_000, 10_000  # A larger page is drawn at a lower resolution.
_MAX_CHARACTERS = 16 << 20
_Answer = tuple[Any, bytes]


def _count(document: Any, _: list[int]) -> _Answer:
    return len(document), b""


def _sizes(document: Any, pages: list[int]) -> _Answer:
    sizes = []
    for number in pages:
        with _reading(number):
            size = document.get_page_size(number - 1)
            sizes.append([math.ceil(side * _scale(*size)) for side in size])
    return sizes, b""


def _draw(document: Any, pages: list[int]) -> _Answer:
    with _reading(pages[0]):
        page = document[pages[0] - 1]
        bitmap = page.render(_scale(*page.get_size()), rev_byteorder=True)
    return (bitmap.width, bitmap.height, bitmap.stride), bytes(bitmap.buffer)


def _scale(width: float, height: float) -> float:
    return min(_SCALE, math.sqrt(_MAX_PIXELS / (width * height)), _MAX_SIDE / max(width, height))


def _texts(document: Any, pages: list[int]) -> _Answer:
    """A page with nothing at all on it counts as an empty text, unless all of them are so."""
    texts, characters = [], 0
    for number in pages:
        with _reading(number):
            text, is_blank = _text_of(document, number - 1)
        if not (text or is_blank):
            raise _no_text_layer(number)
        if (characters := characters + len(text)) > _MAX_CHARACTERS:
            problem = f"the PDF has over {_MAX_CHARACTERS:,} characters"
            raise RequestError("too_large", f"{problem}; choose fewer pages")
        texts.append(text)
    if pages and not characters:
        raise _no_text_layer(pages[0])
    return texts, b""


def _text_of(document: Any, index: int) -> tuple[str, bool]:
    """Returns a page's text, and whether it is blank."""
    page = document[index]
    # What was filled into a form joins the text only once it is a part of the page.
    if raw.FPDFPage_GetAnnotCount(page):
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        page.close()
        page = document[index]
    with closing(page):
        text = page.get_textpage().get_text_bounded()
        # pdfium writes this control character for a hyphen at the end of a line.
        text = "\n".join(text.replace("\x02", "-\n").splitlines())
        return text.strip(), not raw.FPDFPage_CountObjects(page)


def _no_text_layer(number: int) -> RequestError:
    cure = "serve a model that sees, run OCR on the PDF, or choose other pages"
    return RequestError("unsupported", f"page {number} of the PDF has no text layer; {cure}")


@contextmanager
def _reading(number: int) -> Iterator[None]:
    try:
        yield
    except (pdfium.PdfiumError, ArithmeticError, ValueError):
        problem = f"page {number} of the PDF is damaged"
        raise RequestError("bad_request", f"{problem}; save it again, or leave it out") from None


def _open(data: bytes) -> Any:
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            problem = "the PDF is encrypted; save a copy that opens without a password"
        else:
            problem = "the PDF is damaged, cut short or has no pages; save it again"
        raise RequestError("bad_request", problem) from None
    return document


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends the process after so much CPU time. Windows can count only the time on the clock."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)
    else:
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()


def _limit_resources(memory: int) -> None:
    with suppress(ImportError, ValueError, OSError):  # Windows and macOS have no limit on memory.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))


def _serve() -> None:
    ops = {"count": _count, "sizes": _sizes, "draw": _draw, "texts": _texts}
    calls, answers, data = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), b""
    os.dup2(2, 1)  # Whatever a library prints goes to the log, and not into an answer.
    for call in map(json.loads, calls):
        data = calls.read(call["bytes"]) or data
        with _time_limit(call["seconds"]):
            try:
                # Each call opens the file anew, so that pdfium's caches never grow.
                with closing(_open(data)) as document:
                    value, pixels = ops[call["op"]](document, call["pages"])
                answer = {"value": value}
            except RequestError as error:
                answer, pixels = {"code": error.code, "message": error.message}, b""
        answers.writelines([json.dumps(answer | {"bytes": len(pixels)}).encode(), b"\n", pixels])
        answers.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _limit_resources(int(sys.argv[1]))
    with suppress(BrokenPipeError, MemoryError):
        _serve()
