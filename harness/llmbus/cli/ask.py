"""`llmbus ask`: asks one question and writes the reply, for pipes and scripts."""

import io
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from llmbus.cli import client_flags as shared
from llmbus.cli.terminal import error_text, print_notices, show_stream, write
from llmbus.client import LlmbusError, Reply, RequestError
from llmbus.client.batch.encodings import certain_encoding
from llmbus.client.options import Input, as_messages
from llmbus.protocol.replies import Failure
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.protocol.values import on_one_line


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "ask",
        "Asks once and writes the reply as it comes. Piped text follows the question.",
        'llmbus ask "What is the capital of France?"',
        'llmbus ask "Summarize this:" < notes.txt',
        'llmbus ask "Is the sky blue?" --choices yes no --json',
        'llmbus ask "What is the total?" --image receipt.jpg',
        'llmbus ask "Summarize this." --file report.pdf --pages 1-3',
    )
    parser.add_argument("words", nargs="*", metavar="TEXT", help="the question")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--image", metavar="FILE", help="show an image; repeatable", **repeatable)
    parser.add_argument("--file", metavar="PDF", help="show a document; repeatable", **repeatable)
    parser.add_argument("--pages", metavar="1-3,7", help="the pages of each --file (default: all)")
    parser.add_argument("--json", action="store_true", help="write the whole reply as JSON")
    parser.add_argument("--raw", action="store_true", help="send a prompt, with no template")
    parser.add_argument("-n", "--no-stdin", action="store_true", help="leave standard input unread")
    shared.add_encoding_flag(parser, "standard input")
    shared.add_bus_flags(parser, waiting=True, models=True)
    shared.add_request_flags(parser)
    flags = parser.parse_intermixed_args(arguments)
    options = shared.request_options(parser, flags)
    if flags.pages is not None and not flags.file:
        parser.error("--pages goes with --file")
    if flags.raw and (flags.image or flags.file):
        parser.error("--raw has no template in which to place an --image or a --file")

    is_piped = not (flags.no_stdin or sys.stdin is None or sys.stdin.isatty())
    piped = _piped(flags.encoding) if is_piped else ""
    parts = [" ".join(flags.words), piped if flags.raw else piped.strip("\n")]
    text = "\n\n".join(part for part in parts if part.strip())
    if not text:
        parser.error("give a question, as an argument or on standard input")
    given: Input | None = None if flags.raw else text
    if flags.raw:
        options["prompt"] = text
    elif flags.image or flags.file:
        # A bare text would ask for a `history`, for whose sake Redis keeps the files an hour.
        given = as_messages(text)
        options.update({"images": flags.image, "files": flags.file, "pages": flags.pages})

    with shared.open_client(flags) as client:
        if not flags.channels and shared.must_wait(flags, status := client.status()):
            shared.announce_wait(status)
        try:
            if flags.json:
                _write_json(reply := client.ask(given, **options))
                print_notices(reply)
            else:
                reply = show_stream(client.stream(given, **options))
        except RequestError as error:
            if flags.json:
                _write_json(Reply(text="", error=Failure(error.code, error.message)))
            raise LlmbusError(error_text(error)) from None
    if reply.finish_reason == "cancelled":
        raise LlmbusError("another client cancelled the request, or the queue was purged")
    return 0


def _piped(encoding: str | None) -> str:
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    encoding = encoding or certain_encoding(io.BytesIO(data), "the input")
    if len(data) > MAX_MESSAGE_BYTES:
        raise LlmbusError(f"the input is over {MAX_MESSAGE_BYTES:,} bytes; send less text")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise LlmbusError(f"the input is not {encoding} ({error}); pass --encoding") from None


def _write_json(reply: Reply) -> None:
    write(on_one_line(msgspec.json.encode(reply)).decode() + "\n")
