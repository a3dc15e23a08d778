"""Shows a model's text without letting it command the terminal."""

import os
import re
import sys

from llmbus.client import Reply, RequestError, Stream
from llmbus.protocol.replies import Failure

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FAINT = "\x1b[2m{}\x1b[0m"


def harmless(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def write(text: str) -> None:
    """To a pipe or a file, the text goes exactly as it is, in UTF-8."""
    if sys.stdout.isatty():
        data = harmless(text).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode(errors="replace")
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def remark(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def explained(error: Failure | RequestError) -> str:
    """A worker names a request's field as the cure, and here that is a flag."""
    is_overflow = error.code == "context_overflow"
    return error.message + " (here that is --truncate)" * (
        is_overflow and "truncate" in error.message
    )


def _aside(text: str) -> None:
    if text:
        faint = _FAINT if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else "{}"
        print(faint.format(harmless(text)), end="", file=sys.stderr, flush=True)


def show(stream: Stream) -> Reply:
    """Writes a reply as it comes, and ends its last line whatever happens.

    Thinking goes to standard error, so that a pipe gets the answer alone.
    """
    last, thinking = "\n", False
    try:
        with stream:
            for chunk in stream.chunks():
                if chunk.index:
                    continue
                if thinking != bool(chunk.reasoning):
                    thinking = not thinking
                    _aside("[thinking] " if thinking else "\n")
                _aside(chunk.reasoning or "")
                write(chunk.delta)
                last = chunk.delta or last
    finally:
        _aside("\n" if thinking else "")
        if not last.endswith("\n"):
            write("\n")
    comment_on(stream.reply)
    return stream.reply


def comment_on(reply: Reply) -> None:
    for warning in reply.warnings or ():
        remark(f"[warning: {warning}]")
    if reply.finish_reason == "length":
        remark("[cut short: raise --max-new-tokens for more]")
    if reply.truncated:
        remark(f"[{reply.truncated} tokens of the input did not fit, and were left out]")
