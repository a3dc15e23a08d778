"""`llmbus dead`: lists, retries or drops dead letters, the requests on which workers died."""

import argparse
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from llmbus.cli import client_flags as shared
from llmbus.cli.queue_connection import run_on_queue
from llmbus.cli.terminal import remark, write
from llmbus.protocol import LlmbusError
from llmbus.protocol.values import collapse_spaces, on_one_line, shorten
from llmbus.redis.keys import Keys
from llmbus.transport.dead_letters import DeadLetter, DeadLetters


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "dead",
        "Lists the requests on which workers died again and again, sends them again, or forgets\n"
        "them. A retried request's reply takes the place of its error.",
        "llmbus dead list",
        "llmbus dead retry a1 a2",
        "llmbus dead drop --all",
    )
    parser.add_argument("action", choices=("list", "retry", "drop"))
    parser.add_argument("ids", nargs="*", metavar="ID", help="the requests' ids")
    parser.add_argument("--all", action="store_true", help="retry or drop every one")
    parser.add_argument("--json", action="store_true", help="list whole requests, a line each")
    shared.add_bus_flags(parser, channels=False)
    flags = parser.parse_intermixed_args(arguments)
    if flags.action != "list" and bool(flags.ids) == flags.all:
        parser.error(f"give either the ids to {flags.action}, or --all")
    if flags.action != "list" and flags.json:
        parser.error("--json goes with list")
    return run_on_queue(flags, partial(_run, flags))


async def _run(flags: argparse.Namespace, redis: Any, keys: Keys) -> int:
    letters, found, problems = DeadLetters(redis, keys), set(), []
    async for letter in letters:
        if flags.ids and letter.id not in flags.ids:
            continue
        found.add(letter.id)
        try:
            write(await _act(flags, letters, letter) + "\n")
        except LlmbusError as error:
            problems.append(str(error))
    problems += [f"there is no dead letter {name}" for name in flags.ids if name not in found]
    for problem in problems:
        remark(f"llmbus: {problem}")
    if not (found or flags.ids):
        remark(f"queue {keys.queue} has no dead letters")
    return int(bool(problems))


async def _act(flags: argparse.Namespace, letters: DeadLetters, letter: DeadLetter) -> str:
    """Applies the chosen action to one dead letter, and returns the line to print."""
    name = collapse_spaces(letter.id)
    if flags.action == "drop":
        await letters.drop(letter)
        return f"dropped {name}"
    if flags.action == "retry":
        new = await letters.retry(letter)
        return f"retried {name}" + ("" if new == letter.id else f" as {new}")
    time = datetime.fromtimestamp(letter.seconds, UTC).isoformat(timespec="seconds")
    request = letter.json.decode(json.detect_encoding(letter.json), "replace")
    if flags.json:
        line = json.dumps({"id": letter.id, "time": time, "request": request}, ensure_ascii=False)
        return on_one_line(line.encode(errors="replace")).decode()
    return f"{time}  {name}  {collapse_spaces(shorten(request, 100))}"
