"""Builds each row's request, from `--prompt`, the other flags and the row's own fields."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, get_args

from llmbus.cli.batch.columns import properties_of
from llmbus.client.attachments import ATTACHING_OPTIONS
from llmbus.client.batch.rows import Row, plain_name
from llmbus.client.options import Options
from llmbus.protocol import RequestError
from llmbus.protocol.requests import RETRIEVAL_FIELDS, ConstraintKind

_TEXT_ALONE = "{text}"
_COLUMN = re.compile(r"\{\{|\}\}|\{\s*(\w[^{}\"':\n]*?)\s*\}")
# A row cannot set `id`, `metadata` or `timeout`, since in people's data those mean other things.
_GENERATING = {*Options.__annotations__, "messages", "score"} - {"id", "metadata", "timeout"}
_GENERATING -= {*ATTACHING_OPTIONS}  # Those would let a row read any of the user's files.
_ROW_FIELDS = {  # For each op, this maps a normalized key to its request field.
    op: {plain_name(name): name for name in (*names, "priority", "truncate")}
    for op, names in ((None, _GENERATING), *RETRIEVAL_FIELDS.items())
}
_WHOLE_INPUTS = {"messages", "prompt", "history", "input", "documents"}
# If a row sets one field of such a group, the flags for the whole group are dropped.
_EXCLUSIVE_FIELDS = {"max_tokens", "max_new_tokens"}, {*get_args(ConstraintKind), "choices"}


class RowSource(Protocol):
    """The rows of a text file (`TextRows`), a sheet (`SheetRows`) or a folder (`FolderRows`)."""

    @property
    def kind(self) -> str: ...

    def __iter__(self) -> Iterator[Row]: ...


@dataclass(frozen=True)
class RowRequests:
    """Makes a request of each row. `pattern` is the user's text, with `{column}` for a value."""

    pattern: str | None = None
    op: str | None = None  # None means generation.
    query: str | None = None  # This is the pattern of a reranker's query.
    options: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[str] = ()  # These are the patterns of the files that each row names.
    folder: Path | None = None  # This is set if the rows are the pages of a folder's files.

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the patterns use."""
        pattern = self.pattern or ("" if self.images else _TEXT_ALONE)
        return _columns_in(pattern, self.query or "", *self.images)

    def takes_fields_from(self, rows: RowSource) -> bool:
        """Returns whether a row may set request fields, as JSON Lines without `--prompt` may."""
        return self.pattern is None and rows.kind == "jsonl"

    def typo_warnings(self, row: Row, rows: RowSource) -> list[str]:
        """Returns a warning for each key of the row that looks like a misspelt request field."""
        if not self.takes_fields_from(rows):
            return []
        used = set(map(plain_name, self.columns))
        names = (name for name in row.fields if plain_name(name) not in used)
        return [warning for name in names if (warning := _near_miss(name[:100], self.op))]

    def request(self, row: Row, rows: RowSource) -> dict[str, Any]:
        """Returns the fields of the row's request. Raises RequestError if the row is unusable.

        Its `files` are paths, which `RowSender` reads when the row's turn comes.
        """
        if row.problem:
            raise RequestError("bad_request", row.problem)
        values = {
            plain_name(name): value for name, value in row.fields.items() if value is not None
        }
        known = _ROW_FIELDS[self.op] if self.takes_fields_from(rows) else {}
        own = {known[name]: values[name] for name in values.keys() & known.keys()}
        displaced = {name for rivals in _EXCLUSIVE_FIELDS if rivals & own.keys() for name in rivals}
        fields = (
            {k: v for k, v in self.options.items() if k not in displaced} | own | {"op": self.op}
        )

        if self.op == "rerank" and "query" not in own:
            if not self.query:
                raise RequestError("bad_request", "the row has no query; give one with --query")
            fields["query"] = _filled(self.query, row, values)
        if self.folder:
            path = self.folder.absolute() / values["file"]
            fields |= {"files": [path], "pages": str(values["page"])}
        elif self.images:
            fields["files"] = [_path_named(pattern, row, values) for pattern in self.images]
        if own.keys() & _WHOLE_INPUTS:
            return fields
        fields.pop("text", None)
        if self.pattern or not fields.get("files") or self._has_own_words(values):
            text = _filled(self.pattern or _TEXT_ALONE, row, values)
        else:
            text = _default_question(fields)
        if self.op:
            return fields | ({"documents": [text]} if self.op == "rerank" else {"input": text})
        return fields | {"messages": [{"role": "user", "content": text}]}

    def _has_own_words(self, values: Mapping[str, Any]) -> bool:
        """Returns whether a row has a `text` that is not just the name of its file."""
        return bool(values.get("text")) and "text" not in map(plain_name, self.columns)


def _columns_in(*patterns: str) -> list[str]:
    return list(dict.fromkeys(name for each in patterns for name in _COLUMN.findall(each) if name))


def _default_question(fields: Mapping[str, Any]) -> str:
    """Returns what is asked about a file without `--prompt`. A model never sees a constraint."""
    # The schema's own words would distract a small model, and the constraint gives the shape.
    if properties := properties_of(schema := fields.get("json_schema")):
        names = ", ".join(_described(name, each) for name, each in properties.items())
        return f"Extract these fields as JSON: {names}."
    if schema is not None:
        shape = json.dumps(schema, ensure_ascii=False)
        return f"Extract JSON with this schema: {shape}"
    if isinstance(choices := fields.get("choices"), list):
        return f"Which of these fits it best: {', '.join(map(str, choices))}?"
    return "Write out all the text in this. If it has none, describe it."


def _described(name: str, schema: Any) -> str:
    description = schema.get("description") if isinstance(schema, dict) else None
    return f"{name} ({description})" if description else name


def _path_named(pattern: str, row: Row, values: Mapping[str, Any]) -> Path:
    """Returns the file that a row names, which must be within the folder that `pattern` names."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    name = _filled(pattern, row, values, flag="--image")
    start = next((found.start() for found in _COLUMN.finditer(pattern) if found[1]), None)
    folder = Path(os.path.dirname(_filled(pattern[:start], row, values)))  # noqa: PTH120
    try:
        # The names alone are compared first, since on Windows resolving one may reach a server.
        for absolute in os.path.abspath, os.path.realpath:
            if start is not None and not Path(absolute(name)).is_relative_to(absolute(folder)):
                problem = f"{name[:200]} leads outside {folder.absolute()}"
                raise RequestError("bad_request", f"{problem}; name a wider folder in --image")
        if Path(name).is_file():
            return Path(name).absolute()
    except (OSError, ValueError) as error:
        raise RequestError("bad_request", f"cannot read {name[:200]!r}: {error}"[:400]) from None
    raise RequestError("bad_request", f"there is no file {name[:200]}")


@lru_cache(maxsize=1024)
def _near_miss(name: str, op: str | None) -> str | None:
    fields = _ROW_FIELDS[op]
    nearest = difflib.get_close_matches(plain_name(name), fields, n=1, cutoff=0.85)
    if not nearest or plain_name(name) in fields:
        return None
    return f'"{name}" is no field, so it was only copied; did you mean "{fields[nearest[0]]}"?'


def _filled(pattern: str, row: Row, values: Mapping[str, Any], flag: str = "--prompt") -> str:
    """Returns the pattern with each `{column}` replaced by the row's value."""
    used: dict[str, str] = {}

    def look_up(found: re.Match[str]) -> str:
        if (name := found[1]) is None:
            return found[0][0]
        value = row.fields.get(name, values.get(plain_name(name)))
        if value is None:
            has = ", ".join(name for name in row.fields if plain_name(name) in values)[:200]
            problem = f"the row has no {name}, only {has or 'empty values'}"
            raise RequestError("bad_request", f"{problem}; name its columns in {flag}")
        used[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return used[name]

    text = _COLUMN.sub(look_up, pattern)
    if used and not "".join(used.values()).strip():  # The model would answer the bare pattern.
        raise RequestError("bad_request", f"the row is empty in {', '.join(used)}")
    return text
