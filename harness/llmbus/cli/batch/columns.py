"""Chooses the columns of a CSV or .xlsx output, and finds a result's value for each."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.rows import Row

_BASIC_COLUMNS = {  # The key is the op, where None is generation.
    None: ("reply", "finish_reason", "error"),
    "embed": ("embedding", "truncated", "error"),
    "rerank": ("score", "truncated", "error"),
    "classify": ("label", "probability", "labels", "truncated", "error"),
}
# Any reply may have these columns. They come last, since they are mostly empty.
_NOTICE_COLUMNS = {None: ("truncated", "warnings"), "embed": ("vector_space", "warnings")}
_COLUMNS_BY_FIELD = {
    "choices": ("probability", "probabilities"),
    "score": ("scores",),
    "echo": ("scores",),
    "logprobs": ("logprobs",),
    "n": ("outputs",),
    "num_beams": ("outputs",),
    "tools": ("tool_calls",),
}
_SCHEMA_PREFIX = "."  # This marks a column that holds a field of the reply's JSON.


def columns_for(fields: Mapping[str, Any]) -> list[str]:
    """Returns the columns that this request's result needs beyond the basic ones."""
    asked = [name for name in _COLUMNS_BY_FIELD if fields.get(name) is not None]
    names = [_SCHEMA_PREFIX + name for name in properties_of(fields.get("json_schema"))]
    return names + [column for name in asked for column in _COLUMNS_BY_FIELD[name]]


def properties_of(schema: Any) -> Mapping[str, Any]:
    """Returns a JSON Schema's top-level properties, if it has any."""
    with suppress(LookupError, TypeError, AttributeError):
        schema = schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    members = schema.get("properties") if isinstance(schema, dict) else None
    return members if isinstance(members, dict) else {}


class Columns:
    """The columns of an output table.

    In order, they are the line number, the input's columns, the op's basic columns, `more`, and the
    notices. A name that is taken gets the prefix `input_` or `reply_`.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        op: str | None,
        more: Sequence[str],
        *,
        reasoning: bool,
        notices: bool,
    ) -> None:
        basic = [*_BASIC_COLUMNS[op], *["reasoning"] * reasoning]
        more = [*more, *(_NOTICE_COLUMNS.get(op, ["warnings"]) if notices else ())]
        self._inputs = inputs
        self._result_names = [*basic, *more]
        taken = {"line", *basic, *inputs}
        input_cells = [
            _unique_name(n, "input_", taken) if n in ("line", *basic) else n for n in inputs
        ]
        later = [_unique_name(name.removeprefix(_SCHEMA_PREFIX), "reply_", taken) for name in more]
        self.names = ["line", *input_cells, *basic, *later]

    def input_cells(self, row: Row) -> list[Any]:
        return [row.line, *map(row.fields.get, self._inputs)]

    def result_cells(self, result: RowResult) -> dict[str, Any]:
        values = values_of(result)
        return {name: values.get(name) for name in self._result_names}

    def results_in(self, cells: Sequence[Any]) -> dict[str, Any]:
        """Returns the results in a row of cells that was read back, by column."""
        return dict(zip(self._result_names, cells[1 + len(self._inputs) :], strict=True))


def _unique_name(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name


def values_of(result: RowResult) -> dict[str, Any]:
    """Returns a result's values by column. A row with several texts gets a list in each."""
    reply, members = result.reply, {}
    with suppress(ValueError, RecursionError, AttributeError):
        members = {_SCHEMA_PREFIX + name: value for name, value in json.loads(reply.text).items()}
    labels, weighed = reply.labels or [], reply.probabilities
    return {
        **msgspec.structs.asdict(reply),
        **members,
        "reply": reply.text,
        "error": result.problem and result.problem.message,
        "warnings": "\n".join(reply.warnings or ()) or None,
        "embedding": _one_or_list(reply.embeddings or []),
        "score": _one_or_list(
            [r.score for r in sorted(reply.ranking or [], key=lambda r: r.index)]
        ),
        "label": _one_or_list([found[0].label for found in labels]),
        "labels": _one_or_list([{one.label: one.score for one in found} for found in labels]),
        "probability": weighed.get(reply.text)
        if weighed
        else _one_or_list([f[0].score for f in labels]),
    }


def _one_or_list(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values or None
