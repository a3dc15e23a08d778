"""`llmbus batch`: a reply for every row of a file, in order."""

import argparse
import codecs
import hashlib
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from llmbus.cli import arguments as shared
from llmbus.cli.batch.answers import Asking, answer_rows, request_of
from llmbus.cli.batch.results import JsonLines, Results, Table
from llmbus.cli.batch.rows import Rows
from llmbus.cli.terminal import remark
from llmbus.client import Client, LlmbusError, Options, RequestError
from llmbus.protocol.requests import RETRIEVAL_FIELDS

_SOME_FAILED = 3
_MOST_COLUMNS = 1000
_MOST_SHOWN = 20  # failures; the output has them all


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(arguments)
    options = shared.request_options(parser, flags)
    asking = Asking(flags.prompt, flags.op, flags.query)
    if flags.query and flags.op != "rerank":
        parser.error("--query goes with --op rerank")
    if flags.op and (unused := options.keys() - {"priority", "timeout"}):
        parser.error(f"--op {flags.op} has no use for --{min(unused).replace('_', '-')}")
    if not Asking(flags.prompt).columns:
        parser.error("--prompt names no column; write one as {text}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as cleanup:
            return _run(flags, options, asking, cleanup)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LlmbusError(f"{error.filename or flags.output}: {error.strerror}") from None


def _parser() -> argparse.ArgumentParser:
    parser = shared.new_parser(
        "batch",
        "Answers every row of JSON Lines, CSV or plain lines, in order. After an interruption,\n"
        f"the same command goes on where it stopped. Exits with {_SOME_FAILED} if rows failed.",
        "llmbus batch questions.txt -o answers.jsonl",
        'llmbus batch reviews.csv -o labels.csv --prompt "Is this good or bad? {review}" \\',
        "    --choices good bad",
    )
    parser.add_argument("input", metavar="IN", help="a file, or - for standard input")
    text = "a .csv or .tsv file, or else JSON Lines (default: standard output)"
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help=text)
    text = "the user's text, with {column} for a value of the row (default: {text})"
    parser.add_argument("--prompt", metavar="PATTERN", help=text)
    text = "do this with each row's text, in place of generating"
    parser.add_argument("--op", choices=list(RETRIEVAL_FIELDS), help=text)
    text = "for --op rerank: what each row's text is scored against; it may name columns too"
    parser.add_argument("--query", metavar="PATTERN", help=text)
    text = "of IN (default: by its name, or else its first line)"
    parser.add_argument("--format", choices=("jsonl", "csv", "lines"), help=text)
    parser.add_argument(
        "--encoding", metavar="NAME", type=_encoding, help="of IN, if it is misread"
    )
    parser.add_argument("--overwrite", action="store_true", help="start again, replacing OUT")
    parser.add_argument(
        "--concurrency", metavar="N", type=shared.whole_number(1, 10_000), default=128,
        help="rows in the queue at once (default: 128)",
    )  # fmt: skip
    shared.add_bus_flags(parser, waiting=True)
    shared.add_request_flags(parser, timeout=None)
    return parser


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is unknown; try utf-8 or cp1252") from None


def _run(flags: argparse.Namespace, options: Options, asking: Asking, cleanup: ExitStack) -> int:
    output = None if flags.output == Path("-") else flags.output
    if output and output.is_file() and flags.input != "-" and output.samefile(flags.input):
        raise LlmbusError("the output would replace the input; give it another name")
    source = _open_input(flags.input, cleanup)
    digest = hashlib.file_digest(source, "sha256")  # type: ignore[call-overload]
    digest.update(repr([flags.prompt, flags.format, flags.encoding, options]).encode())
    digest.update(repr([flags.op, flags.query]).encode() if flags.op else b"")
    source.seek(0)
    name = "the input" if flags.input == "-" else flags.input
    rows = Rows(source, name, asking.columns, flags.format, flags.encoding)
    total, names = _survey(rows, asking, name)

    client = cleanup.enter_context(shared.open_client(flags))
    thinks = _may_think(client, flags)  # before the output is touched
    delimiter = {".csv": ",", ".tsv": "\t"}.get(output.suffix.lower()) if output else None
    results = Results(output, digest.hexdigest(), cleanup, overwrite=flags.overwrite)
    place = results.place
    if not place.bytes:
        place.reasoning = thinks
    layout = (
        Table(names, delimiter, flags.op, reasoning=place.reasoning) if delimiter else JsonLines()
    )
    if place.rows:
        remark(f"going on after row {place.rows:,} of {total:,}")
    if not place.bytes:
        results.write(layout.header, rows=0)

    # A named request outlives this process, and its reply waits in the queue for the next one.
    run = place.run if results.resumable and not flags.channels else None
    answers = answer_rows(
        client,
        rows,
        options,
        asking=asking,
        done=place.rows,
        run=run,
        concurrency=flags.concurrency,
    )
    try:
        with _progress_bar(shown=output is not None) as bar, closing(answers):
            task = bar.add_task("", total=total, completed=place.rows)
            for row, reply in answers:
                place.cancelled += reply.finish_reason == "cancelled"
                results.write(layout.encode(row, reply), failed=reply.error is not None)
                if reply.error and place.failed <= _MOST_SHOWN:
                    remark(f"{name}, line {row.line}: {reply.error.message}")
                bar.advance(task)
    except (KeyboardInterrupt, LlmbusError):
        if results.resumable:
            remark(f"stopped after row {place.rows:,} of {total:,}; the same command goes on")
        raise
    results.finish()
    answered = place.rows - place.failed - place.cancelled
    cancelled = f", {place.cancelled:,} cancelled by another client" if place.cancelled else ""
    remark(f"{answered:,} rows answered, {place.failed:,} failed{cancelled}")
    return _SOME_FAILED if place.failed else 0


def _may_think(client: Client, flags: argparse.Namespace) -> bool:
    """Raises if there is no worker, unless the rows are to wait for one."""
    if status := shared.announce_wait(client, flags):
        return status.last_worker is None or bool(status.last_worker.reasoning_markers)
    info = client.info()
    if (flags.op or "generate") not in (tasks := info.get("tasks", ["generate"])):
        cure = "leave out --op" if "generate" in tasks else f"pass --op {tasks[0]}"
        raise LlmbusError(f"{info['model']} cannot {flags.op or 'generate'}; {cure}")
    return bool(info.get("reasoning_markers"))


def _open_input(name: str, cleanup: ExitStack) -> BinaryIO:
    """It is read more than once, so a pipe is copied to a temporary file."""
    file = sys.stdin.buffer if name == "-" else cleanup.enter_context(Path(name).open("rb"))  # noqa: SIM115
    if name != "-" and file.seekable():
        return file
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _survey(rows: Rows, asking: Asking, name: str) -> tuple[int, list[str]]:
    """The number of rows, and their columns. A file with no usable row is a mistake."""
    total, names, usable, first_problem = 0, dict[str, None](), False, None
    for row in rows:
        total += 1
        if len(names) < _MOST_COLUMNS:
            names |= dict.fromkeys(row.fields)
        if not usable:
            try:
                usable = bool(request_of(row, asking, rows))
            except RequestError as error:
                first_problem = first_problem or f"line {row.line}: {error}"
    if not usable:
        raise LlmbusError(f"{name} has no usable row" + (f"; {first_problem}" if total else ""))
    return total, list(names)


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    shown = console.is_terminal and (shown or not sys.stdout.isatty())
    return Progress(*columns, console=console, disable=not shown, redirect_stdout=False)
