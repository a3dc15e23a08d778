"""`llmbus ask`: asks one question and writes the reply, for pipes and scripts."""

import io
import sys
from collections.abc import Sequence

import msgspec

from llmbus.cli import client_flags as shared
from llmbus.cli.terminal import error_text, print_notices, show_stream, write
from llmbus.client import LlmbusError, Reply, RequestError
from llmbus.client.batch.encodings import certain_encoding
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
    )
    parser.add_argument("words", nargs="*", metavar="TEXT", help="the question")
    parser.add_argument("--json", action="store_true", help="write the whole reply as JSON")
    parser.add_argument("--raw", action="store_true", help="send a prompt, with no template")
    parser.add_argument("-n", "--no-stdin", action="store_true", help="leave standard input unread")
    shared.add_encoding_flag(parser, "standard input")
    shared.add_bus_flags(parser, waiting=True)
    shared.add_request_flags(parser)
    flags = parser.parse_intermixed_args(arguments)
    options = shared.request_options(parser, flags)

    is_piped = not (flags.no_stdin or sys.stdin is None or sys.stdin.isatty())
    piped = _piped(flags.encoding) if is_piped else ""
    parts = [" ".join(flags.words), piped if flags.raw else piped.strip("\n")]
    text = "\n\n".join(part for part in parts if part.strip())
    if not text:
        parser.error("give a question, as an argument or on standard input")
    given = None if flags.raw else text
    if flags.raw:
        options["prompt"] = text

    with shared.open_client(flags) as client:
        if flags.wait_for_worker and not (status := client.status()).workers:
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
