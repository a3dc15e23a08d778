"""`llmbus chat`: holds a conversation at the terminal. `llmbus demo` uses it too."""

import contextlib
import importlib
import io
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from llmbus.cli import client_flags as shared
from llmbus.cli.terminal import remark, show_stream
from llmbus.client import Client, Conversation, LlmbusError, Options
from llmbus.client.attachments import Blob, read_blob
from llmbus.media.files import open_media

_HELP = '''\
/image FILE  send an image or a PDF with the next message
/reset       forget the conversation
/exit        leave, as Ctrl-D does
"""          begin and end a message of several lines
Ctrl-C       cancel the reply'''
_FENCE = '"""'


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "chat",
        f"Holds a conversation. From a pipe, each line is a turn.\n\n{_HELP}",
        "llmbus chat",
        'llmbus chat --redis-url redis://host --system "Answer in French"',
    )
    shared.add_encoding_flag(parser, "a pipe")
    shared.add_bus_flags(parser, models=True)
    shared.add_request_flags(parser)
    flags = parser.parse_args(arguments)
    options = shared.request_options(parser, flags)
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # The system's own encoding would take any bytes for text.
        sys.stdin.reconfigure(encoding=flags.encoding or "utf-8", errors="strict")
    with shared.open_client(flags) as client:
        if not flags.channels and shared.must_wait(flags, status := client.status()):
            shared.announce_wait(status)
        converse(client, options)
    return 0


def converse(client: Client, options: Options) -> None:
    """Reads messages and shows their replies until the input ends."""
    interactive = sys.stdin.isatty()
    info = client.info()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # This gives `input` line editing and a history.
        remark(f"Chatting with {info['model']}. /help lists the commands; Ctrl-D leaves.")
    # A conversation outgrows any context. `show_stream` says when its oldest turns were left out.
    conversation = client.conversation(**Options(truncate=True) | options)
    attached: list[Blob] = []
    while (text := _read(interactive=interactive)) is not None:
        match text.strip():
            case "":
                pass
            case "/exit" | "/quit":
                return
            case "/help" | "/?":
                remark(_HELP)
            case "/reset":
                conversation.reset()
                attached = []
                remark("[the conversation is forgotten]")
            case _ if "\0" in text:
                raise LlmbusError("the input is not text in UTF-8; convert it, or pass --encoding")
            case line if line.split()[0] == "/image":
                try:
                    name = line.removeprefix("/image").strip()
                    attached.append(_attachment(name, sees="image" in info.get("inputs", ())))
                except LlmbusError as error:
                    if not interactive:
                        raise
                    remark(f"[{error}]")
            case _:
                if interactive:
                    _answer(conversation, text, attached)
                else:
                    show_stream(conversation.stream(text, files=attached))
                attached = []


def _attachment(name: str, *, sees: bool) -> Blob:
    """Reads and checks the file now, so that a mistake does not cost the message that follows."""
    if not name:
        raise LlmbusError("name the file, as in /image photo.jpg")
    with contextlib.suppress(ValueError, OSError):
        if not Path(name).exists() and ("\\ " in name or name[0] in "'\""):
            [name] = shlex.split(name)  # A terminal quotes a file that is dropped on it.
    file = open_media((blob := read_blob(name)).data)
    if not (sees or file.is_pdf):
        raise LlmbusError("this model reads only text, so it takes no image; serve one that sees")
    pages = f", of {file.pages:,} pages," * (file.pages > 1)
    remark(f"[{name}{pages} goes with the next message]")
    return blob


def _read(*, interactive: bool) -> str | None:
    """Returns the user's next message, or None at the end of the input."""
    try:
        line = input("\n> " if interactive else "").removeprefix("\ufeff").removesuffix("\r")
        if line.strip() != _FENCE:
            return line
        lines = []
        while (line := input(". " if interactive else "")).strip() != _FENCE:
            lines.append(line)
        return "\n".join(lines)
    except UnicodeError:
        problem = f"the input is not text in {sys.stdin.encoding}"
        raise LlmbusError(f"{problem}; save it as that, or pass --encoding") from None
    except EOFError:
        if interactive:
            print()
        return None
    except KeyboardInterrupt:
        if not interactive:
            raise
        remark("\n[Ctrl-D or /exit leaves]")
        return ""


def _answer(conversation: Conversation, text: str, files: Sequence[Blob]) -> None:
    """Shows a reply at the terminal. Neither a failure nor Ctrl-C ends the conversation."""
    began = time.monotonic()
    try:
        reply = show_stream(conversation.stream(text, files=files))
    except KeyboardInterrupt:
        remark("[cancelled]")
    except LlmbusError as error:
        remark(f"[{error}]")
    else:
        for call in reply.tool_results or ():
            remark(f"[{call.name}: {call.result[:200]}]")
        if reply.usage:
            remark(f"[{reply.usage.completion_tokens} tokens in {time.monotonic() - began:.1f} s]")
