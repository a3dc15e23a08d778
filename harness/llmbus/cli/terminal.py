"""The commands' output. A model's text is shown without letting it control the terminal."""

import os
import re
import sys

from llmbus.client import Reply, RequestError, Stream
from llmbus.protocol.replies import Failure

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FAINT = "\x1b[2m{}\x1b[0m"


def without_controls(text: str) -> str:
    """Replaces the control characters that could start an escape sequence or overwrite a line."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def write(text: str) -> None:
    """Writes to standard output. A pipe or a file gets the text unchanged, in UTF-8."""
    if sys.stdout.isatty():
        data = without_controls(text).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode(errors="replace")
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def remark(text: str) -> None:
    """Prints a line for the user on standard error."""
    print(without_controls(text), file=sys.stderr, flush=True)


def error_text(error: Failure | RequestError) -> str:
    """Returns a worker's error message, naming the flag where it advises the field `truncate`."""
    is_overflow = error.code == "context_overflow"
    return error.message + " (here that is --truncate)" * (
        is_overflow and "truncate" in error.message
    )


def _print_thinking(text: str) -> None:
    if text:
        faint = _FAINT if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else "{}"
        print(faint.format(without_controls(text)), end="", file=sys.stderr, flush=True)


def show_stream(stream: Stream) -> Reply:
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
                    _print_thinking("[thinking] " if thinking else "\n")
                _print_thinking(chunk.reasoning or "")
                write(chunk.delta)
                last = chunk.delta or last
    finally:
        _print_thinking("\n" if thinking else "")
        if not last.endswith("\n"):
            write("\n")
    print_notices(stream.reply)
    return stream.reply


def print_notices(reply: Reply) -> None:
    """Tells the user of a reply's warnings, and of any cut to its input or its output."""
    for warning in reply.warnings or ():
        remark(f"[warning: {warning}]")
    if reply.finish_reason == "length":
        remark("[cut short: raise --max-new-tokens for more]")
    if reply.truncated:
        remark(f"[{reply.truncated} tokens of the input did not fit, and were left out]")
