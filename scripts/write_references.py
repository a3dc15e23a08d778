"""Writes the references that are made from the code. A test checks that they are current."""

import argparse
import contextlib
import json
from collections import defaultdict
from pathlib import Path
from unittest import mock

import msgspec

from llmbus import cli
from llmbus.cli.worker_flags import build_parser
from llmbus.protocol import Chunk, Reply, Request

_INTRODUCTION = """\
# Flags

<!-- Written by scripts/write_references.py. -->

These are the flags of `llmbus serve [MODEL]` and of `python predict_redis.py MODEL`, which
[differ in a few defaults](migrating.md). Each takes `-` or `_` alike. Each is also an environment
variable, such as `LLMBUS_MAX_BATCH` or `LLMBUS_MODEL`: the command line wins, an empty variable is
unset, and a list is split as a shell would split it. A size is `512MB` or `4GiB`.
"""
_COMMANDS_INTRODUCTION = """\
# Commands

<!-- Written by scripts/write_references.py. -->

This page lists each command's own flags, and then [those that several share](#shared-flags).
`llmbus serve` and `llmbus demo` take [the worker's flags](flags.md) instead.
[Command line](command-line.md) explains the commands' output and exit statuses.
"""
_HAVE_WORKER_FLAGS = ("serve", "demo")


def flags() -> str:
    lines = [_INTRODUCTION]
    for group in build_parser()._action_groups[2:]:
        title = group.title or ""
        lines += [f"## {title[0].upper()}{title[1:]}\n", "| Flag | Meaning |", "|---|---|"]
        for action in group._group_actions:
            value = f" {action.metavar}" if action.metavar else ""
            more = " ..." if action.nargs == "+" else ""
            lines.append(f"| `{action.option_strings[0]}{value}{more}` | {action.help} |")
        lines.append("")
    return "\n".join(lines)


def commands() -> str:
    names = [name for name in cli._COMMANDS if name not in _HAVE_WORKER_FLAGS]
    summaries = {name: text for group in cli._GROUPS.values() for name, text in group.items()}
    owners: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for row in _rows(_parser_of(name)):
            owners[row].append(name)

    lines = [_COMMANDS_INTRODUCTION]
    for name in names:
        own = [row for row in _rows(_parser_of(name)) if len(owners[row]) == 1]
        lines += [f"## {name}\n", f"Use `llmbus {name}` to {summaries[name]}.\n", *_table(own)]

    shared: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row, commands_with_it in owners.items():
        if len(commands_with_it) > 1:
            shared[tuple(commands_with_it)].append(row)
    lines.append("## Shared flags\n")
    for (*others, last), rows in shared.items():
        listed = ", ".join(f"`{name}`" for name in others)
        lines += [f"{listed} and `{last}` also take:\n", *_table(rows)]
    return "\n".join(lines)


def _parser_of(command: str) -> argparse.ArgumentParser:
    """Most commands build their parser inside `main`, so it is caught as it answers --help."""
    catch = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with catch as print_help, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return print_help.call_args.args[0]


def _rows(parser: argparse.ArgumentParser) -> list[str]:
    formatter, rows = argparse.HelpFormatter(parser.prog), []
    for action in parser._actions:
        if action.dest == "help" or action.help in (None, argparse.SUPPRESS):
            continue
        value = "" if action.nargs == 0 else formatter._format_args(action, action.dest.upper())
        if action.nargs in ("*", "+"):  # This is shorter than argparse's "X [X ...]".
            value = f"{action.metavar} ..."
        usage = f"{', '.join(action.option_strings)} {value}".strip().replace("|", r"\|")
        rows.append(f"| `{usage}` | {action.help} |")
    return rows


def _table(rows: list[str]) -> list[str]:
    return ["| Flag | Meaning |", "|---|---|", *rows, ""]


def schema() -> str:
    messages, definitions = msgspec.json.schema_components([Request, Chunk, Reply])
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return (
        json.dumps({"$schema": dialect, "anyOf": messages, "$defs": definitions}, indent=1) + "\n"
    )


REFERENCES = {"flags.md": flags, "commands.md": commands, "protocol.schema.json": schema}

if __name__ == "__main__":
    for name, write in REFERENCES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(write())
