"""The flags of `llmbus batch`."""

import argparse
import os
from pathlib import Path

from llmbus.cli import client_flags as shared
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.protocol.requests import RETRIEVAL_FIELDS

SOME_FAILED = 3  # the exit status if any row failed or was cancelled


def build_parser() -> argparse.ArgumentParser:
    parser = shared.new_parser(
        "batch",
        "Answers every row of JSON Lines, CSV, .xlsx or plain lines, or every image and page in\n"
        "a folder, in order. After an interruption, the same command goes on where it stopped.\n"
        f"Exits with {SOME_FAILED} if rows failed or were cancelled.",
        "llmbus batch questions.txt -o answers.jsonl",
        'llmbus batch reviews.csv -o labels.csv --prompt "Is this good or bad? {review}" \\',
        "    --choices good bad",
        "llmbus batch scans/ -o receipts.csv --json-schema receipt.json",
        'llmbus batch items.csv --image "photos/{sku}.jpg" --prompt "Is this a {name}?"',
    )
    add = parser.add_argument
    add("input", metavar="IN", help="a file, a folder of images and PDFs, or - for standard input")
    text = "an .xlsx, .csv or .tsv file, or else JSON Lines (default: standard output)"
    add("-o", "--output", metavar="OUT", type=Path, help=text)
    text = "the user's text, with {column} for a value of the row (default: {text})"
    add("--prompt", metavar="PATTERN", help=text)
    text = "each row's image or PDF, with {column} for a value of the row; repeatable"
    add("--image", metavar="PATTERN", action="append", default=[], help=text)
    text = "do this with each row's text, in place of generating"
    add("--op", choices=list(RETRIEVAL_FIELDS), help=text)
    text = "for --op rerank: what each row's text is scored against; it may name columns too"
    add("--query", metavar="PATTERN", help=text)
    text = "the format of IN (default: by its name, or else its first line)"
    add("--format", choices=("jsonl", "csv", "lines"), help=text)
    shared.add_encoding_flag(parser, "IN")
    add(
        "--sheet",
        metavar="NAME",
        help="the sheet of a workbook (default: the one that has the columns)",
    )
    text = "rows in the queue at once (default: 128)"
    add("--concurrency", metavar="N", type=shared.whole_number(1, 10_000), default=128, help=text)

    modes = parser.add_mutually_exclusive_group()
    for name, text in {
        "overwrite": "start again, replacing OUT",
        "retry_failed": "ask again for the rows of OUT that failed, and keep the others",
        "dry_run": "show the first prompts and count the tokens; write nothing",
    }.items():
        shared.add_flag(modes, name, action="store_true", help=text)
    shared.add_bus_flags(parser, waiting=True, models=True)
    shared.add_request_flags(parser, timeout=None)
    return parser


def row_requests_from(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> RowRequests:
    """Checks the flags against each other, and returns what makes each row's request."""
    options = shared.request_options(parser, flags)
    if flags.query and flags.op != "rerank":
        parser.error("--query goes with --op rerank")
    if flags.op and (unused := options.keys() - {"priority", "timeout", "truncate"}):
        parser.error(f"--op {flags.op} has no use for --{min(unused).replace('_', '-')}")
    is_folder = flags.input not in ("-", "") and os.path.isdir(flags.input)  # noqa: PTH112
    folder = Path(flags.input) if is_folder else None
    if folder:
        for name in "image", "op", "format", "encoding", "sheet":
            if getattr(flags, name):
                parser.error(f"{flags.input} is a folder, which has no use for --{name}")
    elif flags.op and flags.image:
        parser.error(f"--op {flags.op} has no use for --image")
    elif not RowRequests(flags.prompt, images=flags.image).columns:
        naming = "neither --prompt nor --image names a" if flags.image else "--prompt names no"
        parser.error(f"{naming} column; write one as {{text}}")
    if flags.output and flags.output.suffix.lower() in (".xls", ".xlsm", ".xlsb", ".ods"):
        parser.error(f"a workbook is written as .xlsx, not as {flags.output.suffix}")
    if flags.retry_failed and flags.output in (None, Path("-")):
        parser.error("--retry-failed needs the earlier output, as -o OUT")
    return RowRequests(flags.prompt, flags.op, flags.query, options, flags.image, folder)
