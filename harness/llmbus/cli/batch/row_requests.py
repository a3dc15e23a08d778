"""Builds each row's request, from `--prompt`, the other flags and the row's own fields."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, get_args

from llmbus.client.batch.rows import Row, plain_name
from llmbus.client.options import Options
from llmbus.protocol import RequestError
from llmbus.protocol.requests import RETRIEVAL_FIELDS, ConstraintKind

_TEXT_ALONE = "{text}"
_COLUMN = re.compile(r"\{\{|\}\}|\{\s*(\w[^{}\"':\n]*?)\s*\}")
# A row cannot set `id`, `metadata` or `timeout`, since in people's data those mean other things.
_GENERATING = {*Options.__annotations__, "messages", "score"} - {"id", "metadata", "timeout"}
_ROW_FIELDS = {  # For each op, this maps a normalized key to its request field.
    op: {plain_name(name): name for name in (*names, "priority", "truncate")}
    for op, names in ((None, _GENERATING), *RETRIEVAL_FIELDS.items())
}
_WHOLE_INPUTS = {"messages", "prompt", "history", "input", "documents"}
# If a row sets one field of such a group, the flags for the whole group are dropped.
_EXCLUSIVE_FIELDS = {"max_tokens", "max_new_tokens"}, {*get_args(ConstraintKind), "choices"}


class RowSource(Protocol):
    """The rows of a text file (`TextRows`) or of a workbook's sheet (`SheetRows`)."""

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

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the patterns use."""
        patterns = f"{self.pattern or _TEXT_ALONE} {self.query or ''}"
        return list(dict.fromkeys(filter(None, _COLUMN.findall(patterns))))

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
        """Returns the fields of the row's request. Raises RequestError if the row is unusable."""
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
        if own.keys() & _WHOLE_INPUTS:
            return fields
        fields.pop("text", None)
        text = _filled(self.pattern or _TEXT_ALONE, row, values)
        if self.op:
            return fields | ({"documents": [text]} if self.op == "rerank" else {"input": text})
        return fields | {"messages": [{"role": "user", "content": text}]}


@lru_cache(maxsize=1024)
def _near_miss(name: str, op: str | None) -> str | None:
    fields = _ROW_FIELDS[op]
    nearest = difflib.get_close_matches(plain_name(name), fields, n=1, cutoff=0.85)
    if not nearest or plain_name(name) in fields:
        return None
    return f'"{name}" is no field, so it was only copied; did you mean "{fields[nearest[0]]}"?'


def _filled(pattern: str, row: Row, values: Mapping[str, Any]) -> str:
    """Returns the pattern with each `{column}` replaced by the row's value."""
    used: dict[str, str] = {}

    def look_up(found: re.Match[str]) -> str:
        if (name := found[1]) is None:
            return found[0][0]
        value = row.fields.get(name, values.get(plain_name(name)))
        if value is None:
            has = ", ".join(name for name in row.fields if plain_name(name) in values)[:200]
            problem = f"the row has no {name}, only {has or 'empty values'}"
            raise RequestError("bad_request", f"{problem}; name its columns in --prompt")
        used[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return used[name]

    text = _COLUMN.sub(look_up, pattern)
    if used and not "".join(used.values()).strip():  # The model would answer the bare pattern.
        raise RequestError("bad_request", f"the row is empty in {', '.join(used)}")
    return text
