"""`llmbus ask`: one question, for pipes and scripts."""

import io
import sys
from collections.abc import Sequence

import msgspec

from llmbus.cli import arguments as shared
from llmbus.cli.terminal import remark, show, write
from llmbus.client import LlmbusError, Reply, RequestError
from llmbus.client.batch.encodings import find_encoding, guessed
from llmbus.protocol.replies import Failure
from llmbus.protocol.requests import MAX_MESSAGE_BYTES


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
    shared.add_bus_flags(parser, waiting=True)
    shared.add_request_flags(parser)
    flags = parser.parse_intermixed_args(arguments)
    options = shared.request_options(parser, flags)

    piped = "" if flags.no_stdin or sys.stdin is None or sys.stdin.isatty() else _piped()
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
        if not flags.json:
            reply = show(client.stream(given, **options))
        else:
            try:
                reply = client.ask(given, **options)
            except RequestError as error:
                _write_json(Reply(text="", error=Failure(error.code, error.message)))
                raise
            _write_json(reply)
    if reply.finish_reason == "cancelled":
        raise LlmbusError("another client cancelled the request, or the queue was purged")
    return 0


def _piped() -> str:
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        raise LlmbusError(f"the input is over {MAX_MESSAGE_BYTES:,} bytes; send less text")
    encoding = find_encoding(file := io.BytesIO(data), "the input")
    if doubt := guessed("the input", encoding):
        remark(f"llmbus: {doubt}")
    return io.TextIOWrapper(file, encoding, "replace").read()


def _write_json(reply: Reply) -> None:
    write(msgspec.json.encode(reply).decode() + "\n")
