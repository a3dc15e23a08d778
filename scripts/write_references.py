"""Writes the two references that are made from the code. A test checks that they are current."""

import json
from pathlib import Path

import msgspec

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


def schema() -> str:
    messages, definitions = msgspec.json.schema_components([Request, Chunk, Reply])
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return (
        json.dumps({"$schema": dialect, "anyOf": messages, "$defs": definitions}, indent=1) + "\n"
    )


REFERENCES = {"flags.md": flags, "protocol.schema.json": schema}

if __name__ == "__main__":
    for name, write in REFERENCES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(write())
