"""`llmbus batch`: a reply for every row of a file, in order."""

import argparse
import codecs
import hashlib
import json
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from llmbus.cli import arguments as shared
from llmbus.cli.results import JsonLines, Results, Table
from llmbus.cli.rows import Row, Rows, plain_name
from llmbus.cli.terminal import remark
from llmbus.client import Client, LlmbusError, Options, Reply, RequestError
from llmbus.protocol.replies import Failure

_SOME_FAILED = 3
_MOST_COLUMNS = 1000
_MOST_SHOWN = 20  # failures; the output has them all
_COLUMN = re.compile(r"\{\{|\}\}|\{\s*(\w[^{}\"':\n]*?)\s*\}")
# Not `id`, `metadata` or `timeout`: in people's data those mean other things.
_ROW_FIELDS = {
    plain_name(name): name
    for name in {*Options.__annotations__, "messages", "score"} - {"id", "metadata", "timeout"}
}


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(arguments)
    options = shared.request_options(parser, flags)
    columns = list(dict.fromkeys(filter(None, _COLUMN.findall(flags.prompt or "{text}"))))
    if not columns:
        parser.error("--prompt names no column; write one as {text}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as cleanup:
            return _run(flags, options, columns, cleanup)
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
    shared.add_bus_flags(parser)
    shared.add_request_flags(parser, timeout=None)
    return parser


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is unknown; try utf-8 or cp1252") from None


def _run(
    flags: argparse.Namespace, options: Options, columns: list[str], cleanup: ExitStack
) -> int:
    output = None if flags.output == Path("-") else flags.output
    if output and output.is_file() and flags.input != "-" and output.samefile(flags.input):
        raise LlmbusError("the output would replace the input; give it another name")
    source = _open_input(flags.input, cleanup)
    digest = hashlib.file_digest(source, "sha256")  # type: ignore[call-overload]
    digest.update(repr([flags.prompt, flags.format, flags.encoding, options]).encode())
    source.seek(0)
    name = "the input" if flags.input == "-" else flags.input
    rows = Rows(source, name, columns, flags.format, flags.encoding)
    total, names = _survey(rows, flags.prompt, name)

    client = cleanup.enter_context(shared.open_client(flags))
    client.info()  # with no worker, say so before the output is touched
    delimiter = {".csv": ",", ".tsv": "\t"}.get(output.suffix.lower()) if output else None
    layout = Table(names, delimiter) if delimiter else JsonLines()
    results = Results(output, digest.hexdigest(), cleanup, overwrite=flags.overwrite)
    place = results.place
    if place.rows:
        remark(f"going on after row {place.rows:,} of {total:,}")
    if not place.bytes:
        results.write(layout.header, rows=0)

    # A named request outlives this process, and its reply waits in the queue for the next one.
    run = place.run if results.resumable and not flags.channels else None
    answers = _answers(client, rows, place.rows, run, flags, options)
    try:
        with _progress_bar(shown=output is not None) as bar, closing(answers):
            task = bar.add_task("", total=total, completed=place.rows)
            for row, reply in answers:
                results.write(layout.encode(row, reply), failed=reply.error is not None)
                if reply.error and place.failed <= _MOST_SHOWN:
                    remark(f"{name}, line {row.line}: {reply.error.message}")
                bar.advance(task)
    except (KeyboardInterrupt, LlmbusError):
        if results.resumable:
            remark(f"stopped after row {place.rows:,} of {total:,}; the same command goes on")
        raise
    results.finish()
    remark(f"{place.rows - place.failed:,} rows answered, {place.failed:,} failed")
    return _SOME_FAILED if place.failed else 0


def _open_input(name: str, cleanup: ExitStack) -> BinaryIO:
    """It is read more than once, so a pipe is copied to a temporary file."""
    file = sys.stdin.buffer if name == "-" else cleanup.enter_context(Path(name).open("rb"))  # noqa: SIM115
    if name != "-" and file.seekable():
        return file
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _survey(rows: Rows, pattern: str | None, name: str) -> tuple[int, list[str]]:
    """The number of rows, and their columns. A file with no usable row is a mistake."""
    total, names, usable, first_problem = 0, dict[str, None](), False, None
    for row in rows:
        total += 1
        if len(names) < _MOST_COLUMNS:
            names |= dict.fromkeys(row.fields)
        if not usable:
            try:
                usable = bool(_request(row, pattern, rows))
            except RequestError as error:
                first_problem = first_problem or f"line {row.line}: {error}"
    if not usable:
        raise LlmbusError(f"{name} has no usable row" + (f"; {first_problem}" if total else ""))
    return total, list(names)


def _request(row: Row, pattern: str | None, rows: Rows) -> dict[str, Any]:
    if row.problem:
        raise RequestError("bad_request", row.problem)
    values = {plain_name(name): value for name, value in row.fields.items() if value is not None}
    if pattern is None and rows.kind == "jsonl":  # the row is a request
        fields = {_ROW_FIELDS[name]: values[name] for name in values.keys() & _ROW_FIELDS.keys()}
        if fields.keys() & {"messages", "prompt", "history"}:
            return fields
        fields.pop("text", None)
    else:
        fields = {}

    def look_up(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        value = row.fields.get(found[1], values.get(plain_name(found[1])))
        if value is None:
            has = ", ".join(name for name in row.fields if plain_name(name) in values)[:200]
            problem = f"the row has no {found[1]}, only {has or 'empty values'}"
            raise RequestError("bad_request", f"{problem}; name its columns in --prompt")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    text = _COLUMN.sub(look_up, pattern or "{text}")
    if not text.strip():
        raise RequestError("bad_request", "the row's text is empty")
    return fields | {"messages": [{"role": "user", "content": text}]}


def _answers(
    client: Client,
    rows: Rows,
    done: int,
    run: str | None,
    flags: argparse.Namespace,
    options: Options,
) -> Generator[tuple[Row, Reply]]:
    sent: deque[tuple[Row, dict[str, Any] | RequestError]] = deque()

    def requests() -> Iterator[dict[str, Any]]:
        for number, row in islice(enumerate(rows), done, None):
            try:
                fields = _request(row, flags.prompt, rows) | {"id": run and f"{run}-{number}"}
            except RequestError as error:
                sent.append((row, error))
                yield {}  # which `map` fails without sending, and so keeps the row's place
            else:
                sent.append((row, fields))
                yield fields

    with closing(client.map(requests(), concurrency=flags.concurrency, **options)) as replies:
        for reply in replies:
            row, fields = sent.popleft()
            if isinstance(fields, RequestError):
                yield row, Reply(text="", error=Failure(fields.code, fields.message))
            else:
                yield row, _despite_overload(client, reply, {**options, **fields})


def _despite_overload(client: Client, reply: Reply, fields: dict[str, Any]) -> Reply:
    """A full queue is no fault of the row's."""
    name = fields["id"]
    for attempt in count(1):
        if not (reply.error and reply.error.code == "overloaded"):
            break
        time.sleep(min(2, 0.1 * (attempt - 1)))
        fields["id"] = name and f"{name}-{attempt}"  # the old id would only find the refusal again
        try:
            reply = client.ask(**fields)
        except RequestError as error:
            reply = Reply(text="", error=Failure(error.code, error.message))
    return reply


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    shown = console.is_terminal and (shown or not sys.stdout.isatty())
    return Progress(*columns, console=console, disable=not shown, redirect_stdout=False)
